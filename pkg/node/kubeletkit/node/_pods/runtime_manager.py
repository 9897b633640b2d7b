"""Starts, restarts and stops the containers of one admitted pod.

Each `sync` compares the spec with the runtime's records and does what is due: claims, volumes and
the sandbox first, then restarts for a new image or size, then starts. It remembers only back-offs
and why a container waits. Every start passes through `_start`, and every stop through `Stopper`.
"""

import asyncio
import contextlib
import functools
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from kubeletkit.core import KubeletKitError, Rejection
from kubeletkit.images.store import Image
from kubeletkit.internal.model import (
    Json,
    all_containers,
    ephemeral_containers,
    name,
    namespace,
    uid,
)
from kubeletkit.internal.tasks import Backoff, Tasks
from kubeletkit.internal.text import format_duration
from kubeletkit.node._images import PodImages
from kubeletkit.node._pods import configs, lifecycle
from kubeletkit.node._pods.containers import RunningContainer, field_path
from kubeletkit.node._pods.dependencies import Dependencies
from kubeletkit.node._pods.hooks import Stopper
from kubeletkit.node._pods.lifecycle import History
from kubeletkit.node._pods.probe_manager import ProbeManager
from kubeletkit.node._pods.status import Waiting
from kubeletkit.node._volumes.manager import VolumeManager
from kubeletkit.runtime import Container, StartFailure

_CONFIG_ERROR = "CreateContainerConfigError"


