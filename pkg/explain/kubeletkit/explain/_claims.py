"""A claim. The scheduler allocates one only for a pod, so a waiting pod speaks for it."""

from collections.abc import Iterable

from kubeletkit.explain._binding import binding, device_name, results
from kubeletkit.explain._findings import Cause, Explanation, Finding, cannot_tell, some
from kubeletkit.explain._outlook import outlook_of
from kubeletkit.explain._pod_claims import claim_names
from kubeletkit.explain._pods import explain_pod
from kubeletkit.explain._snapshot import Snapshot, status
from kubeletkit.internal.model import Json, extended, name, namespace


def waiting_user(claim: Json, pods: Iterable[Json]) -> Json | None:
    """The first pod that uses the claim and has not started."""
    for pod in pods:
        uses = name(claim) in (*claim_names(pod).values(), extended.claim_name(pod))
        waits = status(pod).get("phase") == "Pending" and not pod["metadata"].get(
            "deletionTimestamp"
        )
        if uses and waits and namespace(pod) == namespace(claim):
            return pod
    return None


def explain_claim(claim: Json, cluster: Snapshot) -> Explanation:
    state = "allocated" if status(claim).get("allocation") else "pending"
    if claim["metadata"].get("deletionTimestamp"):
        state = "being deleted"
    finding = _finding(claim, state, cluster)
    return Explanation("claim", namespace(claim), name(claim), state, finding, cluster.unread)


def _finding(claim: Json, state: str, cluster: Snapshot) -> Finding:
    users = some(
        f"{u['resource'][:-1]} {u['name']}" for u in status(claim).get("reservedFor") or ()
    )
    if state == "being deleted":
        finalizers = f"finalizers: {some(claim['metadata'].get('finalizers') or ())}"
        fix = "let its users end; the controller then removes its finalizer"
        return Finding(Cause.CLAIM_UNUSABLE, f"it is reserved for {users}", [finalizers], fix)
    if pod := waiting_user(claim, cluster.pods or ()):
        found = explain_pod(pod, cluster).finding
        if state == "allocated" and found.cause is not Cause.BINDING:
            summary = f"pod {name(pod)} has not started: {found.summary}"
            return Finding(found.cause, summary, found.details, found.fix)
        return found.noting(f"pod {name(pod)} waits for it")
    if state == "allocated":
        held = f"it has {some(map(device_name, results(claim)))}, and is reserved for {users}"
        return binding(claim) or Finding(Cause.NONE, held)
    outlook = outlook_of([claim], None, cluster)
    unused = "no pod waits for it" if cluster.pods is not None else ""
    if outlook.refusal and not outlook.doubt:
        return outlook.refusal.noting(unused)
    if outlook.refusal:
        return cannot_tell(outlook.doubt, f"by the rules, {outlook.refusal.summary}").noting(unused)
    fit = f"its devices are available on {some(outlook.fits)}"
    if not unused:
        return cannot_tell("its pods could not be read", fit)
    return Finding(
        Cause.NO_CONSUMER,
        "no pod waits for it, and a claim is allocated only for a pod",
        [fit],
        "create a pod that names it in spec.resourceClaims",
    ).noting(
        outlook.doubt and f"but {outlook.doubt}",
        f"but perhaps {outlook.hazard.summary}" if outlook.hazard else "",
    )
