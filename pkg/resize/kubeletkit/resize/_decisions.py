"""What a node decides about a resize. `plan` and the built-in node both ask here."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from kubeletkit.core import Quantity
from kubeletkit.internal.model import Json, pod_requests, qos_class, shortage, total
from kubeletkit.resize._sizes import POD, RESIZABLE, amounts, changed, sizes_of

PENDING = "PodResizePending"
IN_PROGRESS = "PodResizeInProgress"
DEFERRED = "Deferred"
INFEASIBLE = "Infeasible"
ERROR = "Error"

_ZERO = Quantity(0)


@dataclass(frozen=True)
class Objection:
    """Why a resize is not allocated: the reason and message of `PodResizePending`."""

    reason: str
    message: str
    detail: str = field(default="", compare=False)
    """For an infeasible one, the `reason_detail` that a kubelet counts it under."""


def objection(
    allocated: Json,
    desired: Json,
    *,
    allocatable: Mapping[str, Quantity],
    others: Iterable[Json],
    static_cpu_policy: bool,
    static_memory_policy: bool = False,
    resizes_pod_level: bool = True,
) -> Objection | None:
    """Says why a pod cannot go from `allocated` to `desired`, or None if it can.

    `others` are the node's other active pods, each with its allocated resources.
    """
    if not resizes_pod_level and changed(sizes_of(allocated)[POD], sizes_of(desired)[POD]):
        return Objection(
            INFEASIBLE,
            "InPlacePodLevelResourcesVerticalScaling is disabled",
            "plr_feature_gate_off",
        )
    if static_cpu_policy and _moves_pinned("cpu", allocated, desired):
        return Objection(
            INFEASIBLE,
            'Resize is infeasible for Guaranteed Pods alongside CPU Manager policy "static"',
            "guaranteed_pod_cpu_manager_static_policy",
        )
    if static_memory_policy and _moves_pinned("memory", allocated, desired):
        return Objection(
            INFEASIBLE,
            'Resize is infeasible for Guaranteed Pods alongside Memory Manager policy "Static"',
            "guaranteed_pod_memory_manager_static_policy",
        )
    requests = pod_requests(desired)
    for resource in ("memory", "cpu"):
        if lack := shortage({resource: requests.get(resource, _ZERO)}, {}, allocatable):
            return Objection(
                INFEASIBLE,
                f"Node didn't have enough capacity: {resource}, requested: {lack.requested}, "
                f"capacity: {lack.capacity}",
                "insufficient_node_allocatable",
            )
    wanted = {resource: requests.get(resource, _ZERO) for resource in RESIZABLE}
    if lack := shortage(wanted, total(map(pod_requests, others)), allocatable):
        return Objection(DEFERRED, lack.message)
    return None


def restarts(container: Json, before: Json, after: Json) -> bool:
    """Whether going from one `effective` block to another restarts a running container."""
    return not restarts_on(container).isdisjoint(changed(before, after))


def restarts_on(container: Json) -> set[str]:
    """Names the resources whose resize restarts the container."""
    policies = container.get("resizePolicy") or ()
    return {p["resourceName"] for p in policies if p.get("restartPolicy") == "RestartContainer"}


def retry_rank(allocated: Json, desired: Json) -> tuple[bool, int, bool]:
    """Orders deferred resizes, lowest first; ties go to the one that has waited longest."""
    held = pod_requests(allocated)
    grows = any(amount > held.get(r, _ZERO) for r, amount in pod_requests(desired).items())
    return grows, -(desired["spec"].get("priority") or 0), qos_class(desired) != "Guaranteed"


def _moves_pinned(resource: str, allocated: Json, desired: Json) -> bool:
    def asked(pod: Json) -> list[Quantity | None]:
        return [amounts(b, "requests").get(resource) for n, b in sizes_of(pod).items() if n != POD]

    return qos_class(desired) == "Guaranteed" and asked(allocated) != asked(desired)
