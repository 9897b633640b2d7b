"""Starts, restarts and stops the containers of one admitted pod.

Each `sync` compares the spec with the runtime's records and does what is due: claims, volumes and
the sandbox first, then restarts for a new image or size, then starts. It remembers only back-offs
and why a container waits. Every start passes through `_start`, and every stop through `_stop`.
"""

import asyncio
from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta

from kubeletkit.core import KubeletKitError
from kubeletkit.internal.model import Json, all_containers, init_containers, name, namespace, uid
from kubeletkit.internal.tasks import Backoff
from kubeletkit.node._pods import configs, lifecycle
from kubeletkit.node._pods.dependencies import Dependencies
from kubeletkit.node._pods.lifecycle import History
from kubeletkit.node._pods.status import Waiting
from kubeletkit.node._volumes.manager import VolumeManager
from kubeletkit.runtime import Container, StartFailure

# As on a kubelet, even a grace period of 0 leaves a container this long after SIGTERM.
_LEAST_GRACE = 2.0
_CONFIG_ERROR = "CreateContainerConfigError"


class RuntimeManager:
    """The shell around `lifecycle`. Its methods must not overlap."""

    def __init__(self, deps: Dependencies) -> None:
        self._deps = deps
        self._runtime = deps.runtime
        self._cm = deps.container_manager
        self._retries = Backoff(first=0.5, most=10.0)
        self._back_offs: dict[str, tuple[Json, timedelta]] = {}
        self._volumes: VolumeManager | None = None
        self.prepared = False
        self.waiting: dict[str, Waiting] = {}

    def history(self, pod: Json) -> History:
        names = (container["name"] for container in all_containers(pod))
        runs = {name: self._runtime.list_containers(uid(pod), name) for name in names}
        return History(runs, self._deps.boot.began, self._deps.boot.replaced)

    async def sync(self, pod: Json, deleted: Callable[[], bool]) -> float | None:
        """Do what is due. Returns the seconds after which to call again even without news.

        Nothing more is started once `deleted()`, since the pod's devices may be another's by then.
        """
        if not await self._prepare(pod):
            return self._retries.next()
        await self._stop_outdated(pod)
        healthy = await self._cm.actuate_resize(pod, self.history(pod).running)
        delays = []
        tried: set[str] = set()
        while not deleted():
            due = [c for c in lifecycle.to_start(pod, self.history(pod)) if c["name"] not in tried]
            if not due:
                break
            tried.add(due[0]["name"])
            if delay := self._back_off(pod, due[0]):
                delays.append(delay)
            elif not await self._start(pod, due[0]):
                healthy = False
        if healthy:
            self._retries.reset()
        else:
            delays.append(self._retries.next())
        return min(delays, default=None)

    async def stop(self, pod: Json, since: float) -> None:
        """Stop all, within the pod's grace period counted from `since` on the loop's clock."""
        deadline = since + lifecycle.grace_period(pod)
        for group in lifecycle.stop_order(pod, self.history(pod)):
            for run in group:
                self._event(pod, run.name, "Normal", "Killing", f"Stopping container {run.name}")
            await self._stop(group, deadline - asyncio.get_running_loop().time())

    async def stop_sandbox(self, pod: Json) -> None:
        if self._volumes:
            self._volumes.tear_down()
        await self._runtime.stop_pod_sandbox(uid(pod))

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

    async def _stop_outdated(self, pod: Json) -> None:
        """Stop the containers that need a restart to take a new image or new resources."""
        running = self.history(pod).running
        images = {container["name"]: container["image"] for container in all_containers(pod)}
        causes = {
            **{n: "definition changed" for n, run in running.items() if run.image != images[n]},
            **dict.fromkeys(self._cm.to_restart(pod, running), "resize requires restart"),
        }
        for container, cause in causes.items():
            self._deps.boot.mark_replaced(running[container].id)
            self._back_offs.pop(container, None)
            self._event(pod, container, "Normal", "Killing", f"Container {container} {cause}")
        await self._stop((running[container] for container in causes), lifecycle.grace_period(pod))

    async def _stop(self, runs: Iterable[Container], grace: float) -> None:
        await asyncio.gather(
            *(self._runtime.stop_container(run, max(grace, _LEAST_GRACE)) for run in runs)
        )

    def _back_off(self, pod: Json, container: Json) -> float:
        """The seconds that a crashed container has yet to wait."""
        run = self.history(pod).last(container)
        if run is None or run.finished_at is None:
            return 0
        wait = lifecycle.back_off(self._pending_back_off(pod, container), run)
        left = (run.finished_at + wait - datetime.now(UTC)).total_seconds()
        if not wait or left <= 0:
            return 0
        where = f"{name(pod)}_{namespace(pod)}({uid(pod)})"
        why = f"back-off {_duration(wait)} restarting failed container={run.name} pod={where}"
        waiting = Waiting("CrashLoopBackOff", why)
        if self.waiting.get(run.name) != waiting:
            self.waiting[run.name] = waiting
            message = f"Back-off restarting failed container {run.name} in pod {where}"
            self._event(pod, run.name, "Warning", "BackOff", message)
        return left

    def _pending_back_off(self, pod: Json, container: Json) -> timedelta:
        """A new image or new resources may be the cure, so they start the count afresh."""
        definition, wait = self._back_offs.get(container["name"], (None, timedelta()))
        return wait if definition == self._allocated(pod, container) else timedelta()

    def _allocated(self, pod: Json, container: Json) -> Json:
        return configs.find_container(self._cm.allocated(pod), container["name"])

    async def _start(self, pod: Json, container: Json) -> bool:
        key = container["name"]
        previous = self.history(pod).last(container)
        assert self._volumes is not None
        try:
            config = await configs.container_config(self._deps, pod, key, self._volumes)
            run = await self._runtime.start_container(config)
        except (KubeletKitError, OSError) as error:
            reason = error.reason if isinstance(error, StartFailure) else _CONFIG_ERROR
            self.waiting[key] = Waiting(reason, str(error))
            event = reason if reason == "ErrImageNeverPull" else "Failed"
            self._event(pod, key, "Warning", event, f"Error: {error}")
            return False
        self.waiting.pop(key, None)
        self._cm.started(pod, key)
        if previous and previous.id in self._deps.boot.replaced:
            self._deps.boot.unmark(previous.id)
        elif previous:
            wait = lifecycle.next_back_off(
                self._pending_back_off(pod, container), previous, self._deps.longest_back_off
            )
            self._back_offs[key] = (self._allocated(pod, container), wait)
        if run.reason == "StartError":
            self._event(pod, key, "Warning", "Failed", f"Error: {run.message}")
        else:
            self._event(pod, key, "Normal", "Started", f"Started container {key}")
        return True

    def _event(self, pod: Json, container: str, kind: str, reason: str, message: str) -> None:
        is_init = any(each["name"] == container for each in init_containers(pod))
        path = f"spec.{'initContainers' if is_init else 'containers'}{{{container}}}"
        self._deps.events.emit(pod, kind, reason, message, field_path=path)


def _duration(span: timedelta) -> str:
    """As Go prints it: `10s`, `1m20s`."""
    minutes, seconds = divmod(int(span.total_seconds()), 60)
    return f"{minutes}m{seconds}s" if minutes else f"{seconds}s"
