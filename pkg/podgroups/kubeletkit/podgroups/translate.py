"""Between the API that is served and the custom resources that store it. No I/O."""

from typing import Any

from kubeletkit.core import UsageError
from kubeletkit.internal.model import Json
from kubeletkit.podgroups.names import API, GROUP, STORED_API, STORED_GROUP

# The store reads and writes this copy of the object during a server-side apply.
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"

# The lists that a strategic merge patch merges, and the key of their items.
_MERGED_LISTS = {
    ("metadata", "finalizers"): None,
    ("metadata", "ownerReferences"): "uid",
    ("status", "conditions"): "type",
    ("status", "resourceClaimStatuses"): "name",
}


def inward(body: Any) -> Any:
    """A caller's object, patch or options, as the store takes it. The store judges its shape."""
    return _renamed(body, API, STORED_API)


def outward(answer: Json) -> Json:
    """The store's object, list, table, watch event or status, as the caller expects it."""
    if answer.get("kind") == "Status":
        status = {**answer}
        if "message" in status:
            status["message"] = status["message"].replace(STORED_GROUP, GROUP)
        if status.get("details", {}).get("group") == STORED_GROUP:
            status["details"] = {**status["details"], "group": GROUP}
        return status
    served: Json = _renamed(answer, STORED_API, API)
    for key in ("items", "rows"):
        if served.get(key):
            served[key] = [outward(each) for each in served[key]]
    if served.get("object"):
        served["object"] = outward(served["object"])
    return served


def _renamed(obj: Any, old: str, new: str) -> Any:
    """Changes the object's own version. Owner references and users' text are left alone."""
    if not isinstance(obj, dict):
        return obj
    renamed = {**obj, "apiVersion": new} if obj.get("apiVersion") == old else {**obj}
    match obj:
        case {"metadata": {"managedFields": list(managers)} as metadata}:
            managers = [_renamed(manager, old, new) for manager in managers]
            renamed["metadata"] = {**metadata, "managedFields": managers}
    match renamed:
        case {"metadata": {"annotations": dict(notes)} as metadata}:
            before, after = (f'{{"apiVersion":"{api}"' for api in (old, new))
            if isinstance(applied := notes.get(_LAST_APPLIED), str) and applied.startswith(before):
                notes = {**notes, _LAST_APPLIED: after + applied.removeprefix(before)}
                renamed["metadata"] = {**metadata, "annotations": notes}
    return renamed


def needs_current(patch: Any) -> bool:
    """Whether a strategic merge patch means anything other than the same JSON merge patch."""
    return isinstance(patch, dict) and any(
        key.rpartition("/")[2] == field
        for section, field in _MERGED_LISTS
        for key in (patch[section] if isinstance(patch.get(section), dict) else ())
    )


def as_merge_patch(patch: Json, current: Json) -> Json:
    """The JSON merge patch that does to `current` what the strategic `patch` does.

    Custom resources take no strategic patches, but kubectl and the Python client send them unasked.
    """
    result = {key: {**value} if isinstance(value, dict) else value for key, value in patch.items()}
    for (section, field), key in _MERGED_LISTS.items():
        changes = result.get(section)
        if not isinstance(changes, dict):
            continue
        changes.pop(f"$setElementOrder/{field}", None)
        removed = changes.pop(f"$deleteFromPrimitiveList/{field}", [])
        added = changes.get(field, [])
        if added is None or not (removed or field in changes):
            continue
        if not isinstance(added, list) or not isinstance(removed, list):
            raise UsageError(f"{section}.{field} must be a list")
        items = [each for each in current.get(section, {}).get(field, ()) if each not in removed]
        if key is None:
            changes[field] = items + [each for each in added if each not in items]
        else:
            changes[field] = _merged(items, added, key, f"{section}.{field}")
    return result


def _merged(items: list[Json], changes: list[Any], key: str, where: str) -> list[Json]:
    by_key = {item[key]: item for item in items}
    for change in changes:
        if not isinstance(change, dict) or not isinstance(change.get(key), str):
            raise UsageError(f"each item of {where} in a strategic merge patch needs its {key}")
        if change.get("$patch") == "delete":
            by_key.pop(change[key], None)
        else:
            item = {**by_key.get(change[key], {}), **change}
            by_key[change[key]] = {name: value for name, value in item.items() if value is not None}
    return list(by_key.values())


def refuse_directives(patch: Any) -> None:
    """Raises `UsageError` for a directive that is left, which the store would drop in silence."""
    if isinstance(patch, dict):
        if found := next((key for key in patch if key.startswith("$")), None):
            raise UsageError(f"the directive {found!r} is not supported; send a JSON merge patch")
        patch = list(patch.values())
    for each in patch if isinstance(patch, list) else ():
        refuse_directives(each)
