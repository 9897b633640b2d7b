"""A pod that has no node yet. What the scheduler says of it has the last word."""

import re
from collections.abc import Sequence
from dataclasses import replace

from kubeletkit.explain._allocation import Allocation, Outlook
from kubeletkit.explain._binding import binding
from kubeletkit.explain._findings import SHOWN, Cause, Finding, cannot_tell, count, some
from kubeletkit.explain._nodes import WIDEN, exclusion
from kubeletkit.explain._plugins import lack_of_plugin_devices, offered
from kubeletkit.explain._requests import Ask, constraints_of, requests_of
from kubeletkit.explain._snapshot import Snapshot, condition, status
from kubeletkit.internal.model import Json, extended, name, namespace, pod_requests, uid

_MAX_CONSUMERS = 256


def claim_names(pod: Json) -> dict[str, str | None]:
    """The claim of each entry in `resourceClaims`, or None if it is yet to be made."""
    made = {
        e["name"]: e.get("resourceClaimName")
        for e in status(pod).get("resourceClaimStatuses") or ()
    }
    return {
        entry["name"]: entry.get("resourceClaimName") or made.get(entry["name"])
        for entry in pod["spec"].get("resourceClaims") or ()
        if made.get(entry["name"], True)  # An entry in the status without a name needs no claim.
    }


def extended_resources(pod: Json) -> dict[str, int]:
    return {key: size.value for key, size in pod_requests(pod).items() if "/" in key and size}


def explain_pending(pod: Json, cluster: Snapshot) -> Finding:
    scheduled = condition(status(pod), "PodScheduled")
    said = str(scheduled.get("message", "")).partition(" preemption:")[0]
    quote = said and f"the scheduler says: {said}"
    if gates := pod["spec"].get("schedulingGates"):
        summary = f"it waits for the scheduling gates {some(gate['name'] for gate in gates)}"
        return Finding(Cause.OTHER, summary, fix="whatever set a gate has to remove it")
    if not claim_names(pod) and not extended_resources(pod):
        return Finding(Cause.OTHER, "it asks for no device").noting(quote or _unseen(pod))
    claims = claims_of(pod, cluster)
    if isinstance(claims, Finding):
        return claims.noting(quote * (claims.cause is Cause.UNKNOWN))
    for claim in claims:
        if waiting := binding(claim):
            return waiting
    outlook = outlook_of(claims, pod, cluster)
    if refusal := outlook.refusal:
        if outlook.doubt and not said:
            return cannot_tell(outlook.doubt, f"by the rules, {refusal.summary}", _unseen(pod))
        return refusal.noting(quote * (refusal.cause in (Cause.UNKNOWN, Cause.OTHER)))
    return _despite_fit(pod, outlook, scheduled, cluster).noting(quote)


def claims_of(pod: Json, cluster: Snapshot) -> list[Json] | Finding:
    """The pod's claims, or what is wrong with one."""
    claims = []
    for entry, called in claim_names(pod).items():
        if called is None:
            return _not_made(pod, entry, cluster)
        if cluster.claims is None:
            return cannot_tell(f"its claim {called} could not be read")
        if (claim := cluster.claim(namespace(pod), called)) is None:
            summary = f"there is no ResourceClaim {called} in namespace {namespace(pod)}"
            return Finding(Cause.NO_CLAIM, summary, fix="create the claim, or the pod afresh")
        if claim["metadata"].get("deletionTimestamp"):
            fix = "let the pods that still use it end, then create it afresh"
            return Finding(Cause.CLAIM_UNUSABLE, f"its claim {called} is being deleted", fix=fix)
        users = [each["uid"] for each in status(claim).get("reservedFor") or ()]
        if len(users) >= _MAX_CONSUMERS and uid(pod) not in users:
            summary = f"its claim {called} has {len(users)} users, which is the most it can have"
            return Finding(Cause.CLAIM_UNUSABLE, summary, fix="end one, or use another claim")
        if claim not in claims:
            claims.append(claim)
    return claims


def _not_made(pod: Json, entry: str, cluster: Snapshot) -> Finding:
    (source,) = (each for each in pod["spec"]["resourceClaims"] if each["name"] == entry)
    template = source.get("resourceClaimTemplateName")
    if cluster.templates is not None and template not in map(name, cluster.templates):
        return Finding(
            Cause.NO_TEMPLATE,
            f"there is no ResourceClaimTemplate {template} in namespace {namespace(pod)}",
            [f"the templates there are: {some(map(name, cluster.templates), 5)}"],
            "create the template; the pod then goes on by itself",
        )
    summary = f"its claim {entry} has not been made from the template {template} yet"
    if event := cluster.last_event("FailedResourceClaimCreation"):
        said = [f"the controller says: {event.get('message')}"]
        return Finding(Cause.NO_CLAIM, summary, said, "mend that; the controller keeps trying")
    return Finding(Cause.NO_CLAIM, summary, fix="if this lasts, check kube-controller-manager")


