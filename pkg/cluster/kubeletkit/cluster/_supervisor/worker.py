"""Keeps one component running.

A task awaits the component's `after` conditions, starts it and waits for its exit, in a loop.
`ready` races the readiness checks against that task, so a failed start is reported at once.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Iterator

from kubeletkit.cluster._components.component import Component, Condition
from kubeletkit.cluster._errors import ClusterError
from kubeletkit.cluster._process import last_lines
from kubeletkit.cluster._supervisor import conditions
from kubeletkit.cluster.record import Setup
from kubeletkit.internal.linux.processes import Supervised
from kubeletkit.internal.tasks import Backoff

_log = logging.getLogger(__name__)


class Worker:
    """Starts a component. Once it has been ready, starts it again whenever it exits."""

    def __init__(
        self,
        setup: Setup,
        component: Component,
        spawn: Callable[[Component], Awaitable[Supervised]],
        on_exit: Callable[[str], Awaitable[None]] | None = None,
    ) -> None:
        self.component = component
        self.process: Supervised | None = None
        self.restarts = 0
        self.restart_on_exit = False  # Until the cluster is ready, an exit is a failed start.
        self._setup = setup
        self._spawn = spawn
        self._on_exit = on_exit
        self._log = setup.folder.log(component.name)
        self._log_start = self._log.stat().st_size if self._log.exists() else 0
        self._awaited: Condition | None = None
        self._task = asyncio.create_task(self._run())
        self._launched = asyncio.Event()

    async def ready(self) -> None:
        """Returns once the component is ready. Raises, with its log's end, if it exits first."""
        checks = asyncio.create_task(self._check())
        try:
            await asyncio.wait((checks, self._task), return_when=asyncio.FIRST_COMPLETED)
        finally:
            await _cancel(checks)
        self.raise_if_failed()

    def raise_if_failed(self) -> None:
        if self._task.done():
            self._task.result()

    def waiting_for(self) -> str | None:
        """Says what the component is still waiting for, if anything."""
        if self._awaited is None:
            return None
        waiting = f"{self.component.name} was waiting for {conditions.describe(self._awaited)}"
        return waiting + last_lines(self._log, self._log_start)

    async def stop(self, *, kill: bool = False) -> None:
        await _cancel(self._task)
        if self.process:
            await self.process.stop(0 if kill else self.component.grace)

    async def _check(self) -> None:
        await self._launched.wait()
        await self._await(self.component.ready)

    async def _await(self, wanted: tuple[Condition, ...]) -> None:
        def noted() -> Iterator[Condition]:
            for self._awaited in wanted:
                yield self._awaited
            self._awaited = None

        await conditions.until(self._setup, noted())

    async def _run(self) -> None:
        name, backoff = self.component.name, Backoff(first=0.1, most=10.0)
        while True:
            await self._await(self.component.after)
            started = time.monotonic()
            try:
                for path, text in self.component.files.items():
                    path.parent.mkdir(exist_ok=True)
                    path.write_text(text, encoding="utf-8")
                for path in self.component.leftovers:
                    path.unlink(missing_ok=True)
                self.process = await self._spawn(self.component)
                _log.info("started %s", name)
                self._launched.set()
                await self.process.wait()
                cause = f"{name} exited:{last_lines(self._log, self._log_start)}"
            except OSError as error:
                cause = f"cannot start {name}: {error}"
            except ClusterError as error:
                cause = str(error)
            if not self.restart_on_exit:
                raise ClusterError(cause)
            _log.warning("%s", cause)
            if self._on_exit:
                await self._on_exit(cause)
            if time.monotonic() - started > backoff.most:
                backoff.reset()
            await backoff.sleep()
            self.restarts += 1


async def _cancel(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait((task,))
    with contextlib.suppress(asyncio.CancelledError, ClusterError):
        task.result()
