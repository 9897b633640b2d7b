"""From requests and limits to cgroup values, as the kubelet computes them. No I/O."""

import math
from dataclasses import dataclass

from kubeletkit.core import Quantity
from kubeletkit.internal import model
from kubeletkit.internal.model import Json

CPU_PERIOD = 100_000
MIN_SHARES = 2
_MAX_SHARES = 262_144
_MIN_QUOTA = 1000
_MAX_WEIGHT = 10_000


@dataclass(frozen=True, slots=True)
class Limits:
    """What one cgroup should hold, in v1's units. `None` is no limit."""

    cpu_shares: int = MIN_SHARES
    cpu_quota: int | None = None
    """Microseconds in each `CPU_PERIOD`."""
    memory: int | None = None
    """Bytes."""


def milli_to_shares(milli: int) -> int:
    return min(max(milli * 1024 // 1000, MIN_SHARES), _MAX_SHARES)


def milli_to_quota(milli: int) -> int:
    return max(milli * CPU_PERIOD // 1000, _MIN_QUOTA)


def linear_weight(shares: int) -> int:
    """The v2 weight that the kubelet gives a pod, and older runtimes a container."""
    return 1 + (shares - MIN_SHARES) * (_MAX_WEIGHT - 1) // (_MAX_SHARES - MIN_SHARES)


def curved_weight(shares: int) -> int:
    """The v2 weight that newer runtimes give a container: 1024 shares are the default, 100."""
    if shares <= MIN_SHARES:
        return 1
    if shares >= _MAX_SHARES:
        return _MAX_WEIGHT
    log = math.log2(shares)
    # One division keeps the exponent exact at 1024 shares, where rounding up would give 101.
    return math.ceil(math.pow(10, (log * log + 125 * log - 126) / 612))


def container_limits(pod: Json, container: Json) -> Limits:
    """The values of one container. Where it has no limit, the pod-level one applies."""
    limits = _pod_level_limits(pod) | {k: v for k, v in model.limits(container).items() if v}
    request = model.requests(container).get("cpu", limits.get("cpu"))
    return _limits(request, limits)


def pod_limits(pod: Json) -> Limits:
    """The values of the pod's cgroup."""
    if model.qos_class(pod) == "BestEffort":
        return Limits()
    return _limits(model.pod_requests(pod).get("cpu"), pod_caps(pod))


def pod_caps(pod: Json) -> dict[str, Quantity]:
    """The limits of the pod as a whole, which has one only if it or all its containers do."""
    pod_level = _pod_level_limits(pod)
    each = [model.limits(container) for container in model.all_containers(pod)]
    return {
        resource: total
        for resource, total in model.pod_limits(pod).items()
        if resource in pod_level or all(limits.get(resource) for limits in each)
    }


def pod_cgroup_path(pod: Json) -> str:
    """Where the kubelet's cgroupfs driver puts the pod, below the node's cgroup root."""
    qos = model.qos_class(pod)
    parent = "kubepods" if qos == "Guaranteed" else f"kubepods/{qos.lower()}"
    return f"{parent}/pod{model.uid(pod)}"


def _pod_level_limits(pod: Json) -> dict[str, Quantity]:
    return {k: v for k, v in model.limits(pod["spec"]).items() if v}


def _limits(cpu_request: Quantity | None, limits: dict[str, Quantity]) -> Limits:
    cpu, memory = limits.get("cpu"), limits.get("memory")
    return Limits(
        cpu_shares=milli_to_shares(cpu_request.milli if cpu_request else 0),
        cpu_quota=milli_to_quota(cpu.milli) if cpu else None,
        memory=memory.value if memory else None,
    )
