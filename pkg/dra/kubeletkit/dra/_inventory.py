"""Runs a driver's `devices` hook, and holds the latest list for everyone who needs it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence

from kubeletkit.core import KubeletKitError
from kubeletkit.dra._device import Device, index
from kubeletkit.internal.hooks import HookError
from kubeletkit.internal.hooks.feed import DeviceFeed, unhealthy
from kubeletkit.internal.hooks.runner import HookRunner
from kubeletkit.internal.tasks import Signal

# Within the kubelet's deadline for a call, so that the pod's event says what is wrong.
_FIRST_LIST_SECONDS = 30.0


class Inventory(DeviceFeed[Mapping[str, Device]]):
    """`on_change` gets each new list. `problem` says why the hook failed, until it recovers."""

    def __init__(
        self,
        hook: Callable[[], object],
        on_change: Callable[[Sequence[Device]], None],
        runner: HookRunner,
    ) -> None:
        super().__init__(hook, runner)
        self.devices: Mapping[str, Device] = {}
        self._on_change = on_change
        self._listeners: set[Signal] = set()

    async def current(self) -> Mapping[str, Device]:
        """The devices by name. Just after the start, this waits for the hook's first list."""
        if self.started.is_set():
            return self.devices
        try:
            async with asyncio.timeout(_FIRST_LIST_SECONDS):
                await self.started.wait()
        except TimeoutError:
            raise KubeletKitError("devices() has not given its first list yet") from None
        return self.devices

    async def current_if_any(self) -> Mapping[str, Device]:
        """For work that a stuck `devices` hook must not hold up for ever."""
        try:
            return await self.current()
        except KubeletKitError:
            return {}

    async def follow(self, seconds: float) -> AsyncIterator[Sequence[Device]]:
        """The list now, then at each change and at least every `seconds`."""
        changed = Signal()
        await self.started.wait()
        self._listeners.add(changed)
        try:
            while True:
                yield list(self.devices.values())
                await changed.wait(seconds)
        finally:
            self._listeners.discard(changed)

    def read(self, devices: Iterable[Device]) -> Mapping[str, Device]:
        return index(devices)

    def accept(self, devices: Mapping[str, Device]) -> None:
        changed = not self.started.is_set() or [*devices.values()] != [*self.devices.values()]
        self.devices = devices
        if changed:
            self._on_change(list(devices.values()))
            for listener in self._listeners:
                listener.set()

    def fail(self, error: HookError) -> None:
        self.accept({name: unhealthy(d, message=self.problem) for name, d in self.devices.items()})
