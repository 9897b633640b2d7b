"""What a pod's status shows of its spec, allowing for all that a node rounds on the way."""

from collections.abc import Iterator
from dataclasses import replace

from kubeletkit.core import Quantity
from kubeletkit.internal.cgroups.limits import (
    container_limits,
    curved_weight,
    linear_weight,
    milli_to_quota,
    milli_to_shares,
)
from kubeletkit.internal.model import Json, all_containers, quantities
from kubeletkit.resize._sizes import RESIZABLE, amounts, is_running, runs_once, statuses

_ZERO = Quantity(0)
_LARGEST_PAGE = 64 << 10


def matches_spec(pod: Json) -> bool:
    """Whether nothing in the status differs from the spec. What is not reported cannot differ."""
    return _pod_level_matches(pod) and all(
        _container_matches(pod, container, status)
        for container, status in _live_containers(pod)
        if status.get("resources") is not None
    )


def reports_every_size(pod: Json) -> bool:
    """A kubelet reports no resources for a container that it has not created yet."""
    return all(status.get("resources") is not None for _, status in _live_containers(pod))


def holds_other_requests(pod: Json) -> bool:
    """Whether the node's allocation is known to differ from the spec."""
    return any(
        quantities(held).get(resource) != amounts(c.get("resources"), "requests").get(resource)
        for c, status in _live_containers(pod)
        if (held := status.get("allocatedResources"))
        for resource in RESIZABLE
    )


def not_running(pod: Json) -> str:
    """Says which containers are not running, but for init containers that have done their work."""
    notes = []
    for container, status in _containers(pod):
        finished = runs_once(pod, container) and _has_ended(pod, container, status)
        if not is_running(status) and not finished:
            state = status.get("state") or {}
            reason = (state.get("waiting") or state.get("terminated") or {}).get("reason")
            why = f" ({reason})" if reason else ""
            notes.append(f"container {container['name']} is not running{why}")
    return "; ".join(notes)


def _containers(pod: Json) -> Iterator[tuple[Json, Json]]:
    reported = statuses(pod)
    return ((c, reported.get(c["name"], {})) for c in all_containers(pod))


def _live_containers(pod: Json) -> Iterator[tuple[Json, Json]]:
    """One that waits to restart shows its allocation. One that has ended may show anything."""
    return ((c, status) for c, status in _containers(pod) if not _has_ended(pod, c, status))


def _has_ended(pod: Json, container: Json, status: Json) -> bool:
    if (ending := (status.get("state") or {}).get("terminated")) is None:
        return False
    policy = container.get("restartPolicy") or pod["spec"].get("restartPolicy")
    if ending.get("exitCode"):
        return bool(policy == "Never")
    return policy != "Always" or runs_once(pod, container)


def _container_matches(pod: Json, container: Json, status: Json) -> bool:
    if container.get("resources") == status["resources"]:
        return True
    asked, got = (amounts(c.get("resources"), "requests") for c in (container, status))
    goal, actual = container_limits(pod, container), container_limits(pod, status)
    rounded = replace(goal, cpu_quota=goal.cpu_quota and _as_systemd_rounds(goal.cpu_quota))
    return asked.get("memory") == got.get("memory") and actual in (goal, rounded)


def _pod_level_matches(pod: Json) -> bool:
    """Only a kubelet that can resize `spec.resources` reports them."""
    status, overhead = pod.get("status") or {}, quantities(pod["spec"].get("overhead"))
    allocated, actual = status.get("allocatedResources"), status.get("resources")
    reports = [("requests", quantities(allocated), False)] if allocated else []
    if actual:
        reports += [(side, amounts(actual, side), True) for side in ("requests", "limits")]
    for side, report, from_cgroup in reports:
        for resource, amount in amounts(pod["spec"].get("resources"), side).items():
            # No cgroup holds a memory request, and a 1.36 kubelet keeps reporting the first one.
            unread = from_cgroup and (side, resource) == ("requests", "memory")
            if resource not in RESIZABLE or not amount or unread:
                continue
            got = report.get(resource, _ZERO)
            # Some of these figures count the pod's overhead, and some do not.
            if not any(
                got == goal or (from_cgroup and _reads_back_as(side, resource, goal, got))
                for goal in (amount, amount + overhead.get(resource, _ZERO))
            ):
                return False
    return True


def _reads_back_as(side: str, resource: str, goal: Quantity, got: Quantity) -> bool:
    """Whether writing `goal` to the pod's cgroup and reading it again can give `got`."""
    if resource == "memory":  # The kernel keeps whole pages.
        return 0 <= goal.value - got.value < _LARGEST_PAGE
    if side == "limits":
        quota = milli_to_quota(goal.milli)
        return bool(got) and milli_to_quota(got.milli) in (quota, _as_systemd_rounds(quota))
    # On cgroup v2 a request becomes a weight, in steps of about 26m, and comes back rounded down.
    shares, weight = milli_to_shares(goal.milli), linear_weight(milli_to_shares(got.milli))
    return any(0 <= written(shares) - weight <= 1 for written in (linear_weight, curved_weight))


def _as_systemd_rounds(quota: int) -> int:
    """The systemd cgroup driver rounds quotas up to 10m, which is 1000 microseconds."""
    return -(-quota // 1000) * 1000
