"""How pods, PodGroups and ResourceClaims refer to each other.

The kubelet side and the claim controller must agree on these rules, so they live here. Wherever a
function takes `group`, it is the name of the pod's PodGroup if group claims are enabled, else None.
Groups are compared by name, as upstream does: a kubelet never reads the PodGroup.
"""

from kubeletkit.core import KubeletKitError
from kubeletkit.internal.model import Json
from kubeletkit.internal.model import controller_of as controller_of

ENTRY_ANNOTATION = "resource.kubernetes.io/pod-claim-name"
GROUP_GATE = "DRAWorkloadResourceClaims"
GROUP_API = "scheduling.k8s.io"
# Stands in for `spec.schedulingGroup` under an API server that drops that field.
GROUP_LABEL = "kubeletkit.dev/pod-group"


class ClaimError(KubeletKitError):
    """A pod cannot use one of its claims, or a driver did not do what it was asked."""


def group_name(pod: Json) -> str | None:
    """The PodGroup that `pod` belongs to, in its own namespace."""
    named: str | None = (pod["spec"].get("schedulingGroup") or {}).get("podGroupName")
    return named or (pod["metadata"].get("labels") or {}).get(GROUP_LABEL) or None


def entries(owner: Json) -> list[Json]:
    """The `spec.resourceClaims` of a pod or a PodGroup."""
    return owner["spec"].get("resourceClaims") or []


def is_generated(entry: Json) -> bool:
    """Whether the claim of `entry` is made from a template, and so must have the right owner."""
    return not entry.get("resourceClaimName")


def recorded(owner: Json) -> dict[str, str | None]:
    """The generated claims that the status of a pod or a PodGroup names, by entry."""
    statuses = (owner.get("status") or {}).get("resourceClaimStatuses") or ()
    return {status["name"]: status.get("resourceClaimName") for status in statuses}


def claim_name(owner: Json, entry: Json) -> str | None:
    """The ResourceClaim behind an entry of a pod or a PodGroup, or None if it needs none.

    Raises:
        ClaimError: the claim has still to be generated.
    """
    if not is_generated(entry):
        return str(entry["resourceClaimName"])
    if entry["name"] not in (names := recorded(owner)):
        raise ClaimError(f'pod "{_key(owner)}": ResourceClaim not created yet')
    return names[entry["name"]]


def is_owned_by(claim: Json, owner: Json) -> bool:
    """Whether this very object, and not an earlier one of its name, controls `claim`."""
    reference = controller_of(claim)
    return reference is not None and reference["uid"] == owner["metadata"]["uid"]


def check_owner(claim: Json, pod: Json, group: str | None) -> None:
    """Raise `ClaimError` unless `claim` was generated for `pod` or for its group."""
    reference = controller_of(claim) or {}
    owned_by_group = (
        reference.get("kind") == "PodGroup"
        and reference["apiVersion"].partition("/")[0] == GROUP_API
        and reference["name"] == group
    )
    if owned_by_group or is_owned_by(claim, pod):
        return
    why = f"neither Pod nor PodGroup {group} is the owner" if group else "Pod is not owner"
    raise ClaimError(f"ResourceClaim {_key(claim)} was not created for Pod {_key(pod)} ({why})")


def reservations(claim: Json) -> list[Json]:
    """The `status.reservedFor` of `claim`."""
    return (claim.get("status") or {}).get("reservedFor") or []


def is_group_reservation(consumer: Json) -> bool:
    return (consumer.get("apiGroup"), consumer["resource"]) == (GROUP_API, "podgroups")


def is_reserved_for(claim: Json, pod: Json, group: str | None) -> bool:
    """Whether `pod` may use `claim`, in its own right or as a member of `group`."""
    return any(
        consumer["uid"] == pod["metadata"]["uid"]
        or (is_group_reservation(consumer) and consumer["name"] == group)
        for consumer in reservations(claim)
    )


def allocation(claim: Json) -> Json | None:
    """The `status.allocation` of `claim`, if it is allocated."""
    allocated: Json | None = (claim.get("status") or {}).get("allocation")
    return allocated


def allocated_devices(claim: Json) -> list[Json]:
    """The scheduler's results: one for each device, of whichever driver."""
    return ((allocation(claim) or {}).get("devices") or {}).get("results") or []


def results_for(claim: Json, driver: str) -> list[Json]:
    return [result for result in allocated_devices(claim) if result["driver"] == driver]


def _key(obj: Json) -> str:
    return f"{obj['metadata']['namespace']}/{obj['metadata']['name']}"
