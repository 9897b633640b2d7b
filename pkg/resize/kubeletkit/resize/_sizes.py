"""The part of a pod that a resize changes, apart from the rest of it."""

from collections.abc import Mapping
from typing import TypeAlias

from kubeletkit.core import Quantity, UsageError
from kubeletkit.internal.kube import as_json
from kubeletkit.internal.model import Json, all_containers, init_containers, is_sidecar, quantities

RESIZABLE = ("cpu", "memory")
SIDES = ("requests", "limits")
CONTAINER_LISTS = ("initContainers", "containers")

POD = ""
"""Stands for the pod-level `spec.resources` among container names, which are never empty."""

Sizes: TypeAlias = Mapping[str, Json]
"""Each container's `resources` by its name, and the pod's own under `POD`."""


def sizes_of(pod: Json) -> Sizes:
    sizes = {c["name"]: c.get("resources") or {} for c in all_containers(pod)}
    return sizes | {POD: pod["spec"].get("resources") or {}}


def with_sizes(pod: Json, sizes: Sizes) -> Json:
    """Returns the pod with other resources. It shares all else with `pod`, which is unchanged."""
    spec = dict(pod["spec"])
    for key in CONTAINER_LISTS:
        if spec.get(key):
            spec[key] = [
                c | {"resources": sizes[c["name"]]} if c["name"] in sizes else c for c in spec[key]
            ]
    if sizes.get(POD):
        spec["resources"] = sizes[POD]
    elif POD in sizes:
        spec.pop("resources", None)
    return pod | {"spec": spec}


def effective(sizes: Sizes) -> Sizes:
    """Gives each container the pod's limit on a resource for which it has none of its own."""
    offered = {r: q for r, q in amounts(sizes.get(POD), "limits").items() if q and r in RESIZABLE}

    def inheriting(block: Json) -> Json:
        own = amounts(block, "limits")
        inherited = {r: str(amount) for r, amount in offered.items() if not own.get(r)}
        return block | {"limits": (block.get("limits") or {}) | inherited} if inherited else block

    return {name: inheriting(block) for name, block in sizes.items()} if offered else sizes


def amounts(resources: Json | None, side: str) -> dict[str, Quantity]:
    """Returns the requests or the limits of a `resources` block, to compare by value."""
    return quantities((resources or {}).get(side))


def changed(before: Json, after: Json) -> list[str]:
    """Names the resizable resources whose request or limit differs between two blocks."""
    if before == after:
        return []
    sides = [(amounts(before, side), amounts(after, side)) for side in SIDES]
    return [r for r in RESIZABLE if any(old.get(r) != new.get(r) for old, new in sides)]


def differ(before: Sizes, after: Sizes) -> bool:
    return any(changed(before.get(name, {}), block) for name, block in after.items())


def names(pod: Json, key: str) -> list[str]:
    """The names in one of `CONTAINER_LISTS`."""
    return [c["name"] for c in pod["spec"].get(key) or ()]


def generation_of(pod: Json) -> int:
    return int(pod["metadata"].get("generation") or 0)


def statuses(pod: Json) -> dict[str, Json]:
    """Returns the status of each container that has one, by name."""
    status = pod.get("status") or {}
    keys = ("initContainerStatuses", "containerStatuses")
    return {entry["name"]: entry for key in keys for entry in status.get(key) or ()}


def is_running(container_status: Json) -> bool:
    return "running" in (container_status.get("state") or {})


def runs_once(pod: Json, container: Json) -> bool:
    return container in init_containers(pod) and not is_sidecar(container)


def as_pod(obj: object) -> Json:
    """Returns a caller's pod as JSON, having checked that it is one."""
    pod = as_json(obj)
    spec = pod.get("spec")
    if not isinstance(spec, dict) or not spec.get("containers"):
        raise UsageError(f"expected a Pod with spec.containers, got a {pod.get('kind', 'mapping')}")
    if "init_containers" in spec:
        raise UsageError("pass the V1Pod itself: its to_dict() renames the fields")
    return pod
