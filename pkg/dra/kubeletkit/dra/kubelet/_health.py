"""What drivers last said about their devices, for as long as it can be believed."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import grpc

from kubeletkit.internal.rpc import describe
from kubeletkit.internal.store import Checkpoint, CorruptCheckpoint
from kubeletkit.internal.tasks import Signal
from kubeletkit.proto.dra_health.v1 import api_pb2

_log = logging.getLogger(__name__)

MAX_DEVICES = 16384
_MAX_MESSAGE = 1024
_DEFAULT_TIMEOUT = 30
_REOPEN_SECONDS = 5.0
_STATES = {api_pb2.HEALTHY: "Healthy", api_pb2.UNHEALTHY: "Unhealthy"}

DeviceKey = tuple[str, str]
"""A device's pool and name."""


class Health(NamedTuple):
    state: str = "Unknown"
    message: str = ""


class _Report(NamedTuple):
    health: Health
    expires: float


class HealthInfoCache:
    """`on_change(driver, devices)` is called when the health of those devices has changed."""

    def __init__(
        self,
        path: Path,
        on_change: Callable[[str, set[DeviceKey]], None],
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._checkpoint = Checkpoint(path, kind="DRAHealth", version=1)
        self._on_change = on_change
        self._clock = clock
        self._reports: dict[str, Mapping[DeviceKey, _Report]] = {}
        self._reported = Signal()
        try:
            for driver, rows in dict(self._checkpoint.load() or {}).items():
                self._reports[driver] = {
                    (pool, device): _Report(Health(state, message), float(expires))
                    for pool, device, state, message, expires in rows
                }
        except (CorruptCheckpoint, ValueError, TypeError) as error:
            _log.warning("device health is unknown until drivers report again: %s", error)

    def of(self, driver: str, device: DeviceKey) -> Health:
        report = self._reports.get(driver, {}).get(device)
        return report.health if report and report.expires > self._clock() else Health()

    def record(self, driver: str, message: api_pb2.NodeWatchResourcesResponse) -> None:
        """Take in one message. A device that it leaves out keeps its health until that expires."""
        now = self._clock()
        reports = dict(self._reports.get(driver, {}))
        for entry in message.devices:
            key = entry.device.pool_name, entry.device.device_name
            if key in reports or len(reports) < MAX_DEVICES:
                health = Health(_STATES.get(entry.health, "Unknown"), _shortened(entry.message))
                seconds = entry.health_check_timeout_seconds
                reports[key] = _Report(health, now + (seconds if seconds > 0 else _DEFAULT_TIMEOUT))
        self._replace(driver, reports)
        self._reported.set()

    async def follow(self, driver: str, connection: grpc.aio.Channel, service: str) -> None:
        """Read a driver's stream, and open it again when it ends, unless it is unimplemented."""
        watch = connection.unary_stream(
            f"/{service}/NodeWatchResources",
            api_pb2.NodeWatchResourcesRequest.SerializeToString,
            api_pb2.NodeWatchResourcesResponse.FromString,
        )
        while True:
            stream = watch(api_pb2.NodeWatchResourcesRequest())
            try:
                async for message in stream:
                    if message is None:  # How gRPC hands over what it cannot decode.
                        _log.warning("the health stream of %s sent a malformed report", driver)
                        stream.cancel()
                        break
                    self.record(driver, message)
            except grpc.aio.AioRpcError as error:
                _log.info("the health stream of %s ended: %s", driver, describe(error))
                if error.code() is grpc.StatusCode.UNIMPLEMENTED:
                    return
            self.forget(driver)
            await asyncio.sleep(_REOPEN_SECONDS)

    def forget(self, driver: str) -> None:
        self._replace(driver, {})

    async def expire(self) -> None:
        """Announce each report as it goes stale. Runs until cancelled."""
        while True:
            now = self._clock()
            for driver, reports in list(self._reports.items()):
                self._replace(driver, {k: r for k, r in reports.items() if r.expires > now})
            deadlines = (r.expires - now for rs in self._reports.values() for r in rs.values())
            await self._reported.wait(min(deadlines, default=None))

    def _replace(self, driver: str, reports: Mapping[DeviceKey, _Report]) -> None:
        earlier = self._reports.pop(driver, {})
        if reports:
            self._reports[driver] = reports
        if reports == earlier:
            return
        self._save()
        unknown = _Report(Health(), 0)
        if changed := {
            key
            for key in {*earlier, *reports}
            if earlier.get(key, unknown).health != reports.get(key, unknown).health
        }:
            self._on_change(driver, changed)

    def _save(self) -> None:
        rows = {
            driver: [(*key, *report.health, report.expires) for key, report in reports.items()]
            for driver, reports in self._reports.items()
        }
        try:
            self._checkpoint.save(rows)
        except OSError as error:
            _log.warning("device health will not survive a restart: %s", error)


def _shortened(message: str) -> str:
    encoded = message.encode()
    if len(encoded) <= _MAX_MESSAGE:
        return message
    return encoded[: _MAX_MESSAGE - 3].decode(errors="ignore") + "..."
