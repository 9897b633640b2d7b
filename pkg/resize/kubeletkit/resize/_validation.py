"""The API server's checks on `/resize`, in its order and its words."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from kubeletkit.core import Quantity
from kubeletkit.internal import releases
from kubeletkit.internal.model import Json, is_sidecar, qos_class
from kubeletkit.resize import _sizes
from kubeletkit.resize._decisions import restarts_on
from kubeletkit.resize._sizes import CONTAINER_LISTS, RESIZABLE, SIDES, amounts, changed

_MIRROR = "kubernetes.io/config.mirror"
_POD_LEVEL_REFUSALS = {
    None: "pods with pod-level resources cannot be resized",
    releases.ALPHA: "resize of pods with pod-level resources is forbidden when "
    "InPlacePodLevelResourcesVerticalScalingEnabled feature gate is disabled",
}


@dataclass(frozen=True)
class Rules:
    """What differs between releases with their default gates. Unset, whatever any one allows."""

    lowers_memory_in_place: bool = True
    resizes_init_containers: bool = True
    tolerates_claims: bool = True
    checks_node_size: bool = False
    pod_level_refusal: str | None = None

    @classmethod
    def of(cls, version: str | None) -> Self:
        if version is None:
            return cls()
        release = releases.parse_release(version)
        init_containers = releases.GATES["InPlacePodVerticalScalingInitContainers"]
        pod_level = releases.GATES["InPlacePodLevelResourcesVerticalScaling"]
        return cls(
            lowers_memory_in_place=release >= releases.LOWERS_MEMORY_IN_PLACE,
            resizes_init_containers=init_containers.default(release),
            tolerates_claims=release >= releases.RESIZE_TOLERATES_CLAIMS,
            checks_node_size=release >= releases.RESIZE_CHECKS_NODE_SIZE,
            pod_level_refusal=_POD_LEVEL_REFUSALS.get(pod_level.stage(release)),
        )


def as_stored(pod: Json, desired: Json) -> Json:
    """Returns what the server makes of `desired`: defaulted, and with only resizes taken."""
    spec = dict(pod["spec"])
    for key in CONTAINER_LISTS:
        old, new = spec.get(key) or [], desired["spec"].get(key) or []
        spec[key] = [
            base
            | {"name": c["name"], "resizePolicy": c.get("resizePolicy") or []}
            | {"resources": _defaulted(c.get("resources") or {})}
            for base, c in zip(old if len(old) == len(new) else new, new, strict=True)
        ]
    spec["resources"] = desired["spec"].get("resources") or {}
    return pod | {"spec": spec}


def _defaulted(block: Json) -> Json:
    def rounded(side: str) -> Json:
        return {resource: str(_to_milli(q)) for resource, q in amounts(block, side).items()}

    return block | {
        "requests": rounded("limits") | rounded("requests"),
        "limits": rounded("limits"),
    }


def _to_milli(amount: Quantity) -> Quantity:
    return amount + (Quantity.from_milli(amount.milli) - amount)  # A sum keeps `amount`'s format.


def errors(old: Json, new: Json, rules: Rules) -> list[str]:
    """Lists why the server would refuse to go from `old` to `new`, both `as_stored`."""
    if refusal := _sole_refusal(old, new, rules):
        return [f"[]: Forbidden: {refusal}"]
    return list(dict.fromkeys([*_spec_errors(new), *_update_errors(old, new, rules)]))


def _sole_refusal(old: Json, new: Json, rules: Rules) -> str | None:
    if rules.pod_level_refusal and (old["spec"]["resources"] or new["spec"]["resources"]):
        return rules.pod_level_refusal
    if _MIRROR in ((old.get("metadata") or {}).get("annotations") or {}):
        return "static pods cannot be resized"
    if (old["spec"].get("os") or {}).get("name") == "windows":
        return "windows pods cannot be resized"
    return None


def _spec_errors(pod: Json) -> Iterator[str]:
    """The checks that any pod must pass, as far as a resize can break them."""
    for key in reversed(CONTAINER_LISTS):
        for index, container in enumerate(pod["spec"][key]):
            path = f"spec.{key}[{index}]"
            yield from _amount_errors(f"{path}.resources", container["resources"])
            if pod["spec"].get("restartPolicy") == "Never" and restarts_on(container):
                yield (
                    f'{path}.resizePolicy: Invalid value: "RestartContainer": '
                    "must be 'NotRequired' when `restartPolicy` is 'Never'"
                )
    yield from _amount_errors("spec.resources", pod["spec"]["resources"])


def _amount_errors(path: str, block: Json) -> Iterator[str]:
    limits = amounts(block, "limits")
    for side in reversed(SIDES):
        for resource, amount in amounts(block, side).items():
            invalid = f'Invalid value: "{amount}": must be'
            extended = "/" in resource and "kubernetes.io/" not in resource
            if amount < Quantity(0):
                yield f"{path}.{side}[{resource}]: {invalid} greater than or equal to 0"
            if extended and amount.milli % 1000:
                yield f"{path}.{side}[{resource}]: {invalid} an integer"
            if side == "limits":
                continue
            limit = limits.get(resource)
            bound = f"{resource} limit of {limit}"
            exact = extended or resource.startswith("hugepages-")
            if limit is None:
                if exact:
                    yield (
                        f"{path}.limits: Required value: "
                        "Limit must be set for non overcommitable resources"
                    )
            elif exact and amount != limit:
                yield f"{path}.requests: {invalid} equal to {bound}"
            elif amount > limit:
                yield f"{path}.requests: {invalid} less than or equal to {bound}"


def _update_errors(old: Json, new: Json, rules: Rules) -> Iterator[str]:
    status = old.get("status") or {}
    was = status.get("qosClass") or qos_class(old)
    if qos_class(_with_negatives_unset(new)) != was:
        yield f'spec: Invalid value: "{was}": Pod QOS Class may not change as a result of resizing'
    first = next(filter(_sizes.is_running, status.get("containerStatuses") or ()), None)
    if first is not None and first.get("resources") is None:
        yield "spec: Forbidden: Pod running on node without support for resize"
    yield from _pod_level_errors(old["spec"]["resources"], new["spec"]["resources"])
    if reshaped := list(_shape_errors(old, new)):
        yield from reshaped
        return

    pairs = {
        key: list(enumerate(zip(old["spec"][key], new["spec"][key], strict=True)))
        for key in CONTAINER_LISTS
    }
    for key in CONTAINER_LISTS:
        for index, (before, after) in pairs[key]:
            if key == "containers" or is_sidecar(before) or rules.resizes_init_containers:
                yield from _container_errors(f"spec.{key}[{index}].resources", before, after, rules)
    if any(_meddles(before, after, rules) for _, (before, after) in pairs["containers"]):
        yield "spec: Forbidden: only cpu and memory resources are mutable"
    for index, (before, after) in pairs["initContainers"]:
        yield from _init_container_errors(f"spec.initContainers[{index}]", before, after, rules)


def _with_negatives_unset(pod: Json) -> Json:
    def floored(block: Json, side: str) -> Json:
        return {r: str(max(amount, Quantity(0))) for r, amount in amounts(block, side).items()}

    sizes = _sizes.sizes_of(pod).items()
    return _sizes.with_sizes(pod, {n: {side: floored(b, side) for side in SIDES} for n, b in sizes})


def _pod_level_errors(before: Json, after: Json) -> Iterator[str]:
    if before and not after:
        yield "spec.resources: Forbidden: pod-level resources cannot be removed"
        return
    for side in SIDES:
        if amounts(before, side).keys() - amounts(after, side).keys():
            yield f"spec.resources.{side}: Forbidden: pod-level resource {side} cannot be removed"
    if _others_change(before, after):
        yield "spec: Forbidden: only cpu and memory resources are mutable at pod-level"


def _shape_errors(old: Json, new: Json) -> Iterator[str]:
    for key in reversed(CONTAINER_LISTS):
        before, after = ([c["name"] for c in pod["spec"][key]] for pod in (old, new))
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
    if lowered and not rules.lowers_memory_in_place and "memory" not in restarts_on(after):
        yield (
            f"{path}.limits[memory]: Forbidden: memory limits cannot be "
            f"{'added' if was is None else 'decreased'} unless resizePolicy is RestartContainer"
        )


def _init_container_errors(path: str, before: Json, after: Json, rules: Rules) -> Iterator[str]:
    old, new = before["resources"], after["resources"]
    meddles = _meddles(before, after, rules)
    if rules.resizes_init_containers:
        if meddles:
            yield (
                f"{path}: Forbidden: "
                "only cpu and memory resources for init or sidecar containers are mutable"
            )
        if changed(old, new) and not is_sidecar(before) and restarts_on(after):
            yield (
                f"{path}: Forbidden: non-sidecar init containers with a resize policy of "
                "RestartContainer cannot be resized"
            )
    elif is_sidecar(before):
        if meddles:
            yield (
                "spec: Forbidden: only cpu and memory resources for sidecar containers are mutable"
            )
    elif _meddles(before, after, Rules()) or any(amounts(old, s) != amounts(new, s) for s in SIDES):
        yield "spec: Forbidden: resources for non-sidecar init containers are immutable"


def _meddles(before: Json, after: Json, rules: Rules) -> bool:
    """Whether a container changes in more than its CPU and memory."""
    old, new = before["resources"], after["resources"]
    # Up to 1.36, servers drop the new claims before comparing, and so refuse any pod with some.
    claims = new.get("claims") if rules.tolerates_claims else None
    return (
        before["resizePolicy"] != after["resizePolicy"]
        or (old.get("claims") or []) != (claims or [])
        or _others_change(old, new)
    )


def _others_change(before: Json, after: Json) -> bool:
    def others(block: Json, side: str) -> dict[str, Quantity]:
        return {r: amount for r, amount in amounts(block, side).items() if r not in RESIZABLE}

    # The server overlooks whatever is added to a list that was empty.
    return any(others(before, side) != others(after, side) for side in SIDES if before.get(side))
