"""Sees one pod through: run, stop, give back, report, remove."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Awaitable, Callable, Iterable

from kubeletkit.core import KubeletKitError, Rejection
from kubeletkit.internal.kube import ApiError, timestamp, url
from kubeletkit.internal.model import Json, is_finished, name, namespace, uid
from kubeletkit.internal.tasks import Backoff, Tasks
from kubeletkit.node._pods import _lifecycle
from kubeletkit.node._pods._containers import Containers
from kubeletkit.node._pods._reporter import Reporter
from kubeletkit.node._pods._services import Services
from kubeletkit.node._pods._status import Progress, pod_status
from kubeletkit.runtime import unsupported

log = logging.getLogger(__name__)

# Most steps end sooner, and then a status from their middle would only cost a write.
_REPORT_AFTER = 0.5


class Worker:
    """Call `admit` once, and then `run`. `update` and `forget` may come at any time."""

    def __init__(self, pod: Json, services: Services) -> None:
        self.pod = pod
        self.ended = False
        """Nothing runs, and the pod holds nothing."""
        self._uid = uid(pod)
        self._services = services
        self._cm = services.container_manager
        self._news = services.wakeups.signal(self._uid)
        self._containers = Containers(services)
        self._reporter = Reporter(services.client, pod, self._status)
        self._start_time = pod.get("status", {}).get("startTime") or timestamp()
        self._rejection: Rejection | None = None
        self._gone = False
        self._stopping: asyncio.Timeout | None = None

    @property
    def has_running_containers(self) -> bool:
        return bool(self._containers.history(self.pod).running)

    def update(self, pod: Json) -> None:
        hurried = _lifecycle.grace_period(pod) < _lifecycle.grace_period(self.pod)
        if pod["spec"] != self.pod["spec"]:  # An ephemeral container is added to a running pod.
            self._warn(set(unsupported(pod)).difference(unsupported(self.pod)))
        self.pod = pod
        if hurried and self._stopping and not self._stopping.expired():
            self._stopping.reschedule(0)
        self._reporter.observe(pod)
        self._news.set()

    def forget(self) -> None:
        """The API server no longer has the pod. The scheduler counts its room as free already."""
        self._gone = True
        self._cm.release(self._uid)
        self.update(
            self.pod | {"metadata": self.pod["metadata"] | {"deletionGracePeriodSeconds": 0}}
        )

    async def admit(self) -> None:
        """Raises `ApiError` if the verdict has to wait."""
        history = self._containers.history(self.pod)
        if self._is_over() and not history.running:
            return
        try:
            # An init container that has ended keeps its devices for as long as the pod runs.
            await self._cm.admit(self.pod, history.runs.keys() if history.running else ())
        except ApiError:
            raise
        # Even for a pod that the API server accepts and we cannot read, the node must go on.
        except Exception as error:
            rejection = error if isinstance(error, Rejection) else Rejection.unexpected(error)
            self._rejection = rejection
            self._services.events.emit(self.pod, "Warning", rejection.reason, rejection.message)
            if not history.running:
                self._cm.release(self._uid)
            return
        if not any(history.runs.values()):
            self._warn(unsupported(self.pod))

    async def run(self) -> None:
        """Returns when no trace of the pod is left, here or in the API server."""
        # A node that restarts finds its finished pods as it left them.
        settled = is_finished(self.pod)
        async with Tasks() as tasks:
            if not settled:
                tasks.spawn(self._reporter.run())
            await self._persist(self._keep_running)
            await self._persist(self._wind_down)
            if not (settled or self._gone):
                await self._reporter.flush()
        while not self._is_deleted():
            await self._news.wait()
        await self._persist(self._remove)

    def _warn(self, sentences: Iterable[str]) -> None:
        for sentence in sentences:
            self._services.events.emit(self.pod, "Warning", "Unsupported", sentence)

    def _is_deleted(self) -> bool:
        return self._gone or "deletionTimestamp" in self.pod["metadata"]

    def _is_over(self) -> bool:
        return bool(
            self._rejection
            or self._is_deleted()
            or is_finished(self.pod)
            or _lifecycle.outcome(self.pod, self._containers.history(self.pod))
        )

    async def _keep_running(self) -> None:
        while not self._is_over():
            slow = asyncio.get_running_loop().call_later(_REPORT_AFTER, self._reporter.soon)
            try:
                delay = await self._containers.sync(self.pod, self._is_deleted)
            finally:
                slow.cancel()
            self._reporter.soon()
            await self._news.wait(delay)

    async def _wind_down(self) -> None:
        began = asyncio.get_running_loop().time()
        while self.has_running_containers:
            # `update` cuts this short when a later deletion allows less time.
            with contextlib.suppress(TimeoutError):
                try:
                    async with asyncio.timeout(None) as self._stopping:
                        await self._containers.stop(self.pod, began)
                finally:
                    self._stopping = None
        await self._services.runtime.stop_pod(self._uid)
        await self._cm.unprepare_claims(self._uid)
        self._cm.release(self._uid)
        self.ended = True

    async def _remove(self) -> None:
        for runs in self._containers.history(self.pod).runs.values():
            for run in runs:
                self._services.boot.unmark(run.id)
        await self._services.runtime.remove_pod(self._uid)
        if self._gone:
            return
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": self._uid}}
        try:
            path = url("pods", namespace(self.pod), name(self.pod))
            await self._services.client.delete(path, options)
        except ApiError as error:
            if error.status != 409:  # the name has passed to a new pod
                raise

    async def _persist(self, step: Callable[[], Awaitable[None]]) -> None:
        """Repeat `step` until it works. One pod's trouble must not end the node."""
        backoff = Backoff(first=0.2, most=10.0)
        while True:
            try:
                return await step()
            except Exception as error:
                if not isinstance(error, KubeletKitError | OSError):
                    log.exception("unexpected error in pod %s", name(self.pod))
                self._services.events.emit(self.pod, "Warning", "FailedSync", str(error))
            self._reporter.soon()
            await self._news.wait(backoff.next())

    def _status(self) -> Json:
        # A generation counts as observed only once its resize has been reviewed.
        pod = self._cm.reviewed(self.pod)
        progress = Progress(
            host_ip=self._services.host_ip,
            start_time=self._start_time,
            prepared=self._containers.prepared,
            ended=self.ended,
            rejection=self._rejection,
            waiting=self._containers.waiting,
            conditions=self._cm.resize_conditions(self._uid),
            resources=functools.partial(self._cm.container_status, pod),
        )
        return pod_status(pod, self._containers.history(pod), progress)
