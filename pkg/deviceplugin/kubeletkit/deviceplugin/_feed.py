"""Runs the `devices` hook once, for any number of streams."""

import asyncio
import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable
from typing import Any

from kubeletkit.core import UsageError
from kubeletkit.core._hooks import follow_hook
from kubeletkit.core._tasks import Backoff
from kubeletkit.deviceplugin import _wire
from kubeletkit.deviceplugin._values import Device
from kubeletkit.proto.deviceplugin.v1beta1 import api_pb2

_log = logging.getLogger(__package__)

_MAX_DELAY = 30.0


class Feed:
    """The current list. `message` is None until there is one, and a new object at each change."""

    def __init__(self, resource: str, hook: Callable[[], Any]) -> None:
        self.devices: dict[str, Device] = {}
        self.message: api_pb2.ListAndWatchResponse | None = None
        self.failures = 0
        self.started = asyncio.Event()
        """Set once the hook has yielded, returned or raised."""
        self._resource = resource
        self._hook = hook
        self._changed = asyncio.Event()

    async def after(
        self, seen: api_pb2.ListAndWatchResponse | None
    ) -> api_pb2.ListAndWatchResponse:
        """Wait for a list other than `seen`. A slow reader skips to the latest."""
        while self.message is None or self.message is seen:
            await self._changed.wait()
        return self.message

    async def run(self) -> None:
        """Follow the hook until it returns. Raises UsageError if its first list is no good."""
        backoff = Backoff(0.1, _MAX_DELAY)
        while True:
            began = time.monotonic()
            try:
                await self._follow()
            except Exception as error:
                if isinstance(error, UsageError) and self.message is None:
                    raise UsageError(f"{self._resource}: {error}") from error
                if time.monotonic() - began > _MAX_DELAY:
                    backoff.reset()
                await self._fail(backoff.next())
            else:
                if self.message is None:
                    self._publish(())
                return

    async def _follow(self) -> None:
        async with contextlib.aclosing(follow_hook(self._hook)) as lists:
            async for devices in lists:
                try:
                    self._publish(devices)
                except UsageError as error:
                    if self.message is None:
                        raise
                    self.failures += 1
                    _log.error("%s: %s; the previous list stands", self._resource, error)
                # A hook that never awaits must not starve the kubelet's calls.
                await asyncio.sleep(0)

    async def _fail(self, delay: float) -> None:
        self.failures += 1
        _log.exception("%s: devices() failed, and starts again in %g s", self._resource, delay)
        if self.message is not None:
            self._publish([dataclasses.replace(d, healthy=False) for d in self.devices.values()])
        self.started.set()
        await asyncio.sleep(delay)

    def _publish(self, devices: object) -> None:
        by_id = _wire.index(devices)
        message = _wire.listing(by_id.values())
        self.devices = by_id
        if message != self.message:
            healthy = sum(bool(device.healthy) for device in by_id.values())
            _log.info("%s: %d of %d devices are healthy", self._resource, healthy, len(by_id))
            self.message = message
            self._changed.set()
            self._changed = asyncio.Event()
        self.started.set()
