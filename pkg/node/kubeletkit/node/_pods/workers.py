"""The pods bound to this node: one queue for admission, then a worker each."""

import asyncio
import logging
from collections.abc import Collection

from kubeletkit.core import KubeletKitError
from kubeletkit.internal.kube import ApiError, Informer, url
from kubeletkit.internal.model import Json, is_finished, name, namespace, uid
from kubeletkit.internal.tasks import Backoff
from kubeletkit.node._pods.dependencies import Dependencies
from kubeletkit.node._pods.worker import PodWorker

log = logging.getLogger(__name__)

_HOUSEKEEPING_SECONDS = 60.0


class PodWorkers:
    def __init__(self, deps: Dependencies) -> None:
        self._deps = deps
        self._cm = deps.container_manager
        self._workers: dict[str, PodWorker] = {}
        self._arrivals: asyncio.Queue[PodWorker] = asyncio.Queue()
        self._recovered = False
        self._informer = Informer(
            deps.client,
            url("pods"),
            self._changed,
            max_delay=2.0,
            fieldSelector=f"spec.nodeName={deps.node.name}",
        )

    async def start(self) -> None:
        """Returns once the pods that are already bound have been admitted."""
        self._deps.tasks.spawn(self._informer.run())
        await self._informer.synced.wait()
        await self._recover()
        self._deps.tasks.spawn(self._admit_arrivals())
        self._deps.tasks.spawn(self._housekeeping())

    def all(self) -> Collection[Json]:
        return self._informer.objects.values()

    def find(self, pod_namespace: str, pod_name: str) -> Json | None:
        wanted = (pod_namespace, pod_name)
        return next((pod for pod in self.all() if (namespace(pod), name(pod)) == wanted), None)

    def _changed(self, old: Json | None, new: Json | None) -> None:
        if old is None and new is not None:
            worker = self._workers[uid(new)] = PodWorker(new, self._deps)
            self._arrivals.put_nowait(worker)
        elif old is not None and uid(old) in self._workers:
            if new is None:
                self._workers[uid(old)].forget()
                return
            self._workers[uid(old)].update(new)
            if self._recovered:
                self._cm.update(new)

    async def _recover(self) -> None:
        """Admit the pods that were here first, so that no pending resize can take their room."""
        workers = [self._arrivals.get_nowait() for _ in range(self._arrivals.qsize())]
        self._cm.retain({uid(w.pod) for w in workers if not is_finished(w.pod)})
        workers.sort(
            key=lambda w: (not w.has_running_containers, w.pod["metadata"]["creationTimestamp"])
        )
        for worker in workers:
            await self._admit(worker)
        self._recovered = True
        for worker in workers:
            self._launch(worker)

    async def _admit_arrivals(self) -> None:
        while True:
            worker = await self._arrivals.get()
            await self._admit(worker)
            self._launch(worker)

    async def _admit(self, worker: PodWorker) -> None:
        backoff = Backoff(most=2.0)
        while True:
            try:
                return await worker.admit()
            except ApiError as error:
                log.warning("cannot admit pod %s yet: %s", name(worker.pod), error)
                await backoff.sleep(at_least=error.retry_after or 0)

    def _launch(self, worker: PodWorker) -> None:
        self._cm.update(worker.pod)
        task = self._deps.tasks.spawn(worker.run())
        task.add_done_callback(lambda _: self._workers.pop(uid(worker.pod)))

    async def _housekeeping(self) -> None:
        """Retry deferred resizes, and clear away pods deleted by force while the node was down."""
        runtime = self._deps.runtime
        wakeup = self._deps.wakeups.signal("housekeeping")
        while True:
            try:
                self._cm.retry_deferred_resizes()
                for orphan in runtime.list_pod_sandboxes() - self._workers.keys():
                    await runtime.remove_pod_sandbox(orphan)
                # A live view, so that a pod which arrives during the calls is safe from them.
                await self._cm.retain_claims(self._workers.keys())
            except (KubeletKitError, OSError) as error:
                log.warning("cannot clear away a deleted pod: %s", error)
            await wakeup.wait(_HOUSEKEEPING_SECONDS)
