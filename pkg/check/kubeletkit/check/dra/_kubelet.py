"""A kubelet that accepts every DRA driver, so that the checks can say what is wrong with it."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from kubeletkit.check.dra._api import NAMESPACE, Claim
from kubeletkit.check.host import Host
from kubeletkit.check.runner import CallFailure, Failure, answer
from kubeletkit.dra.protocol import DRA_SERVICES, HEALTH_SERVICES, PLUGIN_TYPE
from kubeletkit.internal.rpc import channel, describe
from kubeletkit.internal.rpc.watcher import PluginWatcher
from kubeletkit.internal.tasks import Tasks
from kubeletkit.proto.dra.v1 import api_pb2
from kubeletkit.proto.dra_health.v1 import api_pb2 as health_pb2

_CALL_TIMEOUT = 45.0

Answer = tuple[api_pb2.Device, ...]


@dataclass
class HealthStream:
    """Only the newest message is kept, since a driver may send without end."""

    count: int = 0
    latest: health_pb2.NodeWatchResourcesResponse | None = None
    first_received: float = 0.0
    received: float = 0.0
    longest_gap: float = 0.0
    ended: str = ""


@dataclass
class Plugin:
    """One registration. `endpoint` is as the driver gave it."""

    name: str
    endpoint: str
    versions: Sequence[str]
    path: Path
    connection: grpc.aio.Channel
    health: HealthStream | None = None

    @property
    def dra_versions(self) -> list[str]:
        """Those that a kubelet knows. It uses the first."""
        return [version for version in self.versions if version in DRA_SERVICES]

    async def call(self, method: str, claims: Sequence[Claim], version: str | None = None) -> Any:
        """The reply to NodePrepareResources or NodeUnprepareResources, unexamined."""
        request = getattr(api_pb2, f"{method}Request")(
            claims=[api_pb2.Claim(namespace=NAMESPACE, name=c.name, uid=c.uid) for c in claims]
        )
        stub = self.connection.unary_unary(
            f"/{DRA_SERVICES[version or self.dra_versions[0]]}/{method}",
            type(request).SerializeToString,
            getattr(api_pb2, f"{method}Response").FromString,
        )
        return await answer(method, stub(request, timeout=_CALL_TIMEOUT))

    async def prepare(self, claim: Claim, when: str = "") -> Answer:
        """The claim's devices, sorted. Anything that a kubelet would refuse is a Failure."""
        return (await self.prepare_all([claim], when))[0]

    async def prepare_all(self, claims: Sequence[Claim], when: str = "") -> list[Answer]:
        results = await self._results("NodePrepareResources", claims, when)
        return [tuple(sorted(result.devices, key=str)) for result in results]

    async def unprepare(self, *claims: Claim, when: str = "") -> None:
        await self._results("NodeUnprepareResources", claims, when)

    async def _results(self, method: str, claims: Sequence[Claim], when: str) -> list[Any]:
        context = f"{when}, " if when else ""
        try:
            results = (await self.call(method, claims)).claims
        except CallFailure as failure:
            raise CallFailure(f"{context}{failure}") from None
        uids = [claim.uid for claim in claims]
        if extra := sorted(set(results) - set(uids)):
            raise Failure(f"{context}{method} answered for {extra[0]!r}, which is no claim's UID")
        if len(results) < len(uids):
            raise Failure(f"{context}{method} answered for {len(results)} of {len(uids)} claims")
        for result in results.values():
            if result.error:
                raise CallFailure(f"{context}{method} failed for the claim: {result.error}")
        return [results[uid] for uid in uids]


class Kubelet:
    """`plugins` has every registration of `driver` so far, and `failure` the last that failed.

    With no `driver`, the first to register is it. `others` has the names of the rest.
    """

    def __init__(self, host: Host, driver: str | None) -> None:
        self.driver = driver
        self.plugins: list[Plugin] = []
        self.others: set[str] = set()
        self.failure = ""
        self._host = host
        self._running = contextlib.AsyncExitStack()

    async def start(self) -> None:
        self._connections = await self._running.enter_async_context(contextlib.AsyncExitStack())
        self._tasks = await self._running.enter_async_context(Tasks())
        watcher = PluginWatcher(self._host.paths, {PLUGIN_TYPE: self}, on_failure=self._failed)
        await self._running.enter_async_context(watcher)

    async def stop(self) -> None:
        await self._running.aclose()

    def validate(self, name: str, endpoint: str, versions: Sequence[str]) -> None:
        pass

    async def register(self, name: str, endpoint: str, versions: Sequence[str]) -> None:
        self.driver = name if self.driver is None else self.driver
        if name != self.driver:
            self.others.add(name)
            return
        path = self._host.outside(endpoint)
        # An endpoint elsewhere could be anybody's socket. It is reported, and never dialled.
        target = path if path.is_relative_to(self._host.paths.root) else self._host.paths.root
        connection = await self._connections.enter_async_context(channel(target))
        plugin = Plugin(name, endpoint, versions, path, connection)
        if service := next((each for each in HEALTH_SERVICES if each in versions), None):
            plugin.health = HealthStream()
            self._tasks.spawn(self._follow(connection, service, plugin.health))
        self.plugins.append(plugin)
        self._host.changed.set()

    async def deregister(self, name: str, endpoint: str) -> None:
        self._host.changed.set()

    def _failed(self, socket: Path, cause: str) -> None:
        self.failure = f"{socket.name}: {cause}"
        self._host.changed.set()

    async def _follow(self, connection: grpc.aio.Channel, service: str, seen: HealthStream) -> None:
        watch = connection.unary_stream(
            f"/{service}/NodeWatchResources",
            health_pb2.NodeWatchResourcesRequest.SerializeToString,
            health_pb2.NodeWatchResourcesResponse.FromString,
        )
        try:
            async for message in watch(health_pb2.NodeWatchResourcesRequest(), wait_for_ready=True):
                if message is None:
                    seen.ended = "it sent something that is not a valid message"
                    break
                now = time.monotonic()
                seen.longest_gap = max(seen.longest_gap, now - (seen.received or now))
                seen.count, seen.latest, seen.received = seen.count + 1, message, now
                seen.first_received = seen.first_received or seen.received
                self._host.changed.set()
        except grpc.aio.AioRpcError as error:
            seen.ended = describe(error)
        seen.ended = seen.ended or "NodeWatchResources returned"
        self._host.changed.set()
