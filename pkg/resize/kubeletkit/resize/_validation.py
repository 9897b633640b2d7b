"""The API server's checks on `/resize`, in its order and its words."""

from collections.abc import Iterator

from kubeletkit.core import Quantity
from kubeletkit.internal.model import Json, is_sidecar, qos_class
from kubeletkit.resize import _sizes
from kubeletkit.resize._decisions import restarts_on
from kubeletkit.resize._rules import INIT_CONTAINERS, POD_LEVEL, Rules
from kubeletkit.resize._sizes import CONTAINER_LISTS, RESIZABLE, SIDES, amounts, names
from kubeletkit.resize._spec_errors import spec_errors

_MIRROR = "kubernetes.io/config.mirror"
_IMMUTABLE = "spec: Forbidden: only cpu and memory resources are mutable"


def errors(old: Json, new: Json, rules: Rules) -> list[str]:
    """Lists why the server would refuse to go from `old` to `new`, both `as_stored`."""
    if refusal := _sole_refusal(old, new, rules):
        return [f"[]: Forbidden: {refusal}"]
    found = list(dict.fromkeys([*spec_errors(old, new, rules), *_update_errors(old, new, rules)]))
    blocks = {pod["spec"]["resources"] is None for pod in (old, new)}
    if not found and len(blocks) > 1 and not _uses_pod_level(old, new):
        return [_IMMUTABLE]  # An empty block came or went.
    return found


def _sole_refusal(old: Json, new: Json, rules: Rules) -> str | None:
    if not rules.knows(POD_LEVEL) and _uses_pod_level(old, new):
        return "pods with pod-level resources cannot be resized"
    if _MIRROR in ((old.get("metadata") or {}).get("annotations") or {}):
        return "static pods cannot be resized"
    if (old["spec"].get("os") or {}).get("name") == "windows":
        return "windows pods cannot be resized"
    return None


def _uses_pod_level(*pods: Json) -> bool:
    return any(amounts(pod["spec"]["resources"], side) for pod in pods for side in SIDES)


def _update_errors(old: Json, new: Json, rules: Rules) -> Iterator[str]:
    status = old.get("status") or {}
    was = status.get("qosClass") or _qos_class(old, rules)
    if _qos_class(new, rules) != was:
        yield f'spec: Invalid value: "{was}": Pod QOS Class may not change as a result of resizing'
    first = next(filter(_sizes.is_running, status.get("containerStatuses") or ()), None)
    if first is not None and first.get("resources") is None:
        yield "spec: Forbidden: Pod running on node without support for resize"
    if _uses_pod_level(old, new):
        if rules.lacks(POD_LEVEL):
            yield (
                "[]: Forbidden: resize of pods with pod-level resources is forbidden when "
                "InPlacePodLevelResourcesVerticalScalingEnabled feature gate is disabled"
            )
            return
        yield from _pod_level_errors(old["spec"]["resources"], new["spec"]["resources"], rules)
    if status.get("nodeAllocatableResourceClaimStatuses"):
        yield "spec: Forbidden: pods with node allocatable resource claims cannot be resized"
    if reshaped := list(_shape_errors(old, new)):
        yield from reshaped
        return

    pairs = {
        key: list(enumerate(zip(old["spec"][key], new["spec"][key], strict=True)))
        for key in CONTAINER_LISTS
    }
    for key in CONTAINER_LISTS:
        for index, (before, after) in pairs[key]:
            if key == "containers" or is_sidecar(before) or not rules.lacks(INIT_CONTAINERS):
                yield from _container_errors(f"spec.{key}[{index}].resources", before, after, rules)
    if any(_meddles(before, after, rules) for _, (before, after) in pairs["containers"]):
        yield _IMMUTABLE
    for index, (before, after) in pairs["initContainers"]:
        yield from _init_container_errors(f"spec.initContainers[{index}]", before, after, rules)


