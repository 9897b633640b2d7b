"""The kubelet's pod worker: it takes one pod from admission to removal.

A pod is synced whenever there is news, until it is rejected, deleted, finished or past its
deadline. Then it is terminated: its containers stop and its resources are freed, and only then is
its final phase published. Once it is deleted, its files and its API object go. A step that fails is
repeated.
"""

import asyncio
import contextlib
import functools
import logging
import math
from collections.abc import Awaitable, Callable, Iterable
from datetime import UTC, datetime

from kubeletkit.core import KubeletKitError, Rejection
from kubeletkit.internal.kube import ApiError, timestamp, url
from kubeletkit.internal.model import Json, is_finished, name, namespace, uid
from kubeletkit.internal.tasks import Backoff, Tasks
from kubeletkit.node._pods import lifecycle
from kubeletkit.node._pods.dependencies import Dependencies
from kubeletkit.node._pods.runtime_manager import RuntimeManager
from kubeletkit.node._pods.status import Progress, pod_status
from kubeletkit.node._pods.status_manager import StatusManager
from kubeletkit.node._unsupported import unsupported

log = logging.getLogger(__name__)

# A sync that takes longer than this publishes its progress; most need only one write, at the end.
# In a burst every sync is slow, and those writes would slow it more, so each other pod adds time.
_REPORT_AFTER, _FOR_EACH_OTHER, _REPORT_BY = 0.5, 0.15, 5.0
_PAST_DEADLINE = Rejection(
    "DeadlineExceeded", "Pod was active on the node longer than the specified deadline"
)