def outlook_of(claims: Sequence[Json], pod: Json | None, cluster: Snapshot) -> Outlook:
    """Where the claims could be allocated: for that pod, or else for any."""
    wanted = [claim for claim in claims if not status(claim).get("allocation")]
    amounts = extended_resources(pod) if pod else {}
    by_dra = {key: found for key in amounts if (found := _class_of(key, cluster))}
    requests = requests_of(wanted) + [
        [Ask("", key, {"deviceClassName": by_dra[key], "count": amounts[key]})] for key in by_dra
    ]
    needed = {"DeviceClasses": cluster.classes, "ResourceSlices": cluster.slices}
    for kind, objects in ((needed if requests else {}) | {"nodes": cluster.nodes}).items():
        if objects is None:
            return Outlook(refusal=cannot_tell(f"the {kind} could not be read"))
    nodes = cluster.nodes or ()
    excluded = {name(n): why for n in nodes if pod and (why := exclusion(pod, n, claims))}
    if not (allowed := [node for node in nodes if name(node) not in excluded]):
        return Outlook(refusal=_no_node(excluded, claims))
    plugins_lack = None
    for resource, amount in amounts.items():
        # Only a node whose plugin does not offer the resource gets it from a DRA driver.
        without = [n for n in allowed if resource in by_dra and not _offers(n, resource)]
        if len(without) < len(allowed):
            rest = [n for n in allowed if resource not in by_dra or _offers(n, resource)]
            roomy, lack = lack_of_plugin_devices(resource, amount, rest, cluster)
            allowed, plugins_lack = roomy + without, lack or plugins_lack
        if not allowed:
            return Outlook(refusal=plugins_lack)
    allocation = Allocation(
        cluster, requests, constraints_of(wanted), lambda ask, node: _offers(node, ask.name)
    )
    outlook = allocation.on(allowed)
    if not (refusal := outlook.refusal) or refusal.cause.step < Cause.NO_DRIVER.step:
        return outlook
    if plugins_lack and refusal.cause is Cause.NO_DRIVER:
        return Outlook(refusal=plugins_lack)
    barred = [node for node in nodes if name(node) in excluded]
    barred = [
        node for node in barred if all(key in by_dra or _offers(node, key) for key in amounts)
    ]
    if not barred or not (fits := allocation.on(barred).fits):
        return outlook
    lines = [f"{node} has the devices, but {excluded[node]}" for node in fits[:SHOWN]]
    if refusal.cause.step > Cause.TOO_FEW.step:
        return replace(outlook, refusal=refusal.noting(lines[0]))
    summary = f"its devices are available only on {count(len(fits), 'node')} that it cannot use"
    return replace(outlook, refusal=Finding(Cause.NODE_EXCLUDED, summary, lines, WIDEN))


def _no_node(excluded: dict[str, str], claims: Sequence[Json]) -> Finding:
    by_reason: dict[str, list[str]] = {}
    for node, why in excluded.items():
        by_reason.setdefault(why, []).append(node)
    lines = [f"{some(nodes, 2)}: {why}" for why, nodes in by_reason.items()][: SHOWN + 2]
    summary = f"it can use none of the cluster's {count(len(excluded), 'node')}"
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


def _offers(node: Json, resource: str) -> bool:
    return offered(node, "allocatable", resource) > 0


def _despite_fit(pod: Json, outlook: Outlook, scheduled: Json, cluster: Snapshot) -> Finding:
    said, fit = scheduled.get("message", ""), f"its devices are available on {some(outlook.fits)}"
    if "binding" in said.lower() and "DynamicResources" in said:
        summary = "a device did not meet its binding conditions, and the scheduler will try again"
        return Finding(Cause.BINDING, summary, fix="see the log of the driver's controller")
    if outlook.hazard and scheduled.get("reason") == "SchedulerError":
        return outlook.hazard
    if outlook.hazard:
        return cannot_tell(
            "that depends on the scheduler's order", fit, f"but {outlook.hazard.summary}"
        )
    ours = ["cannot allocate all claims", *(f"Insufficient {r}" for r in extended_resources(pod))]
    refused = sum(map(int, re.findall(rf"(\d+) (?:{'|'.join(map(re.escape, ours))})", said)))
    # The scheduler counts each node under the first of its filters that refuses it.
    others = re.search(
        r"Insufficient (cpu|memory|ephemeral|hugepages)|Too many pods|affinity rules"
        r"|free ports|topology spread|[Vv]olume",
        said,
    )
    if said and others and refused <= len(cluster.nodes or ()) - len(outlook.fits):
        return Finding(Cause.OTHER, f"not for want of devices: {fit}")
    if outlook.doubt:
        return cannot_tell(outlook.doubt, f"by the rules, {fit}")
    if not said:
        return Finding(Cause.NONE, f"{fit}, and {_unseen(pod)}")
    since = scheduled.get("lastTransitionTime")
    return Finding(
        Cause.CHANGED,
        f"{fit} now, so the state has changed or the cause is one that this command does not see",
        [f"it has been unschedulable since {since}"] if since else [],
        "the scheduler tries again within 5 minutes; if not, check its feature gates and its log",
    )


def _unseen(pod: Json) -> str:
    return f"{pod['spec'].get('schedulerName', 'the scheduler')} has not judged it yet"
