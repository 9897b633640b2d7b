"""Runs a driver's `devices` hook, and holds the latest list for everyone who needs it."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import replace

from kubeletkit.core._errors import KubeletKitError
from kubeletkit.core._hooks import follow_hook
from kubeletkit.core._tasks import Backoff, Signal
from kubeletkit.dra._device import Device, index

_log = logging.getLogger(__name__)

# Within the kubelet's deadline for a call, so that the pod's event says what is wrong.
_FIRST_LIST_SECONDS = 30.0
_MAX_DELAY = 30.0


class Inventory:
    """`on_change` gets each new list. `problem` says why the hook failed, until it recovers."""

    def __init__(
        self, hook: Callable[[], object], on_change: Callable[[Sequence[Device]], None]
    ) -> None:
        self.devices: Mapping[str, Device] = {}
        self.problem: str | None = None
        self._hook = hook
        self._on_change = on_change
        self._tried = asyncio.Event()
        self._listeners: set[Signal] = set()

    async def run(self) -> None:
        backoff = Backoff(0.1, _MAX_DELAY)
        while True:
            began = time.monotonic()
            try:
                async with contextlib.aclosing(follow_hook(self._hook)) as lists:
                    async for devices in lists:
                        self._update(index(devices), None)
                break
            except Exception as error:
                _log.exception("devices() failed, and will be started again")
                problem = f"devices() failed: {type(error).__name__}: {error}"
                failed = (replace(d, healthy=False, message=problem) for d in self.devices.values())
                self._update(index(failed), problem)
            if time.monotonic() - began > _MAX_DELAY:
                backoff.reset()
            await backoff.sleep()
        if not self._tried.is_set():
            self._update({}, None)

    async def current(self) -> Mapping[str, Device]:
        """The devices by name. Just after the start, this waits for the hook's first word."""
        try:
            async with asyncio.timeout(_FIRST_LIST_SECONDS):
                await self._tried.wait()
        except TimeoutError:
            raise KubeletKitError("devices() has not given its first list yet") from None
        return self.devices

    async def follow(self, seconds: float) -> AsyncIterator[Sequence[Device]]:
        """The list now, then at each change and at least every `seconds`."""
        changed = Signal()
        await self._tried.wait()
        self._listeners.add(changed)
        try:
            while True:
                yield list(self.devices.values())
                await changed.wait(seconds)
        finally:
            self._listeners.discard(changed)

    def _update(self, devices: Mapping[str, Device], problem: str | None) -> None:
        changed = not self._tried.is_set() or list(devices.values()) != list(self.devices.values())
        self.devices, self.problem = devices, problem
        self._tried.set()
        if changed:
            self._on_change(list(devices.values()))
            for listener in self._listeners:
                listener.set()
