"""A container of a pod, as its probes and hooks need it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from kubeletkit.internal.model import Json, app_containers, init_containers
from kubeletkit.internal.tasks import Tasks
from kubeletkit.node._pods.configs import find_container, own_address
from kubeletkit.node._pods.dependencies import Dependencies
from kubeletkit.node._pods.handlers import Handlers
from kubeletkit.runtime import Container

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunningContainer:
    deps: Dependencies
    pod: Json
    run: Container

    @property
    def spec(self) -> Json:
        return find_container(self.pod, self.run.name)

    @property
    def handlers(self) -> Handlers:
        return Handlers(self.deps.runtime, self.run, self.spec, own_address(self.deps, self.pod))

    def event(self, kind: str, reason: str, message: str) -> None:
        path = field_path(self.pod, self.run.name)
        self.deps.events.emit(self.pod, kind, reason, message, field_path=path)

    async def while_running(self, work: Callable[[], Awaitable[None]]) -> None:
        """Do `work`, but no longer than the container runs. Its trouble must not end the node."""

        async def guarded() -> None:
            try:
                await work()
            except Exception as error:
                log.exception("unexpected error in container %s", self.run.id)
                self.event("Warning", "FailedSync", str(error))

        async with Tasks() as tasks:
            ends = [tasks.spawn(guarded()), tasks.spawn(self.deps.runtime.wait_container(self.run))]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)


def field_path(pod: Json, container: str) -> str:
    """How an event names the container that it is about."""
    lists = {"containers": app_containers(pod), "initContainers": init_containers(pod)}
    holders = (key for key, members in lists.items() if container in (c["name"] for c in members))
    return f"spec.{next(holders, 'ephemeralContainers')}{{{container}}}"
