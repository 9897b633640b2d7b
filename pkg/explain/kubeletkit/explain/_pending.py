"""A pod that has no node yet. What the scheduler says of it has the last word."""

import re

from kubeletkit.explain._allocation import Outlook
from kubeletkit.explain._binding import binding
from kubeletkit.explain._findings import Cause, Finding, cannot_tell, some
from kubeletkit.explain._outlook import extended_resources, outlook_of
from kubeletkit.explain._pod_claims import claim_names, claims_of
from kubeletkit.explain._snapshot import Snapshot, condition, status
from kubeletkit.internal.model import Json, extended, namespace

_PREEMPTION = re.compile(" (?:preemption:|still not schedulable|no new claims to deallocate)")
_OTHER_FILTERS = re.compile(
    r"Insufficient (cpu|memory|ephemeral|hugepages)|Too many pods|affinity rules|free ports"
    r"|topology spread|[Vv]olume"
)
_CHECK_SCHEDULER = "if this lasts, check that the scheduler runs, and what its log says"


def explain_pending(pod: Json, cluster: Snapshot) -> Finding:
    scheduled = condition(status(pod), "PodScheduled")
    said = _PREEMPTION.split(scheduled.get("message", ""))[0]
    quote = said and f"the scheduler says: {said}"
    if gates := pod["spec"].get("schedulingGates"):
        summary = f"it waits for the scheduling gates {some(gate['name'] for gate in gates)}"
        return Finding(Cause.OTHER, summary, fix="whatever set a gate has to remove it")
    if not claim_names(pod) and not extended_resources(pod):
        if not said:
            return Finding(Cause.OTHER, _unseen(pod), fix=_CHECK_SCHEDULER)
        return Finding(Cause.OTHER, quote, ["it asks for no device, so that is all that is known"])
    claims = claims_of(pod, cluster)
    if isinstance(claims, Finding):
        return claims.noting(quote * (claims.cause is Cause.UNKNOWN))
    own = cluster.claim(namespace(pod), extended.claim_name(pod) or "")
    for claim in filter(None, (*claims, own)):
        if waiting := binding(claim):
            return waiting
    outlook = outlook_of(claims, pod, cluster)
    if refusal := outlook.refusal:
        if outlook.doubt and not said:
            return cannot_tell(outlook.doubt, f"by the rules, {refusal.summary}", _unseen(pod))
        says_more = refusal.cause is Cause.UNKNOWN or bool(_OTHER_FILTERS.search(said))
        return refusal.noting(quote * says_more)
    return _despite_fit(pod, outlook, scheduled, cluster).noting(quote)


def _despite_fit(pod: Json, outlook: Outlook, scheduled: Json, cluster: Snapshot) -> Finding:
    said, fit = scheduled.get("message", ""), f"its devices are available on {some(outlook.fits)}"
    if "binding" in said.lower() and "DynamicResources" in said:
        summary = "a device did not meet its binding conditions, and the scheduler will try again"
        return Finding(Cause.BINDING, summary, fix="see the log of the driver's controller")
    if "timed out trying to allocate devices" in said:
        fix = "narrow the claim's selectors, or raise the scheduler's filterTimeout"
        return Finding(Cause.OTHER, f"the scheduler gave up its search, though {fit}", fix=fix)
    if outlook.hazard and scheduled.get("reason") == "SchedulerError":
        return outlook.hazard
    if outlook.hazard:
        why = "that depends on the order in which the scheduler tries devices"
        return cannot_tell(why, fit, f"but {outlook.hazard.summary}")
    ours = ["cannot allocate all claims", *(f"Insufficient {r}" for r in extended_resources(pod))]
    refused = sum(map(int, re.findall(rf"(\d+) (?:{'|'.join(map(re.escape, ours))})", said)))
    # The scheduler counts each node under the first of its filters that refuses it.
    if _OTHER_FILTERS.search(said) and refused <= len(cluster.nodes or ()) - len(outlook.fits):
        return Finding(Cause.OTHER, f"not for want of devices: {fit}")
    if outlook.doubt:
        return cannot_tell(outlook.doubt, f"by the rules, {fit}")
    if not said:
        return Finding(Cause.NONE, f"{fit}, and {_unseen(pod)}", fix=_CHECK_SCHEDULER)
    since = scheduled.get("lastTransitionTime")
    return Finding(
        Cause.CHANGED,
        f"{fit} now, so the state has changed or the cause is one that this command does not see",
        [f"it has been unschedulable since {since}"] if since else [],
        "the scheduler tries again within 5 minutes; if not, check its feature gates and its log",
    )


def _unseen(pod: Json) -> str:
    return f"{pod['spec'].get('schedulerName', 'the scheduler')} has not judged it yet"
