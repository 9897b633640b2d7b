"""Takes each pod's resources from desired to allocated to actuated.

`review` allocates: all of a resize or none of it, against what the other pods hold. `actuate`
then writes the cgroups of running containers, and `starting` covers those that are not running.
A container with no limit of its own has the pod's, so a resize of the pod alone can change it too.
Only the allocation state survives a restart. The conditions follow from it and from the pods.
"""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from kubeletkit.core import KubeletKitError
from kubeletkit.internal.cgroups.limits import Limits, container_limits, pod_caps, pod_limits
from kubeletkit.internal.kube import timestamp
from kubeletkit.internal.model import Json, Resources, all_containers, pod_requests, uid
from kubeletkit.resize import _decisions
from kubeletkit.resize._decisions import DEFERRED, ERROR, IN_PROGRESS, PENDING, Objection
from kubeletkit.resize._sizes import (
    CONTAINER_LISTS,
    POD,
    RESIZABLE,
    differ,
    effective,
    generation_of,
    sizes_of,
    with_sizes,
)
from kubeletkit.resize.kubelet import _actuation
from kubeletkit.resize.kubelet._host import Host
from kubeletkit.resize.kubelet._metrics import ResizeMetrics
from kubeletkit.resize.kubelet._state import AllocationState, Record


@dataclass(frozen=True)
class _Condition:
    generation: int
    since: str
    reason: str = ""
    message: str = ""

    def as_json(self, type: str) -> Json:
        condition = {
            "type": type,
            "status": "True",
            "observedGeneration": self.generation,
            "lastTransitionTime": self.since,
            "reason": self.reason,
            "message": self.message,
        }
        return _without_empty(condition)


@dataclass(frozen=True)
class _Pending:
    pod: Json
    condition: _Condition


