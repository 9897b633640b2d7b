"""Runs the `devices` hook once for all who need its list, and again whenever it fails."""

import abc
import asyncio
import contextlib
import copy
import inspect
import logging
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from kubeletkit.internal.hooks import HookError, error_text
from kubeletkit.internal.hooks.call import HookCall
from kubeletkit.internal.hooks.runner import HookRunner
from kubeletkit.internal.tasks import Backoff

_log = logging.getLogger("kubeletkit")

T = TypeVar("T")
D = TypeVar("D")

_END = object()
_MAX_DELAY = 30.0


def unhealthy(device: D, **fields: object) -> D:
    """A failed copy. `dataclasses.replace` would call an author's subclass's own constructor."""
    device = copy.copy(device)
    for name, value in {"healthy": False, **fields}.items():
        object.__setattr__(device, name, value)
    return device


class DeviceFeed(abc.ABC, Generic[T]):
    """A subclass says what a list is: it `read`s each into a `T`, and then `accept`s that."""

    def __init__(self, hook: Callable[[], Any], runner: HookRunner) -> None:
        self.problem: str | None = None
        """Why the hook failed, until it gives a list again."""
        self.failures = 0
        self.started = asyncio.Event()
        """Set once the hook has yielded, returned or raised."""
        self._hook = hook
        self._runner = runner
        self._listed = False

    @abc.abstractmethod
    def read(self, devices: Any) -> T:
        """Check a list. This runs where the hook does, since a lazy list is the author's code."""

    @abc.abstractmethod
    def accept(self, devices: T) -> None:
        """Make a list the current one."""

    @abc.abstractmethod
    def fail(self, error: HookError) -> None:
        """Turn every device unhealthy. Raising ends `run`."""

    async def run(self) -> None:
        """Follow the hook until it returns."""
        backoff = Backoff(0.1, _MAX_DELAY)
        while True:
            began = time.monotonic()
            call = self._runner.supervise("devices", self._follow)
            try:
                await call.result()
                return
            except HookError as error:
                self.failures += 1
                self.problem = (
                    f"devices() failed: {error_text(error.__cause__ or error, typed=True)}"
                )
                self.fail(error)
                error.log(_log, f"{self._runner.owner}: devices() failed, and will start again")
                self.started.set()
            finally:
                await call.stop()
            if time.monotonic() - began > _MAX_DELAY:
                backoff.reset()
            await backoff.sleep()

    async def _follow(self, call: HookCall) -> None:
        result = await call.invoke(self._hook)
        if inspect.isasyncgen(result):
            async with contextlib.aclosing(result):
                while not call.abandoned:
                    # Done only if the loop gets a turn, which it does not unless the hook awaits.
                    began, turned = time.monotonic(), asyncio.Event()
                    asyncio.get_running_loop().call_soon(turned.set)
                    if (devices := await anext(result, _END)) is _END:
                        break
                    self._take(call, self.read(devices))
                    if not turned.is_set():
                        # A request needs many turns, so the rest gets as long as the hook took.
                        await asyncio.sleep(min(time.monotonic() - began, 1.0) + 0.01)
        elif inspect.isgenerator(result):
            try:
                while (devices := await call.in_thread(next, result, _END)) is not _END:
                    self._take(call, await call.in_thread(self.read, devices))
            finally:
                # Queued but not awaited: the generator may stay blocked for ever.
                call.submit(result.close).cancel()
        else:
            self._take(call, await call.beside_hook(self.read, result))
        if not self._listed:
            self._take(call, self.read(()))

    def _take(self, call: HookCall, devices: T) -> None:
        if call.abandoned:
            return
        call.stop_clock()
        self.accept(devices)
        self.problem, self._listed = None, True
        self.started.set()
