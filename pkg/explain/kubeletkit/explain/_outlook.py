"""Where a pod could get its devices: from claims, from plugins, and on which nodes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from kubeletkit.explain._allocation import Allocation, Outlook
from kubeletkit.explain._findings import SHOWN, Cause, Finding, cannot_tell, count, some
from kubeletkit.explain._nodes import WIDEN, exclusion
from kubeletkit.explain._plugins import has_plugin, lack_of_plugin_devices
from kubeletkit.explain._requests import Ask, constraints_of, requests_of
from kubeletkit.explain._snapshot import Snapshot, status
from kubeletkit.explain._wording import no_class
from kubeletkit.internal.model import Json, extended, name, pod_requests


def extended_resources(pod: Json) -> dict[str, int]:
    return {key: size.value for key, size in pod_requests(pod).items() if "/" in key and size}


def outlook_of(claims: Sequence[Json], pod: Json | None, cluster: Snapshot) -> Outlook:
    """Where the claims could be allocated: for that pod, or else for any."""
    wanted = [claim for claim in claims if not status(claim).get("allocation")]
    amounts = extended_resources(pod) if pod else {}
    by_dra = {key: found for key in amounts if (found := _class_of(key, cluster))}
    requests = requests_of(wanted) + [
        [Ask("", key, {"deviceClassName": by_dra[key], "count": amounts[key]})] for key in by_dra
    ]
    if obstacle := _before_nodes([ask for request in requests for ask in request], cluster):
        return Outlook(refusal=obstacle)
    nodes = cluster.nodes or ()
    excluded = {name(n): why for n in nodes if pod and (why := exclusion(pod, n, claims))}
    if not (allowed := [node for node in nodes if name(node) not in excluded]):
        return Outlook(refusal=_no_node(excluded, claims))
    allowed, lack = _with_plugin_devices(amounts, by_dra, allowed, cluster)
    if not allowed:
        return Outlook(refusal=lack)
    allocation = Allocation(cluster, requests, constraints_of(wanted))
    outlook = allocation.on(allowed)
    if not (refusal := outlook.refusal) or refusal.cause.step < Cause.NO_DRIVER.step:
        return outlook
    if lack and refusal.cause is Cause.NO_DRIVER:
        return Outlook(refusal=lack)
    barred = [node for node in nodes if name(node) in excluded]
    barred, _ = _with_plugin_devices(amounts, by_dra, barred, cluster)
    if not barred or not (fits := allocation.on(barred).fits):
        return outlook
    lines = [f"{node} has the devices, but {excluded[node]}" for node in fits[:SHOWN]]
    if refusal.cause.step > Cause.TOO_FEW.step:
        return replace(outlook, refusal=refusal.noting(lines[0]))
    summary = f"its devices are available only on {count(len(fits), 'node')} that it cannot use"
    return replace(outlook, refusal=Finding(Cause.NODE_EXCLUDED, summary, lines, WIDEN))


def _before_nodes(asks: Sequence[Ask], cluster: Snapshot) -> Finding | None:
    for ask in asks:
        if cluster.classes is None:
            return cannot_tell("the DeviceClasses could not be read")
        if ask.device_class not in (classes := list(map(name, cluster.classes))):
            return no_class(ask, classes)
        if ask.unknown_fields:
            return cannot_tell(f"{ask} sets {some(ask.unknown_fields)}, which this does not know")
    if asks and cluster.slices is None:
        return cannot_tell("the ResourceSlices could not be read")
    return cannot_tell("the nodes could not be read") if cluster.nodes is None else None


def _with_plugin_devices(
    amounts: Mapping[str, int], by_dra: Collection[str], nodes: list[Json], cluster: Snapshot
) -> tuple[list[Json], Finding | None]:
    """Drops the nodes that must take a resource from a plugin and cannot, and says why."""
    last = None
    for resource, amount in amounts.items():
        from_plugin = [n for n in nodes if resource not in by_dra or has_plugin(n, resource)]
        if from_plugin:
            from_dra = [n for n in nodes if resource in by_dra and not has_plugin(n, resource)]
            roomy, lack = lack_of_plugin_devices(resource, amount, from_plugin, cluster)
            nodes, last = roomy + from_dra, lack or last
    return nodes, last


def _no_node(excluded: dict[str, str], claims: Sequence[Json]) -> Finding:
    by_reason: dict[str, list[str]] = {}
    for node, why in excluded.items():
        by_reason.setdefault(why, []).append(node)
    lines = [f"{some(nodes, 2)}: {why}" for why, nodes in by_reason.items()][: SHOWN + 2]
    summary = "there is no node that it can use"
    fix = WIDEN
    if any(status(claim).get("allocation") for claim in claims):
        fix += ", or give the pod a claim of its own"
    return Finding(Cause.NODE_EXCLUDED, summary, lines, fix)


def _class_of(resource: str, cluster: Snapshot) -> str | None:
    """Of several classes for one resource, the scheduler takes the newest."""
    if resource.startswith(extended.CLASS_PREFIX):
        return resource.removeprefix(extended.CLASS_PREFIX)
    classes = [
        c for c in cluster.classes or () if c["spec"].get("extendedResourceName") == resource
    ]
    classes.sort(key=name)
    newest = max(classes, key=lambda c: c["metadata"].get("creationTimestamp", ""), default=None)
    return name(newest) if newest else None