class Resizer:
    """A node's allocations, kept under `root`. Every `pod` is JSON as the API server gave it.

    After a restart, admit every pod before reviewing any, or a resize may take their room.
    For one pod, calls of `actuate` and `starting` must not overlap. A full disk makes `admit`
    and `starting` raise `OSError`; it defers or fails a resize.

    `pod_level` is the gate `InPlacePodLevelResourcesVerticalScaling`. `static_memory_policy`
    says that Guaranteed pods are pinned to NUMA nodes, which rules out resizing their memory.
    """

    def __init__(
        self, root: Path, host: Host, *, pod_level: bool = True, static_memory_policy: bool = False
    ) -> None:
        self._host = host
        self._pod_level = pod_level
        self._static_memory_policy = static_memory_policy
        self._state = AllocationState(root / "allocated_pods")
        self._pending: dict[str, _Pending] = {}  # The one that has waited longest is first.
        self._progress: dict[str, _Condition] = {}
        # Pods whose cgroups may hold values that were never checkpointed.
        self._unsure = {key for key, record in self._state.records.items() if record.in_progress}
        self._metrics = ResizeMetrics(
            lambda: ((w.pod, w.condition.reason) for w in self._pending.values()), self._progress
        )
        self.metrics = self._metrics.families

    # Allocation

    def allocated(self, pod: Json) -> Json:
        """Returns the pod with its allocated resources; the pod itself if it has none yet."""
        record = self._state.get(uid(pod))
        if record is None or record.allocated == sizes_of(pod):
            return pod
        return with_sizes(pod, record.allocated)

    def allocated_pods(self) -> list[Json]:
        """Returns every active pod that holds an allocation, with its allocated resources."""
        return [self.allocated(p) for p in self._host.active_pods() if self._state.get(uid(p))]

    def admit(self, pod: Json) -> None:
        """Allocates what a new pod asks for. A pod from before a restart keeps what it had."""
        self._metrics.seen(pod)
        record = self._state.get(uid(pod))
        if record is None:
            sizes = sizes_of(pod)
            self._state.put(uid(pod), Record(sizes, effective(sizes), pod_limits(pod)))
        elif record.in_progress:
            # Which generation was accepted is known only if the spec has not moved on since.
            generation = generation_of(pod) - differ(record.allocated, sizes_of(pod))
            self._progress[uid(pod)] = _Condition(generation, timestamp())

    def release(self, pod_uid: str) -> None:
        """Forgets a pod that has finished or gone, and offers its room to deferred resizes."""
        self._state.remove(pod_uid)
        self._pending.pop(pod_uid, None)
        self._progress.pop(pod_uid, None)
        self._unsure.discard(pod_uid)
        self._metrics.released(pod_uid)
        self._retry("pods_removed")

    def retain(self, pod_uids: Iterable[str]) -> None:
        """Releases every pod but these."""
        for gone in set(self._state.records).difference(pod_uids):
            self.release(gone)

    def review(self, pod: Json) -> None:
        """Accepts, defers or refuses what an admitted pod's spec now asks for.

        Call it on every update, and before reporting that update's generation as observed.
        """
        record = self._state.get(uid(pod))
        if record is None:
            return
        self._metrics.seen(pod)
        if not differ(record.allocated, sizes_of(pod)):
            if self._pending.pop(uid(pod), None):
                self._metrics.reverted(uid(pod))
                self._host.wake(uid(pod))
            return
        waiting = self._pending.get(uid(pod))
        if waiting is None:
            condition = _Condition(generation_of(pod), timestamp(), DEFERRED)
        elif generation_of(pod) != waiting.condition.generation:
            condition = replace(waiting.condition, reason=DEFERRED)
        else:
            condition = waiting.condition
        self._pending[uid(pod)] = _Pending(pod, condition)
        self._retry("pod_resized", updated=uid(pod))

    def retry_deferred(self) -> None:
        """Call it now and then. Room is noticed at once, but not a disk that is no longer full."""
        self._retry("periodic_retry")

    def _retry(self, trigger: str, updated: str = "") -> None:
        def turn(waiting: _Pending) -> tuple[bool, int, bool]:
            return _decisions.retry_rank(self.allocated(waiting.pod), waiting.pod)

        # A resize may grow CPU but shrink memory, and so make room for one that was skipped.
        while deferred := [w for w in self._pending.values() if w.condition.reason == DEFERRED]:
            accepted = [w for w in sorted(deferred, key=turn) if self._try_to_allocate(w)]
            for key in (uid(w.pod) for w in accepted):
                self._metrics.accepted(key, "pod_updated" if key == updated else trigger)
            if not accepted:
                break

    def _try_to_allocate(self, waiting: _Pending) -> bool:
        pod = waiting.pod
        refusal = _decisions.objection(
            self.allocated(pod),
            pod,
            allocatable=self._host.allocatable,
            others=(other for other in self.allocated_pods() if uid(other) != uid(pod)),
            static_cpu_policy=self._host.static_cpu_policy,
            static_memory_policy=self._static_memory_policy,
            resizes_pod_level=self._pod_level,
        )
        if refusal is None:
            try:
                self._allocate(pod)
                return True
            except OSError as error:
                refusal = Objection(DEFERRED, f"Failed to save the allocation: {error}")
        self._metrics.refused(pod, refusal)
        condition = _Condition(
            generation_of(pod), waiting.condition.since, refusal.reason, refusal.message
        )
        if condition != waiting.condition:
            self._pending[uid(pod)] = replace(waiting, condition=condition)
            self._announce(pod, refusal.reason, condition.generation, refusal.message)
            self._host.wake(uid(pod))
        return False

    def _allocate(self, pod: Json) -> None:
        record = self._record(pod)
        widest = record.pod_cgroup
        if record.in_progress:  # The resize that this one overtakes may have written some values.
            widest = _actuation.envelope(widest, pod_limits(self.allocated(pod)))
            self._unsure.add(uid(pod))
        self._state.put(uid(pod), Record(sizes_of(pod), record.actuated, widest, in_progress=True))
        del self._pending[uid(pod)]
        self._progress[uid(pod)] = _Condition(generation_of(pod), timestamp())
        self._announce(pod, "Started", generation_of(pod))
        self._host.wake(uid(pod))

    # Actuation

    def pod_limits(self, pod: Json) -> Limits:
        """Returns the values to create the pod's cgroup with. Only `actuate` changes them."""
        return self._record(pod).pod_cgroup

    def to_restart(self, pod: Json, running: Collection[str]) -> list[str]:
        """Names the running containers that must be stopped to take their new resources."""
        record = self._state.get(uid(pod))
        if record is None or not record.in_progress:
            return []
        goal = effective(record.allocated)
        return [
            c["name"]
            for c in all_containers(pod)
            if c["name"] in running
            and _decisions.restarts(c, record.actuated[c["name"]], goal[c["name"]])
        ]

    def starting(self, pod: Json, name: str) -> Limits:
        """Returns the limits that a container is about to start with, having recorded them.

        Recording comes first so that a node killed just after the start does not restart it.
        """
        record = self._record(pod)
        actuated = {**record.actuated, name: effective(record.allocated)[name]}
        self._state.put(uid(pod), replace(record, actuated=actuated))
        limits, ceiling = _cgroups(self.allocated(pod), [name])[name], record.pod_cgroup.cpu_quota
        if record.in_progress and ceiling and (limits.cpu_quota or 0) > ceiling:
            # The pod has yet to grow, and cgroup v1 refuses a quota above the parent's.
            self._unsure.add(uid(pod))
            return replace(limits, cpu_quota=ceiling)
        return limits

    async def actuate(self, pod: Json, running: Collection[str]) -> bool:
        """Brings the cgroups of the pod and its running containers to the allocation.

        Call it on every sync while the pod's cgroup exists: after stopping `to_restart`, and
        before starting any container. False means that it failed and should be called again
        later; the conditions say why.
        """
        key = uid(pod)
        record = self._state.get(key)
        if record is None or not record.in_progress:
            return True
        outdated = self.to_restart(pod, running)
        names = [name for name in record.allocated if name in running and name not in outdated]
        now = _cgroups(with_sizes(pod, record.actuated), names) | {POD: record.pod_cgroup}
        goal = _cgroups(self.allocated(pod), names)
        try:
            with self._metrics.actuating():
                await self._write(pod, now, goal, stopped=not running)
            # A review may have come in during the writes.
            if (latest := self._state.get(key)) is None:
                return True
            actuated = {**effective(record.allocated), **{n: record.actuated[n] for n in outdated}}
            unfinished = differ(actuated, effective(latest.allocated))
            self._state.put(key, Record(latest.allocated, actuated, goal[POD], unfinished))
        except (KubeletKitError, OSError) as error:
            # A resize that came in meanwhile has not been tried yet.
            if (latest := self._state.get(key)) and latest.allocated == record.allocated:
                self._fail(pod, str(error))
            return False
        self._unsure.discard(key)
        if not unfinished and (finished := self._progress.pop(key, None)):
            self._announce(pod, "Completed", finished.generation)
        return True

    async def _write(
        self, pod: Json, now: dict[str, Limits], goal: dict[str, Limits], *, stopped: bool
    ) -> None:
        unsure = uid(pod) in self._unsure
        checks = [
            (target, limits.memory, self._host.memory_usage(pod, target or None))
            for target, limits in sorted(goal.items())
            if limits.memory is not None
            and not stopped
            and (unsure or _actuation.lowers_memory(now[target], limits))
        ]
        if shortfall := _actuation.memory_shortfall(checks):
            raise KubeletKitError(shortfall)
        self._unsure.add(uid(pod))
        steps = _actuation.rewrites(now[POD], goal) if unsure else _actuation.writes(now, goal)
        for target, limits in steps:
            if target == POD:
                await self._host.set_pod_limits(pod, limits)
            else:
                await self._host.set_container_limits(pod, target, limits)

    def _fail(self, pod: Json, message: str) -> None:
        if before := self._progress.get(uid(pod)):
            self._progress[uid(pod)] = replace(before, reason=ERROR, message=message)
            if before.reason != ERROR:
                self._announce(pod, ERROR, before.generation, message)

    # Reporting

    def conditions(self, pod_uid: str) -> list[Json]:
        """Returns the resize conditions that the pod's status should have now."""
        conditions = []
        if waiting := self._pending.get(pod_uid):
            conditions.append(waiting.condition.as_json(PENDING))
        if progress := self._progress.get(pod_uid):
            conditions.append(progress.as_json(IN_PROGRESS))
        return conditions

    def container_status(self, pod: Json, container: Json, running: bool) -> Json:
        """Returns the `resources` and `allocatedResources` of a container's status."""
        allocated = actual = container.get("resources") or {}
        if record := self._state.get(uid(pod)):
            allocated = record.allocated[container["name"]]
            actual = record.actuated[container["name"]] if running else allocated
            if not allocated.get("limits"):  # A kubelet shows inherited limits only beside others.
                actual = {key: value for key, value in actual.items() if key != "limits"}
        requests = allocated.get("requests")
        return {"resources": actual} | ({"allocatedResources": requests} if requests else {})

    def pod_status(self, pod: Json) -> Json:
        """Returns the `resources` and `allocatedResources` of the pod's own status."""
        record = self._state.get(uid(pod))
        if record is None or not self._pod_level:
            return {}
        actual = with_sizes(pod, record.actuated)
        sides = {"requests": pod_requests(actual), "limits": pod_caps(actual)}
        resources = {
            side: _as_text({r: totals[r] for r in RESIZABLE if r in totals})
            for side, totals in sides.items()
        }
        allocated = _as_text(pod_requests(self.allocated(pod)))
        return _without_empty(
            {"resources": _without_empty(resources), "allocatedResources": allocated}
        )

    def _announce(self, pod: Json, what: str, generation: int, error: str = "") -> None:
        # A resize that is not allocated is described by what it asks for.
        subject = pod if error and what != ERROR else self.allocated(pod)
        sizes = sizes_of(subject)
        containers = {
            key: [{"name": c["name"], "resources": sizes[c["name"]]} for c in members]
            for key in CONTAINER_LISTS
            if (members := subject["spec"].get(key))
        }
        detail = _without_empty(
            {"resources": sizes[POD], **containers, "generation": generation, "error": error}
        )
        message = f"Pod resize {what.lower()}: {json.dumps(detail, separators=(',', ':'))}"
        self._host.event(pod, "Warning" if error else "Normal", f"Resize{what}", message)

    def _record(self, pod: Json) -> Record:
        record = self._state.get(uid(pod))
        if record is None:
            raise KubeletKitError(f"pod {uid(pod)} holds no allocation")
        return record


def _cgroups(pod: Json, names: Collection[str]) -> dict[str, Limits]:
    containers = (c for c in all_containers(pod) if c["name"] in names)
    return {POD: pod_limits(pod)} | {c["name"]: container_limits(pod, c) for c in containers}


def _as_text(resources: Resources) -> Json:
    return {resource: str(amount) for resource, amount in resources.items()}


def _without_empty(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value}
