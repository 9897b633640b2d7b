"""The registered instances of each driver, and which of them gets a call."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any

import grpc

from kubeletkit.core import KubeletKitError
from kubeletkit.dra.kubelet._claim_info import ClaimRecord, PreparedDevice
from kubeletkit.dra.kubelet._health import HealthInfoCache
from kubeletkit.dra.kubelet._metrics import ClaimMetrics
from kubeletkit.dra.protocol import DRA_SERVICES, HEALTH_SERVICES, choose_service
from kubeletkit.dra.rules import ClaimError
from kubeletkit.internal.rpc import channel, describe
from kubeletkit.internal.tasks import Tasks, being_cancelled
from kubeletkit.proto.dra.v1 import api_pb2

_log = logging.getLogger(__name__)

_CALL_TIMEOUT = 45.0


@dataclass
class Instance:
    """One process of a driver."""

    driver: str
    connection: grpc.aio.Channel
    version: str
    metrics: ClaimMetrics
    connected: bool = False
    tasks: list[asyncio.Task[None]] = field(default_factory=list)

    async def prepare(self, claims: Sequence[ClaimRecord]) -> dict[str, list[PreparedDevice]]:
        """The devices of every claim, by claim UID. Any failure raises `ClaimError`."""
        results = await self._call("NodePrepareResources", claims)
        return {uid: [self._device(d) for d in result.devices] for uid, result in results.items()}

    async def unprepare(self, claims: Sequence[ClaimRecord]) -> None:
        await self._call("NodeUnprepareResources", claims)

    async def _call(self, method: str, claims: Sequence[ClaimRecord]) -> dict[str, Any]:
        request, response = (getattr(api_pb2, method + part) for part in ("Request", "Response"))
        path = f"/{DRA_SERVICES[self.version]}/{method}"
        call = self.connection.unary_unary(path, request.SerializeToString, response.FromString)
        listed = [api_pb2.Claim(namespace=c.namespace, name=c.name, uid=c.uid) for c in claims]
        try:
            with self.metrics.call(self.driver, path):
                reply = await call(request(claims=listed), timeout=_CALL_TIMEOUT)
        except grpc.aio.AioRpcError as error:
            raise ClaimError(f"{method}: {describe(error)}") from None
        except asyncio.CancelledError:
            # Closing a channel cancels its calls. That is a failed call, not our own cancellation.
            if being_cancelled():
                raise
            raise ClaimError(
                f"{method}: rpc error: code = Canceled desc = "
                "grpc: the client connection is closing"
            ) from None
        if reply is None:
            raise ClaimError(f"{method}: rpc error: code = Internal desc = malformed response")
        names = {claim.uid: claim.name for claim in claims}
        for uid, result in reply.claims.items():
            if uid not in names:
                raise ClaimError(f"{method} returned result for unknown claim UID {uid}")
            if result.error:
                raise ClaimError(f"{method} failed for ResourceClaim {names[uid]}: {result.error}")
        if skipped := len(names) - len(reply.claims):
            raise ClaimError(f"{method} skipped {skipped} ResourceClaims")
        return dict(reply.claims)

    def _device(self, device: api_pb2.Device) -> PreparedDevice:
        return PreparedDevice(
            self.driver,
            device.pool_name,
            device.device_name,
            share_id=device.share_id or None,
            requests=tuple(device.request_names),
            cdi_devices=tuple(device.cdi_device_ids),
        )


class Drivers:
    """Keeps a connection to every instance, redialling in the background.

    `on_connect` is called whenever an instance becomes reachable. `on_lost(driver)` runs as a
    task while a driver has no connected instance, and is cancelled when it has one again.
    """

    def __init__(
        self,
        tasks: Tasks,
        health: HealthInfoCache | None,
        metrics: ClaimMetrics,
        on_connect: Callable[[], None],
        on_lost: Callable[[str], Coroutine[Any, Any, None]],
    ) -> None:
        self._tasks = tasks
        self._health = health
        self._metrics = metrics
        self._on_connect = on_connect
        self._on_lost = on_lost
        self._instances: dict[tuple[str, str], Instance] = {}
        self._lost: dict[str, asyncio.Task[None]] = {}

    def get(self, driver: str) -> Instance:
        """The newest instance that is connected, or else the newest."""
        newest_first = [i for i in reversed(self._instances.values()) if i.driver == driver]
        if not newest_first:
            raise ClaimError(f"DRA driver {driver} is not registered")
        return next((i for i in newest_first if i.connected), newest_first[0])

    def add(self, driver: str, endpoint: str, versions: Sequence[str]) -> None:
        if (driver, endpoint) in self._instances:
            raise KubeletKitError(
                f"endpoint {endpoint} already registered for DRA driver plugin {driver}"
            )
        version = choose_service(driver, endpoint, versions)
        instance = Instance(driver, channel(endpoint), version, self._metrics)
        self._instances[driver, endpoint] = instance
        instance.tasks.append(self._tasks.spawn(self._stay_connected(instance)))
        health_service = next((name for name in HEALTH_SERVICES if name in versions), None)
        if self._health and health_service:
            stream = self._health.follow(driver, instance.connection, health_service)
            instance.tasks.append(self._tasks.spawn(stream))
        _log.info("DRA driver %s registered at %s", driver, endpoint)
        self._review(driver)

    async def remove(self, driver: str, endpoint: str) -> None:
        instance = self._instances.pop((driver, endpoint), None)
        if instance is None:
            return
        _log.info("DRA driver %s left %s", driver, endpoint)
        for task in instance.tasks:
            task.cancel()
        if self._health:
            self._health.forget(driver)
        self._review(driver)
        await instance.connection.close()

    async def close(self) -> None:
        while self._instances:
            await self._instances.popitem()[1].connection.close()

    async def _stay_connected(self, instance: Instance) -> None:
        while True:
            state = instance.connection.get_state(try_to_connect=True)
            instance.connected = state is grpc.ChannelConnectivity.READY
            self._review(instance.driver)
            if instance.connected:
                self._on_connect()
            await instance.connection.wait_for_state_change(state)

    def _review(self, driver: str) -> None:
        if any(i.connected and i.driver == driver for i in self._instances.values()):
            if countdown := self._lost.pop(driver, None):
                countdown.cancel()
        elif driver not in self._lost:
            self._lost[driver] = self._tasks.spawn(self._on_lost(driver))