class PodWorker:
    """Call `admit` once, and then `run`. `update` and `forget` may come at any time."""

    def __init__(self, pod: Json, deps: Dependencies) -> None:
        self.pod = pod
        self.ended = False
        """Nothing runs, and the pod holds nothing."""
        self._uid = uid(pod)
        self._deps = deps
        self._cm = deps.container_manager
        self._wakeup = deps.wakeups.signal(self._uid)
        self._runtime_manager = RuntimeManager(deps, pod, self._changed)
        self._status_manager = StatusManager(deps.client, pod, self._status)
        self._start_time = pod.get("status", {}).get("startTime") or timestamp()
        self._rejection: Rejection | None = None
        self._failure: Rejection | None = None
        self._removed = False
        self._stopping: asyncio.Timeout | None = None

    @property
    def has_running_containers(self) -> bool:
        return bool(self._runtime_manager.history(self.pod).running)

    def update(self, pod: Json) -> None:
        shortened = lifecycle.grace_period(pod) < lifecycle.grace_period(self.pod)
        if pod["spec"] != self.pod["spec"]:  # An ephemeral container is added to a running pod.
            self._warn(set(unsupported(pod)).difference(unsupported(self.pod)))
        self.pod = pod
        if shortened and self._stopping and not self._stopping.expired():
            self._stopping.reschedule(0)
        self._status_manager.observe(pod)
        if pod["spec"].get("readinessGates"):
            self._status_manager.soon()
        self._wakeup.set()

    def forget(self) -> None:
        """The API server no longer has the pod. The scheduler counts its room as free already."""
        self._removed = True
        self._cm.release(self._uid)
        self.update(
            self.pod | {"metadata": self.pod["metadata"] | {"deletionGracePeriodSeconds": 0}}
        )

    async def admit(self) -> None:
        """Raises `ApiError` if admission has to be tried again."""
        history = self._runtime_manager.history(self.pod)
        if self._should_terminate() and not history.running:
            return
        try:
            lifecycle.check_os(self.pod)
            # An init container that has ended keeps its devices for as long as the pod runs.
            await self._cm.admit(self.pod, history.runs.keys() if history.running else ())
        except ApiError:
            raise
        # Even for a pod that the API server accepts and we cannot read, the node must go on.
        except Exception as error:
            rejection = error if isinstance(error, Rejection) else Rejection.unexpected(error)
            self._rejection = rejection
            self._deps.admissions.rejected(rejection.reason)
            self._deps.events.emit(self.pod, "Warning", rejection.reason, rejection.message)
            if not history.running:
                self._cm.release(self._uid)
            return
        self._deps.admissions.admitted(self.pod)
        if not any(history.runs.values()):
            self._warn(unsupported(self.pod))

    async def run(self) -> None:
        """Returns when no trace of the pod is left, here or in the API server."""
        # A node that restarts finds its finished pods as it left them.
        settled = is_finished(self.pod)
        async with Tasks() as tasks:
            if not settled:
                tasks.spawn(self._status_manager.run())
            await self._retry(self._sync)
            await self._retry(self._terminate)
            if not (settled or self._removed):
                await self._status_manager.flush()
        while not self._is_deleted():
            await self._wakeup.wait()
        await self._retry(self._remove)

    def _changed(self) -> None:
        self._status_manager.soon()
        self._wakeup.set()

    def _warn(self, sentences: Iterable[str]) -> None:
        for sentence in sentences:
            self._deps.events.emit(self.pod, "Warning", "Unsupported", sentence)

    def _is_deleted(self) -> bool:
        return self._removed or "deletionTimestamp" in self.pod["metadata"]

    def _should_terminate(self) -> bool:
        return bool(
            self._rejection
            or self._failure
            or self._is_deleted()
            or is_finished(self.pod)
            or lifecycle.outcome(self.pod, self._runtime_manager.history(self.pod))
        )

    async def _sync(self) -> None:
        while not self._should_terminate():
            if self._time_left() <= 0:
                self._failure = _PAST_DEADLINE
                self._deps.events.emit(
                    self.pod, "Normal", self._failure.reason, self._failure.message
                )
                return
            if eviction := self._runtime_manager.eviction:
                self._failure = eviction
                self._deps.events.emit(self.pod, "Warning", eviction.reason, eviction.message)
                return
            syncing = self._deps.syncing
            patience = min(_REPORT_AFTER + _FOR_EACH_OTHER * len(syncing), _REPORT_BY)
            slow = asyncio.get_running_loop().call_later(patience, self._status_manager.soon)
            syncing.add(self._uid)
            try:
                delay = await self._runtime_manager.sync(self.pod, self._is_deleted)
            finally:
                syncing.remove(self._uid)
                slow.cancel()
            self._status_manager.soon()
            longest = min(math.inf if delay is None else delay, self._time_left())
            await self._wakeup.wait(None if longest == math.inf else longest)

    def _time_left(self) -> float:
        """The seconds until `activeDeadlineSeconds` have passed."""
        active = datetime.now(UTC) - datetime.fromisoformat(self._start_time)
        return float(
            self.pod["spec"].get("activeDeadlineSeconds", math.inf) - active.total_seconds()
        )

    async def _terminate(self) -> None:
        began = asyncio.get_running_loop().time()
        while self.has_running_containers:
            # `update` cuts this short when a later deletion allows less time.
            with contextlib.suppress(TimeoutError):
                try:
                    async with asyncio.timeout(None) as self._stopping:
                        await self._runtime_manager.stop(self.pod, began)
                finally:
                    self._stopping = None
        await self._runtime_manager.stop_sandbox(self.pod)
        await self._cm.unprepare_claims(self._uid)
        self._cm.release(self._uid)
        self.ended = True

    async def _remove(self) -> None:
        for runs in self._runtime_manager.history(self.pod).runs.values():
            for run in runs:
                self._deps.boot.unmark(run.id)
        await self._deps.runtime.remove_pod_sandbox(self._uid)
        if self._removed:
            return
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": self._uid}}
        try:
            path = url("pods", namespace(self.pod), name(self.pod))
            await self._deps.client.delete(path, options)
        except ApiError as error:
            if error.status != 409:  # the name has passed to a new pod
                raise

    async def _retry(self, step: Callable[[], Awaitable[None]]) -> None:
        """Repeat `step` until it works. One pod's trouble must not end the node."""
        backoff = Backoff(first=0.2, most=10.0)
        while True:
            try:
                return await step()
            except Exception as error:
                if not isinstance(error, KubeletKitError | OSError):
                    log.exception("unexpected error in pod %s", name(self.pod))
                self._deps.events.emit(self.pod, "Warning", "FailedSync", str(error))
            self._status_manager.soon()
            await self._wakeup.wait(backoff.next())

    def _status(self) -> Json:
        # A generation counts as observed only once its resize has been reviewed.
        pod = self._cm.reviewed(self.pod)
        progress = Progress(
            host_ip=self._deps.node.ip,
            pod_ip=self._deps.runtime.pod_ip(self._uid),
            start_time=self._start_time,
            prepared=self._runtime_manager.prepared,
            ended=self.ended,
            rejection=self._rejection,
            failure=self._failure,
            waiting=self._runtime_manager.reasons(pod),
            conditions=self._cm.resize_conditions(self._uid),
            resources=functools.partial(self._cm.container_status, pod),
        )
        status = pod_status(pod, self._runtime_manager.history(pod), progress)
        return status | self._cm.pod_status(pod)
