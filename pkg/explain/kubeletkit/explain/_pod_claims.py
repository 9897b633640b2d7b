"""The claims of a pod, and what can be wrong with one before any device is looked at."""

from kubeletkit.explain._findings import Cause, Finding, cannot_tell, some
from kubeletkit.explain._snapshot import Snapshot, status
from kubeletkit.internal.model import Json, name, namespace, uid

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