def _qos_class(pod: Json, rules: Rules) -> str:
    """Of a pod that may be invalid: the server takes a negative amount as unset."""

    def floored(block: Json) -> Json:
        return {s: {r: max(q, Quantity(0)) for r, q in amounts(block, s).items()} for s in SIDES}

    block = pod["spec"]["resources"]
    if block is not None and rules.lacks("PodLevelResourcesFixDefaulting"):
        # Up to 1.36, even a block with no CPU or memory in it hides the containers.
        return qos_class({"spec": {"containers": [{"resources": floored(block)}]}})
    sizes = {name: floored(each) for name, each in _sizes.sizes_of(pod).items()}
    return qos_class(_sizes.with_sizes(pod, sizes))


def _pod_level_errors(before: Json | None, after: Json | None, rules: Rules) -> Iterator[str]:
    if after is None:
        yield "spec.resources: Forbidden: pod-level resources cannot be removed"
        return
    for side in SIDES:
        if amounts(before, side).keys() - amounts(after, side).keys():
            yield f"spec.resources.{side}: Forbidden: pod-level resource {side} cannot be removed"
    if after.get("claims") or _others_change(before or {}, after, rules):
        yield f"{_IMMUTABLE} at pod-level"


def _shape_errors(old: Json, new: Json) -> Iterator[str]:
    for key in reversed(CONTAINER_LISTS):
        before, after = names(old, key), names(new, key)
        if len(before) != len(after):
            yield f"spec.{key}: Forbidden: {key} may not be added or removed on resize"
            continue
        for index, name in enumerate(before):
            if name != after[index]:
                yield (
                    f"spec.{key}[{index}].name: Forbidden: "
                    f"{key} may not be renamed or reordered on resize"
                )


def _container_errors(path: str, before: Json, after: Json, rules: Rules) -> Iterator[str]:
    for side in SIDES:
        if before["resources"][side].keys() - after["resources"][side].keys():
            yield f"{path}.{side}: Forbidden: resource {side} cannot be removed"
    was, now = (amounts(c["resources"], "limits").get("memory") for c in (before, after))
    lowered = now is not None and (was is None or now < was)
    if lowered and rules.lacks("LowersMemoryInPlace") and "memory" not in restarts_on(after):
        yield (
            f"{path}.limits[memory]: Forbidden: memory limits cannot be "
            f"{'added' if was is None else 'decreased'} unless resizePolicy is RestartContainer"
        )


def _init_container_errors(path: str, before: Json, after: Json, rules: Rules) -> Iterator[str]:
    old, new = before["resources"], after["resources"]
    modified = (
        before["resizePolicy"] != after["resizePolicy"]
        or (old.get("claims") or []) != (new.get("claims") or [])
        or any(amounts(old, side) != amounts(new, side) for side in SIDES)
    )
    if not is_sidecar(before) and rules.lacks(INIT_CONTAINERS):
        if modified:
            yield "spec: Forbidden: resources for non-sidecar init containers are immutable"
        return
    if _meddles(before, after, rules):
        where, kind = (
            (path, "init or sidecar") if rules.knows(INIT_CONTAINERS) else ("spec", "sidecar")
        )
        yield f"{where}: Forbidden: only cpu and memory resources for {kind} containers are mutable"
    if modified and not is_sidecar(before) and restarts_on(after):
        yield (
            f"{path}: Forbidden: non-sidecar init containers with a resize policy of "
            "RestartContainer cannot be resized"
        )


def _meddles(before: Json, after: Json, rules: Rules) -> bool:
    """Whether a container changes in more than its CPU and memory."""
    old, new = before["resources"], after["resources"]
    # Up to 1.36, servers drop the new claims before comparing, and so refuse any pod with some.
    claims = None if rules.lacks("ResizeToleratesClaims") else new.get("claims")
    return (
        before["resizePolicy"] != after["resizePolicy"]
        or (old.get("claims") or []) != (claims or [])
        or _others_change(old, new, rules)
    )


def _others_change(before: Json, after: Json, rules: Rules) -> bool:
    def others(block: Json, side: str) -> dict[str, Quantity]:
        return {r: amount for r, amount in amounts(block, side).items() if r not in RESIZABLE}

    # Up to 1.34, the server overlooks whatever is added to a list that was empty.
    sides = [s for s in SIDES if before.get(s) or rules.has("ResizeChecksAddedResources")]
    return any(others(before, side) != others(after, side) for side in sides)
