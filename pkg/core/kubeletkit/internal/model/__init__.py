"""What a pod asks for: its containers, their totals, its QoS class, and whether it fits a node.

These are pure functions over API objects, which stay JSON so that fields we do not know survive.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from kubeletkit.core import Quantity

K = TypeVar("K")
Json = dict[str, Any]
Resources = dict[str, Quantity]
QosClass = Literal["Guaranteed", "Burstable", "BestEffort"]

_ZERO = Quantity(0)


def uid(obj: Json) -> str:
    return str(obj["metadata"]["uid"])


def controller_of(obj: Json) -> Json | None:
    """The owner reference that has `controller: true`."""
    references: list[Json] = obj["metadata"].get("ownerReferences") or []
    return next((reference for reference in references if reference.get("controller")), None)


def name(obj: Json) -> str:
    return str(obj["metadata"]["name"])


def namespace(obj: Json) -> str:
    return str(obj["metadata"].get("namespace", "default"))


def init_containers(pod: Json) -> list[Json]:
    """Ordinary init containers and sidecars, in the order they start."""
    return list(pod["spec"].get("initContainers") or ())


def app_containers(pod: Json) -> list[Json]:
    return list(pod["spec"].get("containers") or ())


def ephemeral_containers(pod: Json) -> list[Json]:
    """Those of `kubectl debug`. They have no resources, so `all_containers` leaves them out."""
    return list(pod["spec"].get("ephemeralContainers") or ())


def all_containers(pod: Json) -> list[Json]:
    """Init containers, then app containers: the order of admission."""
    return init_containers(pod) + app_containers(pod)


def is_sidecar(init_container: Json) -> bool:
    return init_container.get("restartPolicy") == "Always"


def is_finished(pod: Json) -> bool:
    """Whether the pod has ended for good, and so holds no resources."""
    return (pod.get("status") or {}).get("phase") in ("Succeeded", "Failed")


def quantities(listed: Mapping[str, object] | None) -> Resources:
    """A resource list of the API, parsed."""
    return {resource: Quantity(str(amount)) for resource, amount in (listed or {}).items()}


def limits(container: Json) -> Resources:
    return quantities((container.get("resources") or {}).get("limits"))


def requests(container: Json) -> Resources:
    """A container's requests. As in the API server's defaulting, a lone limit is one too."""
    return limits(container) | quantities((container.get("resources") or {}).get("requests"))


def total(parts: Iterable[Mapping[K, Quantity]]) -> dict[K, Quantity]:
    result: dict[K, Quantity] = {}
    for part in parts:
        for resource, amount in part.items():
            result[resource] = result[resource] + amount if resource in result else amount
    return result


def pod_requests(pod: Json) -> Resources:
    """What the pod is charged on its node."""
    needed = aggregate(pod, requests) | pod_level(pod, "requests")
    return total([needed, quantities(pod["spec"].get("overhead"))])


def pod_limits(pod: Json) -> Resources:
    """The total of the limits that are set. A container without one adds nothing."""
    bounds = aggregate(pod, limits) | pod_level(pod, "limits")
    overhead = quantities(pod["spec"].get("overhead"))
    return total([bounds, {key: amount for key, amount in overhead.items() if bounds.get(key)}])


def qos_class(pod: Json) -> QosClass:
    """The class that the pod's spec implies, whatever its status says."""
    holders = all_containers(pod)
    if has_pod_level(pod):
        holders = [pod["spec"]]
    pairs = [
        (asked.get(resource, _ZERO), bounds.get(resource, _ZERO))
        for asked, bounds in ((requests(holder), limits(holder)) for holder in holders)
        for resource in ("cpu", "memory")
    ]
    if not any(request or limit for request, limit in pairs):
        return "BestEffort"
    if all(limit and request == limit for request, limit in pairs):
        return "Guaranteed"
    return "Burstable"


@dataclass(frozen=True)
class Shortage:
    """A resource that a node has too little of. CPU is in millicores, the rest in units."""

    resource: str
    requested: int
    used: int
    capacity: int

    @property
    def reason(self) -> str:
        return f"OutOf{self.resource}"

    @property
    def message(self) -> str:
        return (
            f"Node didn't have enough resource: {self.resource}, requested: {self.requested}, "
            f"used: {self.used}, capacity: {self.capacity}"
        )


def shortage(
    requested: Mapping[str, Quantity],
    used: Mapping[str, Quantity],
    allocatable: Mapping[str, Quantity],
) -> Shortage | None:
    """The first resource for which `requested` does not fit beside `used`, if any.

    Like the kubelet, this passes over an extended resource that the node does not list.
    """
    first = [key for key in ("pods", "cpu", "memory", "ephemeral-storage") if key in requested]
    for resource in first + sorted(requested.keys() - first):
        if "/" in resource and resource not in allocatable:
            continue
        amounts = (side.get(resource, _ZERO) for side in (requested, used, allocatable))
        wanted, taken, capacity = (a.milli if resource == "cpu" else a.value for a in amounts)
        if wanted and wanted > capacity - taken:
            return Shortage(resource, wanted, taken, capacity)
    return None


def aggregate(pod: Json, amounts: Callable[[Json], Resources]) -> Resources:
    """The containers' total at its peak: during one init container, or once all are running."""
    sidecars: Resources = {}
    moments = []
    for container in init_containers(pod):
        if is_sidecar(container):
            sidecars = total([sidecars, amounts(container)])
        else:
            moments.append(total([sidecars, amounts(container)]))
    peak = total([*map(amounts, app_containers(pod)), sidecars])
    for moment in moments:
        for resource, amount in moment.items():
            peak[resource] = max(peak.get(resource, amount), amount)
    return peak


def has_pod_level(pod: Json) -> bool:
    return bool(pod_level(pod, "requests") or pod_level(pod, "limits"))


def pod_level(pod: Json, kind: Literal["requests", "limits"]) -> Resources:
    """The amounts in `spec.resources`, of the resources that may be set there."""
    listed = quantities((pod["spec"].get("resources") or {}).get(kind))
    return {resource: amount for resource, amount in listed.items() if fits_pod_level(resource)}


def fits_pod_level(resource: str) -> bool:
    return resource in ("cpu", "memory") or resource.startswith("hugepages-")
