"""What a generated claim is called and holds, and which claims a pod shares with its group."""

import hashlib

from kubeletkit.dra.rules import ENTRY_ANNOTATION, GROUP_API, entries, is_generated
from kubeletkit.internal.model import Json, name, uid

CLAIM_FINALIZER = "resource.kubernetes.io/delete-protection"
GROUP_FINALIZER = f"{GROUP_API}/podgroup-protection"

_LONGEST_PREFIX = 57
_SUFFIX_LETTERS = "bcdfghjklmnpqrstvwxz2456789"  # As in generateName: no vowels, so no words.


def name_prefix(owner_name: str, entry_name: str) -> str:
    """A claim's `generateName`. Where it is too long, both parts give way in proportion."""
    total = len(owner_name) + len(entry_name) + 2
    if total <= _LONGEST_PREFIX:
        return f"{owner_name}-{entry_name}-"
    first, second = (
        part[: len(part) * _LONGEST_PREFIX // total or 1] for part in (owner_name, entry_name)
    )
    # No name may have a dash after a dot.
    return f"{first.rstrip('.')}-{second}"


def derived_name(owner: Json, entry: Json, after: str = "") -> str:
    """A name like those that the API server generates, but the same each time it is asked for.

    So a create can be repeated, and a member can be told its group's claim before that exists.
    `after` is an earlier name for this entry, when another is needed.
    """
    digest = hashlib.sha256(f"{uid(owner)}/{entry['name']}/{after}".encode()).digest()
    suffix = "".join(_SUFFIX_LETTERS[byte % len(_SUFFIX_LETTERS)] for byte in digest[:5])
    return name_prefix(name(owner), entry["name"]) + suffix


def from_template(template: Json, claim_name: str, entry: Json, owner: Json) -> Json:
    """A new claim. `owner` is the reference to its pod or group."""
    metadata = template["spec"].get("metadata") or {}
    return {
        "metadata": {
            "name": claim_name,
            "generateName": name_prefix(owner["name"], entry["name"]),
            "labels": metadata.get("labels") or {},
            "annotations": {**(metadata.get("annotations") or {}), ENTRY_ANNOTATION: entry["name"]},
            "ownerReferences": [{**owner, "controller": True}],
        },
        "spec": template["spec"]["spec"],
    }


def wants_admin_access(template: Json) -> bool:
    requests = (template["spec"]["spec"].get("devices") or {}).get("requests") or ()
    return any((request.get("exactly") or {}).get("adminAccess") for request in requests)


def shared_entry(group: Json, entry: Json) -> Json | None:
    """The entry of `group` that a member's `entry` repeats, as it is or as `direct_entry`."""
    for own in entries(group):
        if own["name"] == entry["name"] and entry in (own, direct_entry(group, own)):
            return own
    return None


def direct_entry(group: Json, entry: Json) -> Json:
    """An entry of `group` that names its claim, for schedulers that accept no group as an owner."""
    if not is_generated(entry):
        return entry
    return {"name": entry["name"], "resourceClaimName": derived_name(group, entry)}


def group_reservation(group: Json) -> Json:
    return {"apiGroup": GROUP_API, "resource": "podgroups", "name": name(group), "uid": uid(group)}
