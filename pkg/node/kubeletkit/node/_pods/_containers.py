"""Starts, restarts and stops the containers of one admitted pod."""

import asyncio
from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta

from kubeletkit.core import KubeletKitError
from kubeletkit.internal.model import Json, all_containers, init_containers, name, namespace, uid
from kubeletkit.internal.tasks import Backoff
from kubeletkit.node._pods import _lifecycle
from kubeletkit.node._pods._lifecycle import History
from kubeletkit.node._pods._services import Services
from kubeletkit.node._pods._status import Waiting
from kubeletkit.runtime import Container, StartFailure

# As on a kubelet, even a grace period of 0 leaves a container this long after SIGTERM.
_LEAST_GRACE = 2.0
_CONFIG_ERROR = "CreateContainerConfigError"


class Containers:
    """The shell around `_lifecycle`. Its methods must not overlap."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._runtime = services.runtime
        self._cm = services.container_manager
        self._retries = Backoff(first=0.5, most=10.0)
        self._back_offs: dict[str, tuple[Json, timedelta]] = {}
        self.prepared = False
        self.waiting: dict[str, Waiting] = {}

    def history(self, pod: Json) -> History:
        names = (container["name"] for container in all_containers(pod))
        runs = {name: self._runtime.containers(uid(pod), name) for name in names}
        return History(runs, self._services.boot.began, self._services.boot.replaced)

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
            due = [c for c in _lifecycle.to_start(pod, self.history(pod)) if c["name"] not in tried]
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
        deadline = since + _lifecycle.grace_period(pod)
        for group in _lifecycle.stop_order(pod, self.history(pod)):
            for run in group:
                self._event(pod, run.name, "Normal", "Killing", f"Stopping container {run.name}")
            await self._stop(group, deadline - asyncio.get_running_loop().time())

    async def _prepare(self, pod: Json) -> bool:
        try:
            # A pod that outlived a restart of the node has its claims, driver or no driver.
            if not (self.prepared or self.history(pod).running):
                await self._cm.prepare_claims(pod)
        except (KubeletKitError, OSError) as error:
            message = f"Failed to prepare dynamic resources: {error}"
            self._services.events.emit(pod, "Warning", "FailedPrepareDynamicResources", message)
            return False
        try:
            await self._runtime.prepare_pod(pod, self._cm.pod_limits(pod))
        except (KubeletKitError, OSError) as error:
            reason = error.reason if isinstance(error, StartFailure) else "FailedCreatePodSandBox"
            self._services.events.emit(pod, "Warning", reason, str(error))
            return False
        self.prepared = True
        return True

    async def _stop_outdated(self, pod: Json) -> None:
        """Stop the containers that need a restart to take a new image or new resources."""
        running = self.history(pod).running
        images = {container["name"]: container["image"] for container in all_containers(pod)}
        causes = {
            **{n: "definition changed" for n, run in running.items() if run.image != images[n]},
            **dict.fromkeys(self._cm.to_restart(pod, running), "resize requires restart"),
        }
        for container, cause in causes.items():
            self._services.boot.mark_replaced(running[container].id)
            self._back_offs.pop(container, None)
            self._event(pod, container, "Normal", "Killing", f"Container {container} {cause}")
        await self._stop((running[container] for container in causes), _lifecycle.grace_period(pod))

    async def _stop(self, runs: Iterable[Container], grace: float) -> None:
        await asyncio.gather(*(self._runtime.stop(run, max(grace, _LEAST_GRACE)) for run in runs))

    def _back_off(self, pod: Json, container: Json) -> float:
        """The seconds that a crashed container has yet to wait."""
        run = self.history(pod).last(container)
        if run is None or run.finished_at is None:
            return 0
        wait = _lifecycle.back_off(self._pending_back_off(pod, container), run)
        left = (run.finished_at + wait - datetime.now(UTC)).total_seconds()
        if not wait or left <= 0:
            return 0
        subject = f"pod={name(pod)}_{namespace(pod)}({uid(pod)})"
        waiting = Waiting(
            "CrashLoopBackOff",
            f"back-off {_duration(wait)} restarting failed container={run.name} {subject}",
        )
        if self.waiting.get(run.name) != waiting:
            self.waiting[run.name] = waiting
            where = subject.removeprefix("pod=")
            message = f"Back-off restarting failed container {run.name} in pod {where}"
            self._event(pod, run.name, "Warning", "BackOff", message)
        return left

    def _pending_back_off(self, pod: Json, container: Json) -> timedelta:
        """A new image or new resources may be the cure, so they start the count afresh."""
        definition, wait = self._back_offs.get(container["name"], (None, timedelta()))
        return wait if definition == self._allocated(pod, container) else timedelta()

    def _allocated(self, pod: Json, container: Json) -> Json:
        containers = all_containers(self._cm.allocated(pod))
        return next(each for each in containers if each["name"] == container["name"])

    async def _start(self, pod: Json, container: Json) -> bool:
        key = container["name"]
        previous = self.history(pod).last(container)
        try:
            extras = await self._cm.extras(pod, container)
            sized = self._cm.allocated(pod)
            run = await self._runtime.start(sized, self._allocated(pod, container), extras)
        except (KubeletKitError, OSError) as error:
            reason = error.reason if isinstance(error, StartFailure) else _CONFIG_ERROR
            self.waiting[key] = Waiting(reason, str(error))
            event = reason if reason == "ErrImageNeverPull" else "Failed"
            self._event(pod, key, "Warning", event, f"Error: {error}")
            return False
        self.waiting.pop(key, None)
        self._cm.started(pod, key)
        if previous and previous.id in self._services.boot.replaced:
            self._services.boot.unmark(previous.id)
        elif previous:
            wait = _lifecycle.next_back_off(
                self._pending_back_off(pod, container), previous, self._services.longest_back_off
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
        self._services.events.emit(pod, kind, reason, message, field_path=path)


def _duration(span: timedelta) -> str:
    """As Go prints it: `10s`, `1m20s`."""
    minutes, seconds = divmod(int(span.total_seconds()), 60)
    return f"{minutes}m{seconds}s" if minutes else f"{seconds}s"
