"""A plugin's device list, as the message that any number of streams send."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any, TypeAlias

from kubeletkit.core import UsageError
from kubeletkit.deviceplugin import _wire
from kubeletkit.deviceplugin._values import Device
from kubeletkit.deviceplugin.protocol import HEALTHY
from kubeletkit.internal.hooks import HookError, error_text
from kubeletkit.internal.hooks.feed import DeviceFeed, unhealthy
from kubeletkit.internal.hooks.runner import HookRunner
from kubeletkit.proto.deviceplugin.v1beta1 import api_pb2

_log = logging.getLogger(__package__)

_Listing: TypeAlias = tuple[dict[str, Device], api_pb2.ListAndWatchResponse] | UsageError


class Feed(DeviceFeed[_Listing]):
    """`message` is None until there is a list, and a new object at each change.

    `run` raises UsageError if the first list is no good.
    """

    def __init__(self, hook: Callable[[], Any], runner: HookRunner) -> None:
        super().__init__(hook, runner)
        self.devices: dict[str, Device] = {}
        self.message: api_pb2.ListAndWatchResponse | None = None
        self._resource = runner.owner
        self._changed = asyncio.Event()

    async def after(
        self, seen: api_pb2.ListAndWatchResponse | None
    ) -> api_pb2.ListAndWatchResponse:
        """Wait for a list other than `seen`. A slow reader skips to the latest."""
        while self.message is None or self.message is seen:
            await self._changed.wait()
        return self.message

    def read(self, devices: object) -> _Listing:
        try:
            by_id = _wire.index(devices)
            return by_id, _wire.listing(by_id.values())
        except UsageError as refusal:
            return refusal

    def accept(self, devices: _Listing) -> None:
        if isinstance(devices, UsageError):
            if self.message is None:
                raise devices
            self.failures += 1
            _log.error("%s: %s; the previous list stands", self._resource, error_text(devices))
            return
        self.devices, message = devices
        if message != self.message:
            healthy = sum(entry.health == HEALTHY for entry in message.devices)
            _log.info(
                "%s: %d of %d devices are healthy", self._resource, healthy, len(self.devices)
            )
            self.message = message
            self._changed.set()
            self._changed = asyncio.Event()

    def fail(self, error: HookError) -> None:
        if self.message is not None:
            self.accept(self.read(map(unhealthy, self.devices.values())))
        elif isinstance(error.__cause__, UsageError):
            raise UsageError(f"{self._resource}: {error}") from error.__cause__
