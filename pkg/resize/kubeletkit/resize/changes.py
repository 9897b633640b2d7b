"""From "500m/1" to the pod that is wanted, and from that pod to a patch."""

import copy
import re
from typing import TypeAlias

from kubeletkit.core import Quantity, UsageError
from kubeletkit.internal.model import (
    Json,
    aggregate,
    all_containers,
    app_containers,
    has_pod_level,
    qos_class,
    requests,
)
from kubeletkit.resize._sizes import CONTAINER_LISTS, RESIZABLE, SIDES, amounts, as_pod

Amount: TypeAlias = str | int | float | Quantity

_DEFAULT_CONTAINER = "kubectl.kubernetes.io/default-container"
_LEAST_PLAUSIBLE = {"cpu": Quantity("1m"), "memory": Quantity("1Mi")}


def resized(
    pod: object,
    container: str | None = None,
    *,
    cpu: Amount | None = None,
    memory: Amount | None = None,
    pod_cpu: Amount | None = None,
    pod_memory: Amount | None = None,
) -> Json:
    """Returns a copy of the pod with the CPU or memory of one container, or its own, changed.

    `"500m/1"` sets the request and the limit, `"500m/"` only the request, and `"/1"` only the
    limit. A single amount sets the request, and the limit too where the two were equal, so that
    a Guaranteed pod stays one. `container` may be left out if the pod has one, or names a default
    as kubectl understands it. Raises `UsageError` for a bad amount or an unknown container.

    `pod_cpu` and `pod_memory` change the pod-level `spec.resources` in the same way. A Guaranteed
    pod that has none yet starts from its containers' totals.
    """
    desired = copy.deepcopy(as_pod(pod))
    guaranteed = qos_class(desired) == "Guaranteed"
    pod_level = (pod_cpu, pod_memory) != (None, None)
    if not pod_level or (container, cpu, memory) != (None, None, None):
        _set(find_container(desired, container), cpu=cpu, memory=memory)
    if pod_level:
        if guaranteed and not has_pod_level(desired):
            totals = aggregate(desired, requests)
            desired["spec"]["resources"] = {
                s: {r: str(totals[r]) for r in RESIZABLE} for s in SIDES
            }
        _set(desired["spec"], cpu=pod_cpu, memory=pod_memory)
    return desired


def _set(holder: Json, **asked: Amount | None) -> None:
    # Containers may share one block, as a YAML anchor makes them.
    block = holder["resources"] = dict(holder.get("resources") or {})
    for resource, text in asked.items():
        if text is None:
            continue
        wanted = parse_amounts(resource, text)
        request, limit = (amounts(block, side).get(resource) for side in SIDES)
        if "/" not in str(text) and limit and request in (limit, None):
            wanted["limits"] = wanted["requests"]
        for side, amount in wanted.items():
            block[side] = (block.get(side) or {}) | {resource: str(amount)}


def parse_amounts(resource: str, text: Amount) -> dict[str, Quantity]:
    """Reads `REQUEST[/LIMIT]` into the sides that it names."""
    parts = str(text).split("/")
    if len(parts) > len(SIDES) or not any(parts):
        raise UsageError(f"{resource} must be REQUEST, REQUEST/LIMIT or /LIMIT, not {text!r}")
    return {side: _amount(resource, part) for side, part in zip(SIDES, parts, strict=False) if part}


def _amount(resource: str, text: str) -> Quantity:
    """Refuses what is a valid quantity but a slip of the keyboard."""
    amount = Quantity(text)
    parts = re.fullmatch(r"([+-]?)([0-9.]*[0-9][0-9.]*)(.*)", text.strip())
    if not parts:
        raise UsageError(f"{resource} {text!r} has no number, so it would be read as 0")
    sign, number, suffix = parts.groups()
    if sign == "+":
        raise UsageError(
            f"{resource} {text!r} would set {number}{suffix}, not add it: "
            f"give the new amount, which is the present one plus {number}{suffix}"
        )
    if sign == "-":
        raise UsageError(
            f"{resource} {text!r} is negative: "
            f"give the new amount, which is the present one minus {number}{suffix}"
        )
    slip = _cpu_slip if resource == "cpu" else _memory_slip
    if amount and (advice := slip(amount, number, suffix)):
        raise UsageError(f"{resource} {text!r} is {advice}")
    return amount


def _cpu_slip(amount: Quantity, number: str, suffix: str) -> str | None:
    if amount < _LEAST_PLAUSIBLE["cpu"]:
        meant = number if Quantity(number) < Quantity(1) else f"{number}m"
        advice = f": did you mean {meant}?" if suffix in ("n", "u", "m") else ""
        return f"less than 1m, the smallest amount of CPU{advice}"
    if not re.fullmatch(r"[kKMGTPE]i?", suffix):
        return None
    meant = f"{number}m" if suffix[0] == "M" else number
    return f"{amount.value:,} CPUs: did you mean {meant}? Or was {number}{suffix} meant for memory?"


def _memory_slip(amount: Quantity, number: str, suffix: str) -> str | None:
    # Neither a large count of bytes nor a small amount with a unit such as `Ki` is a typo.
    if amount >= _LEAST_PLAUSIBLE["memory"] or re.fullmatch(r"[kKMGTPE]i?", suffix):
        return None
    size = f"{amount.milli / 1000:.10g} bytes"
    if suffix == "m":
        return f"{size}, since m means a thousandth: did you mean {number}Mi?"
    if suffix:
        return f"{size}: give a unit, as in 128Mi"
    meant = f"{number}Gi or {number}Mi" if amount <= Quantity(64) else f"{number}Mi"
    return f"{size}, since it has no unit: did you mean {meant}?"


def find_container(pod: Json, name: str | None) -> Json:
    known = {c["name"]: c for c in all_containers(pod)}
    if name is None:
        name = ((pod.get("metadata") or {}).get("annotations") or {}).get(_DEFAULT_CONTAINER)
        if name not in known and len(app_containers(pod)) == 1:
            return app_containers(pod)[0]
        if name not in known:
            raise UsageError(f"the pod has several containers: choose one of {', '.join(known)}")
    if name not in known:
        raise UsageError(f"the pod has no container {name!r}: choose one of {', '.join(known)}")
    return known[name]


def strategic_patch(pod: Json, desired: Json) -> Json:
    """Returns a patch of only what differs, so that others' changes to the rest survive."""
    spec: Json = {}
    for key in CONTAINER_LISTS:
        before = {c["name"]: c for c in pod["spec"].get(key) or ()}
        after = {c["name"]: c for c in desired["spec"].get(key) or ()}
        if list(before) != list(after):
            raise UsageError(f"a resize cannot add, remove, rename or reorder {key}")
        changes = {n: _difference(_resizable(before[n]), _resizable(after[n])) for n in before}
        if entries := [{"name": n} | change for n, change in changes.items() if change]:
            # Without it, the merge would move the patched containers to the front.
            spec[f"$setElementOrder/{key}"] = [{"name": n} for n in before]
            spec[key] = entries
    return {"spec": spec | _difference(_resizable(pod["spec"]), _resizable(desired["spec"]))}


def _resizable(holder: Json) -> Json:
    return {key: holder[key] for key in ("resources", "resizePolicy") if holder.get(key)}


def _difference(before: Json, after: Json) -> Json:
    patch: Json = dict.fromkeys(before.keys() - after.keys())
    for key, value in after.items():
        if isinstance(value, dict):
            if nested := _difference(before.get(key) or {}, value):
                patch[key] = nested
        elif value != before.get(key):
            patch[key] = value
    return patch
