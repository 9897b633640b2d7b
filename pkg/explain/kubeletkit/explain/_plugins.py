"""A pending pod that asks for a device plugin's resource."""

import difflib
from collections import defaultdict
from collections.abc import Sequence

from kubeletkit.core import Quantity
from kubeletkit.explain._findings import SHOWN, Cause, Finding, cannot_tell, count, some
from kubeletkit.explain._nodes import WIDEN
from kubeletkit.explain._snapshot import Snapshot, full_name, status
from kubeletkit.internal.model import Json, all_containers, is_finished, name, pod_requests

RESTART_PLUGIN = "see that the device plugin runs on the node, and what its log says"


def offered(node: Json, side: str, resource: str) -> int:
    """The node's "capacity" or "allocatable"."""
    return Quantity(status(node).get(side, {}).get(resource, 0)).value


def has_plugin(node: Json, resource: str) -> bool:
    """Only without one does a node get an extended resource from a DRA driver."""
    return offered(node, "allocatable", resource) > 0


def lack_of_plugin_devices(
    resource: str, needed: int, nodes: Sequence[Json], cluster: Snapshot
) -> tuple[list[Json], Finding | None]:
    """The nodes that have enough free, or why there is none."""
    sizes = {name(node): offered(node, "allocatable", resource) for node in nodes}
    if not any(sizes.values()):
        return [], _not_offered(resource, nodes, cluster)
    if (most := max(sizes.values())) < needed:
        summary = f"it needs {needed} {resource}, and no node that it can use has more than {most}"
        return [], Finding(Cause.TOO_FEW, summary, _unhealthy(resource, nodes), "ask for fewer")
    if cluster.pods is None:
        return [], cannot_tell(f"the pods that hold {resource} could not be read")
    held: dict[str, dict[str, int]] = defaultdict(dict)
    for pod in cluster.pods:
        # Few pods name the resource, and this is much cheaper than adding up their requests.
        named = any(
            resource in c.get("resources", {}).get("limits", ()) for c in all_containers(pod)
        )
        if named and pod["spec"].get("nodeName") and not is_finished(pod):
            held[pod["spec"]["nodeName"]][full_name(pod)] = pod_requests(pod)[resource].value
    free = {node: size - sum(held[node].values()) for node, size in sizes.items() if size}
    if roomy := [node for node in nodes if free.get(name(node), 0) >= needed]:
        return roomy, None
    lines = [
        f"{node}: {max(free[node], 0)} of {sizes[node]} free; held by "
        + some(f"{pod} ({n})" for pod, n in held[node].items())
        for node in sorted(free, key=lambda node: (sizes[node] < needed, -free[node]))[:SHOWN]
    ]
    used = sum(sum(held[node].values()) for node in free)
    summary = f"it needs {needed} {resource} on one node; of {sum(sizes.values())} on "
    summary += f"{count(len(free), 'node')}, {used} {'is' if used == 1 else 'are'} in use"
    fix = "wait for a holder to end, delete one, or add devices"
    return [], Finding(Cause.IN_USE, summary, [*lines, *_unhealthy(resource, nodes)], fix)


def _not_offered(resource: str, nodes: Sequence[Json], cluster: Snapshot) -> Finding:
    if once := [node for node in nodes if resource in status(node).get("capacity", ())]:
        summary = f"the plugin for {resource} is gone, or has no healthy device"
        lines = _unhealthy(resource, once) or [f"{some(map(name, once))}: listed, with none left"]
        return Finding(Cause.PLUGIN_GONE, summary, lines, RESTART_PLUGIN)
    everyone = cluster.nodes or ()
    if others := [name(node) for node in everyone if offered(node, "allocatable", resource)]:
        summary = f"{resource} is only on nodes that it cannot use: {some(others)}"
        return Finding(Cause.NODE_EXCLUDED, summary, fix=WIDEN)
    if cluster.classes is None:
        return cannot_tell(f"no node lists {resource}, and the DeviceClasses could not be read")
    known = sorted(
        {key for node in everyone for key in status(node).get("capacity", ()) if "/" in key}
    )
    lines = [f"nodes offer: {some([*difflib.get_close_matches(resource, known), *known], 5)}"]
    fix = "correct the name, or install its device plugin or DRA driver"
    return Finding(Cause.NO_DRIVER, f"no node and no DeviceClass offers {resource}", lines, fix)


def _unhealthy(resource: str, nodes: Sequence[Json]) -> list[str]:
    return [
        f"{name(node)}: {size - healthy} of {size} are unhealthy or without their plugin"
        for node in nodes
        if (size := offered(node, "capacity", resource))
        > (healthy := offered(node, "allocatable", resource))
    ][:SHOWN]