class RuntimeManager:
    """The shell around `lifecycle`. Its methods must not overlap.

    `changed` is called when a probe or a hook has changed the pod's status.
    """

    def __init__(self, deps: Dependencies, pod: Json, changed: Callable[[], None]) -> None:
        self._deps = deps
        self._runtime = deps.runtime
        self._cm = deps.container_manager
        self._retries = Backoff(first=0.5, most=10.0)
        self._back_offs: dict[str, tuple[Json, timedelta]] = {}
        self._volumes: VolumeManager | None = None
        self.prepared = False
        self.waiting: dict[str, Waiting] = {}
        wake = functools.partial(deps.wakeups.wake, uid(pod))
        self._images = PodImages(deps.images, deps.client, deps.tasks, wake)
        self._stopper = Stopper(deps.tasks)
        adopted = History(self._runs(pod), deps.boot.began).running.values()
        self._probes = ProbeManager(deps, pod, adopted, self._stopper, changed)

    @property
    def eviction(self) -> Rejection | None:
        return self._volumes.eviction if self._volumes else None

    def history(self, pod: Json) -> History:
        runs = self._runs(pod)
        stages = {
            c["name"]: self._probes.stage(c, run)
            for c in all_containers(pod)
            for run in runs[c["name"]]
            if run.running
        }
        return History(runs, self._deps.boot.began, self._deps.boot.replaced, stages)

    def reasons(self, pod: Json) -> dict[str, Waiting]:
        """Why containers are waiting, by name."""
        running = self.history(pod).running.items()
        return self.waiting | {
            n: why for n, run in running if (why := self._probes.hook_error(run))
        }

    async def sync(self, pod: Json, deleted: Callable[[], bool]) -> float | None:
        """Do what is due. Returns the seconds after which to call again even without news.

        Nothing more is started once `deleted()`, since the pod's devices may be another's by then.
        """
        prepared = await self._prepare(pod)
        self._sync_probes(pod)
        if not prepared:
            return self._retries.next()
        await self._stop_outdated(pod, deleted)
        if deleted():
            return None
        healthy = await self._cm.actuate_resize(pod, self._resizable(pod))
        delays = []
        tried: set[str] = set()
        while not deleted():
            due = [c for c in lifecycle.to_start(pod, self.history(pod)) if c["name"] not in tried]
            if not due:
                break
            tried.add(due[0]["name"])
            if delay := self._back_off(pod, due[0]):
                delays.append(delay)
            elif not (image := await self._image(pod, due[0])):
                healthy = False  # Loading an image wakes nobody, so look again.
                if self._images.is_pulling(due[0]["name"]):
                    break  # Containers start in order.
            elif not deleted() and not await self._start(pod, due[0], image):
                healthy = False
        if healthy:
            self._retries.reset()
        else:
            delays.append(self._retries.next())
        return min(delays, default=None)

    async def stop(self, pod: Json, since: float) -> None:
        """Stop all, within the pod's grace period counted from `since` on the loop's clock."""
        self._images.close()
        self._probes.terminating()
        if not self.prepared:  # Hooks and probes need the network of a pod that was adopted.
            with contextlib.suppress(KubeletKitError, OSError):
                await self._runtime.run_pod_sandbox(configs.sandbox_config(self._deps, pod))
        self._sync_probes(pod)
        # Even a forced deletion leaves the hooks a second.
        deadline = since + max(lifecycle.grace_period(pod), 1)
        stops, earlier = [], list[Container]()
        for group in lifecycle.stop_order(pod, self.history(pod)):
            for run in group:
                container, message = self._running(pod, run), f"Stopping container {run.name}"
                stops.append(self._stopper.stop(container, message, deadline, after=earlier))
            earlier = earlier + group
        async with Tasks() as tasks:
            await asyncio.gather(*map(tasks.spawn, stops))

    async def stop_sandbox(self, pod: Json) -> None:
        self._images.close()
        if self._volumes:
            self._volumes.tear_down()
        await self._runtime.stop_pod_sandbox(uid(pod))

    def _runs(self, pod: Json) -> dict[str, list[Container]]:
        names = (each["name"] for each in all_containers(pod) + ephemeral_containers(pod))
        return {name: self._runtime.list_containers(uid(pod), name) for name in names}

    def _running(self, pod: Json, run: Container) -> RunningContainer:
        return RunningContainer(self._deps, pod, run)

    def _resizable(self, pod: Json) -> dict[str, Container]:
        """The containers that run, but for the ephemeral ones."""
        running = self.history(pod).running
        return {c["name"]: running[c["name"]] for c in all_containers(pod) if c["name"] in running}

    def _sync_probes(self, pod: Json) -> None:
        self._probes.sync(pod, self._resizable(pod).values())

    async def _prepare(self, pod: Json) -> bool:
        try:
            # A pod that outlived a restart of the node has its claims, driver or no driver.
            if not (self.prepared or self.history(pod).running):
                await self._cm.prepare_claims(pod)
        except (KubeletKitError, OSError) as error:
            message = f"Failed to prepare dynamic resources: {error}"
            self._deps.events.emit(pod, "Warning", "FailedPrepareDynamicResources", message)
            return False
        try:
            await self._set_up(pod)
        except (KubeletKitError, OSError) as error:
            reason = error.reason if isinstance(error, StartFailure) else "FailedCreatePodSandBox"
            self._deps.events.emit(pod, "Warning", reason, str(error))
            return False
        self.prepared = True
        return True

    async def _set_up(self, pod: Json) -> None:
        """Make the volumes and the sandbox side by side. An adopted pod needs both again."""
        if self._volumes is None:
            self._volumes = VolumeManager(configs.volume_host(self._deps, pod), self._deps.tasks)
        if self.prepared:
            await self._volumes.sync(pod)
            return
        sandbox = self._runtime.run_pod_sandbox(configs.sandbox_config(self._deps, pod))
        outcomes = await asyncio.gather(sandbox, self._volumes.sync(pod), return_exceptions=True)
        for failure in filter(None, outcomes):
            raise failure

    async def _stop_outdated(self, pod: Json, deleted: Callable[[], bool]) -> None:
        """Stop the containers that need a restart to take a new image or new resources."""
        running = self._resizable(pod)
        images = {container["name"]: container["image"] for container in all_containers(pod)}
        causes = {
            **{n: "definition changed" for n, run in running.items() if run.image != images[n]},
            **dict.fromkeys(self._cm.to_restart(pod, running), "resize requires restart"),
        }
        if not causes:
            return
        deadline = asyncio.get_running_loop().time() + lifecycle.grace_period(pod)
        wakeup = self._deps.wakeups.signal(uid(pod))
        async with Tasks() as tasks:
            for key, cause in causes.items():
                self._deps.boot.mark_replaced(running[key].id)
                self._back_offs.pop(key, None)
                container = self._running(pod, running[key])
                tasks.spawn(self._stopper.stop(container, f"Container {key} {cause}", deadline))
            # A deletion takes over, with its own grace period.
            while not deleted() and causes.keys() & self._resizable(pod).keys():
                await wakeup.wait()
        wakeup.set()  # Other news may have come meanwhile.

    def _back_off(self, pod: Json, container: Json) -> float:
        """The seconds that a crashed container has yet to wait."""
        run = self.history(pod).last(container)
        if run is None or run.finished_at is None:
            return 0
        wait = lifecycle.back_off(self._pending_back_off(pod, container), run)
        left = (run.finished_at + wait - datetime.now(UTC)).total_seconds()
        # A kubelet kills for a probe and restarts in one sync, which sees only the run before.
        outlasted = self._killed_by_probe(run) and run.finished_at - run.started_at >= wait
        if not wait or left <= 0 or outlasted:
            return 0
        where = f"{name(pod)}_{namespace(pod)}({uid(pod)})"
        span = format_duration(wait.total_seconds())
        why = f"back-off {span} restarting failed container={run.name} pod={where}"
        waiting = Waiting("CrashLoopBackOff", why)
        if self.waiting.get(run.name) != waiting:
            self.waiting[run.name] = waiting
            message = f"Back-off restarting failed container {run.name} in pod {where}"
            self._event(pod, run.name, "Warning", "BackOff", message)
        return left

    def _killed_by_probe(self, run: Container) -> bool:
        return self._probes.failed.get(run.name) == run.id

    def _pending_back_off(self, pod: Json, container: Json) -> timedelta:
        """A new image or new resources may be the cure, so they start the count afresh."""
        definition, wait = self._back_offs.get(container["name"], (None, timedelta()))
        return wait if definition == self._allocated(pod, container) else timedelta()

    def _allocated(self, pod: Json, container: Json) -> Json:
        return configs.find_container(self._cm.allocated(pod), container["name"])

    async def _image(self, pod: Json, container: Json) -> Image | None:
        emit = functools.partial(self._event, pod, container["name"])
        try:
            return await self._images.ensure(pod, container, emit)
        except StartFailure as error:
            self.waiting[container["name"]] = Waiting(error.reason, str(error))
            return None

    async def _start(self, pod: Json, container: Json, image: Image) -> bool:
        key = container["name"]
        previous = self.history(pod).last(container)
        assert self._volumes is not None
        try:
            config = await configs.container_config(self._deps, pod, key, image, self._volumes)
            run = await self._runtime.start_container(config)
        except (KubeletKitError, OSError) as error:
            reason = error.reason if isinstance(error, StartFailure) else _CONFIG_ERROR
            self.waiting[key] = Waiting(reason, str(error))
            self._event(pod, key, "Warning", "Failed", f"Error: {error}")
            return False
        self.waiting.pop(key, None)
        self._images.release(key)
        self._cm.started(pod, key)
        self._sync_probes(pod)
        if previous and self._counts_as_crash(previous):
            wait = lifecycle.next_back_off(
                self._pending_back_off(pod, container), previous, self._deps.longest_back_off
            )
            self._back_offs[key] = (self._allocated(pod, container), wait)
        if previous:
            self._deps.boot.unmark(previous.id)
        if run.reason == "StartError":
            self._event(pod, key, "Warning", "Failed", f"Error: {run.message}")
        else:
            self._event(pod, key, "Normal", "Started", f"Started container {key}")
        return True

    def _counts_as_crash(self, run: Container) -> bool:
        if self._killed_by_probe(run):
            return run.attempt > 0
        return run.id not in self._deps.boot.replaced

    def _event(self, pod: Json, container: str, kind: str, reason: str, message: str) -> None:
        self._deps.events.emit(pod, kind, reason, message, field_path=field_path(pod, container))
