"""The kubelet's metrics about resizes."""

import collections
import time
from collections.abc import Callable, Iterable, Sized
from contextlib import AbstractContextManager

from kubeletkit.core import Quantity
from kubeletkit.internal.metrics import Counter, Gauge, Histogram
from kubeletkit.internal.model import Json, all_containers, uid
from kubeletkit.resize._decisions import DEFERRED, Objection
from kubeletkit.resize._sizes import RESIZABLE, SIDES, Sizes, amounts, changed, sizes_of

_ACTUATION_MS = (10, 50, 100, 500, *(1000 * n for n in (1, 2, 5, 10, 20, 30, 60, 120, 300, 600)))
_DEFERRAL_SECONDS = (5, 10, 15, 20, 30, 45, 60, 90, 120, 150, 180, 300, 600, 1200, 1800, 3600)
_LOWEST_PRIORITY = {
    "system-critical": 2_000_000_000,
    "high": 100_000,
    "medium": 1,
    "normal": 0,
    "low": -999,
}


class ResizeMetrics:
    """`pending` gives each waiting pod with its reason. `in_progress` is a live collection."""

    def __init__(
        self, pending: Callable[[], Iterable[tuple[Json, str]]], in_progress: Sized
    ) -> None:
        self._desired: dict[str, Sizes] = {}
        self._deferred: dict[str, tuple[float, str]] = {}
        self._requested = Counter(
            "kubelet_container_requested_resizes_total",
            "Changes that were asked of containers' requests and limits.",
            *("resource", "requirement", "operation"),
        )
        self._infeasible = Counter(
            "kubelet_pod_infeasible_resizes_total", "Resizes refused for good.", "reason_detail"
        )
        self._accepted = Counter(
            "kubelet_pod_deferred_accepted_resizes_total",
            "Resizes that were accepted after they had been deferred.",
            "retry_trigger",
        )
        self._deferral = Histogram(
            "kubelet_pod_deferred_resize_duration_seconds",
            "How long resizes stayed deferred.",
            *("resolution", "priority_bucket"),
            buckets=_DEFERRAL_SECONDS,
        )
        self._actuation = Histogram(
            "kubelet_pod_resize_duration_milliseconds",
            "How long it took to write a resize to the cgroups.",
            "success",
            buckets=_ACTUATION_MS,
        )
        waiting = Gauge(
            "kubelet_pod_pending_resizes",
            "Pods whose resize is deferred or infeasible.",
            *("reason", "priority_bucket"),
            read=lambda: collections.Counter(
                (reason.lower(), _priority_bucket(pod)) for pod, reason in pending()
            ),
        )
        running = Gauge(
            "kubelet_pod_in_progress_resizes",
            "Pods whose resize is accepted and not yet in force.",
            read=lambda: {(): len(in_progress)},
        )
        self.families = (
            *(self._requested, self._infeasible, self._accepted),
            *(self._deferral, self._actuation, waiting, running),
        )

    def seen(self, pod: Json) -> None:
        """Count what differs from the version of the pod that was seen last."""
        after = sizes_of(pod)
        before, self._desired[uid(pod)] = self._desired.get(uid(pod), after), after
        for name in (container["name"] for container in all_containers(pod)):
            for side in SIDES if changed(before[name], after[name]) else ():
                old, new = amounts(before[name], side), amounts(after[name], side)
                for resource in RESIZABLE:
                    if operation := _operation(old.get(resource), new.get(resource)):
                        self._requested.add(resource, side, operation)

    def refused(self, pod: Json, objection: Objection) -> None:
        if objection.reason == DEFERRED:
            self._deferred.setdefault(uid(pod), (time.monotonic(), _priority_bucket(pod)))
        else:
            self._deferred.pop(uid(pod), None)
            self._infeasible.add(objection.detail)

    def accepted(self, pod_uid: str, trigger: str) -> None:
        if pod_uid in self._deferred:
            self._accepted.add(trigger)
        self._resolved(pod_uid, "accepted")

    def actuating(self) -> AbstractContextManager[None]:
        return self._actuation.timing(lambda error: ("false" if error else "true",), unit=0.001)

    def reverted(self, pod_uid: str) -> None:
        self._resolved(pod_uid, "reverted")

    def released(self, pod_uid: str) -> None:
        self._desired.pop(pod_uid, None)
        self._resolved(pod_uid, "terminated")

    def _resolved(self, pod_uid: str, resolution: str) -> None:
        if deferred := self._deferred.pop(pod_uid, None):
            since, bucket = deferred
            self._deferral.observe(time.monotonic() - since, resolution, bucket)


def _operation(old: Quantity | None, new: Quantity | None) -> str | None:
    if old and new:
        return "increase" if new > old else "decrease" if new < old else None
    return "remove" if old else "add" if new else None


def _priority_bucket(pod: Json) -> str:
    priority = pod["spec"].get("priority") or 0
    return next((name for name, low in _LOWEST_PRIORITY.items() if priority >= low), "very-low")
