"""Takes each running container of one pod from its start to readiness, and kills it if it fails.

A run with a `postStart` hook or a probe gets a task, which ends with it. The task runs the hook,
then the startup probe, then the readiness and liveness probes side by side. So nothing that hangs
here holds up the pod's worker, which reads only each run's `Stage`.

Nothing is stored. A node that restarts reads the stages back from the status that it published,
so a Ready pod stays Ready until a probe says otherwise.
"""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

from kubeletkit.internal.model import Json, app_containers, init_containers
from kubeletkit.internal.tasks import Tasks
from kubeletkit.node._pods import lifecycle, prober
from kubeletkit.node._pods.containers import RunningContainer
from kubeletkit.node._pods.dependencies import Dependencies
from kubeletkit.node._pods.hooks import Stopper, run_hook
from kubeletkit.node._pods.lifecycle import Stage
from kubeletkit.node._pods.status import Waiting, published_stage
from kubeletkit.runtime import Container


@dataclass
class _Watched:
    stage: Stage
    task: asyncio.Task[None] | None = None
    hook_error: Waiting | None = None


class ProbeManager:
    """`adopted` are the runs from before a restart. `changed` is called when a stage has."""

    def __init__(
        self,
        deps: Dependencies,
        pod: Json,
        adopted: Iterable[Container],
        stopper: Stopper,
        changed: Callable[[], None],
    ) -> None:
        self._deps = deps
        self._stopper = stopper
        self._changed = changed
        self._runs: dict[str, _Watched] = {}
        self._killers: set[asyncio.Task[None]] = set()
        self._terminating = False
        self.failed: dict[str, str] = {}
        """By container name, the ID of the last run that was killed for failing a probe."""
        for run in adopted:
            first = lifecycle.next_stage(RunningContainer(deps, pod, run).spec, Stage.POST_START)
            self._runs[run.id] = _Watched(max(first, published_stage(pod, run)))

    def stage(self, spec: Json, run: Container) -> Stage:
        watched = self._runs.get(run.id)
        return watched.stage if watched else lifecycle.next_stage(spec, None)

    def hook_error(self, run: Container) -> Waiting | None:
        watched = self._runs.get(run.id)
        return watched.hook_error if watched else None

    def sync(self, pod: Json, running: Collection[Container]) -> None:
        """Look after the runs that are new, and forget those that have ended."""
        known, self._runs = self._runs, {}
        for run in running:
            container = RunningContainer(self._deps, pod, run)
            first = lifecycle.next_stage(container.spec, None)
            watched = self._runs[run.id] = known.get(run.id) or _Watched(first)
            if watched.task is None and (first < Stage.READY or "livenessProbe" in container.spec):
                watched.task = self._deps.tasks.spawn(self._watch(container, watched))

    def terminating(self) -> None:
        """The pod is being stopped, so only readiness is of any more interest."""
        self._terminating = True
        for task in self._killers:
            task.cancel()

    async def _watch(self, container: RunningContainer, watched: _Watched) -> None:
        await container.while_running(functools.partial(self._look_after, container, watched))
        self._changed()

    async def _look_after(self, container: RunningContainer, watched: _Watched) -> None:
        started = asyncio.Event()
        async with Tasks() as tasks:
            if watched.stage >= Stage.UNREADY:
                started.set()
            if not self._terminating:
                killer = tasks.spawn(self._start_and_keep_alive(container, watched, started))
                self._killers.add(killer)
                killer.add_done_callback(self._killers.discard)
            await started.wait()
            if "readinessProbe" in container.spec:
                eager = watched.stage is Stage.UNREADY
                async for ready in prober.verdicts(container, "readiness", eager=eager):
                    self._set(watched, Stage.READY if ready else Stage.UNREADY)
            await self._deps.runtime.wait_container(container.run)

    async def _start_and_keep_alive(
        self, container: RunningContainer, watched: _Watched, started: asyncio.Event
    ) -> None:
        spec = container.spec
        if watched.stage is Stage.POST_START:
            if error := await run_hook(container, "postStart"):
                watched.hook_error = Waiting("PostStartHookError", error)
                self._changed()
                container.event("Warning", "FailedPostStartHook", "PostStartHook failed")
                await self._kill(container, "FailedPostStartHook")
                return
            self._set(watched, lifecycle.next_stage(spec, watched.stage))
        if watched.stage is Stage.STARTING:
            if not await _first(container, "startup", (True, False)):
                await self._kill_unhealthy(container, "startup")
                return
            self._set(watched, lifecycle.next_stage(spec, watched.stage))
        started.set()
        if "livenessProbe" in spec:
            await _first(container, "liveness", (False,))
            await self._kill_unhealthy(container, "liveness")

    def _set(self, watched: _Watched, stage: Stage) -> None:
        if watched.stage is not stage:
            watched.stage = stage
            self._changed()

    async def _kill_unhealthy(self, container: RunningContainer, kind: str) -> None:
        spec, pod = container.spec, container.pod
        self.failed[spec["name"]] = container.run.id
        message = f"Container {spec['name']} failed {kind} probe"
        grace = spec[f"{kind}Probe"].get("terminationGracePeriodSeconds")
        if spec in init_containers(pod):
            message = f"Init container {spec['name']} failed {kind} probe"
        elif lifecycle.restart_policy(pod, spec) != "Never":
            # Under OnFailure too, though it may exit with 0 when it is asked to stop.
            self._deps.boot.mark_replaced(container.run.id)
            message += ", will be restarted"
        elif not any(other.running for other in _other_apps(container)):
            # With nothing left to run, a kubelet stops the pod, in the pod's own grace period.
            message, grace = f"Stopping container {spec['name']}", None
        await self._kill(container, message, grace)

    async def _kill(
        self, container: RunningContainer, message: str, grace: int | None = None
    ) -> None:
        seconds = grace or lifecycle.grace_period(container.pod)
        await self._stopper.stop(container, message, asyncio.get_running_loop().time() + seconds)


def _other_apps(container: RunningContainer) -> Iterator[Container]:
    for spec in app_containers(container.pod):
        if spec["name"] != container.run.name:
            yield from container.deps.runtime.list_containers(container.run.pod_uid, spec["name"])


async def _first(container: RunningContainer, kind: str, wanted: Collection[bool]) -> bool:
    async with contextlib.aclosing(prober.verdicts(container, kind)) as verdicts:
        while (verdict := await anext(verdicts)) not in wanted:
            pass
    return verdict
