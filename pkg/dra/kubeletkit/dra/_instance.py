"""One running process of a driver: its parts, and the order in which they start and stop."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Iterator

import grpc

from kubeletkit.core import KubeletPaths
from kubeletkit.dra import _socket
from kubeletkit.dra._attempts import Attempts
from kubeletkit.dra._driver import Driver
from kubeletkit.dra._locks import Locks
from kubeletkit.dra._orphans import Orphans
from kubeletkit.dra._provider import DRAIN_SECONDS
from kubeletkit.dra._publisher import Publisher
from kubeletkit.dra._services import Services
from kubeletkit.dra._slices import Pool
from kubeletkit.dra.embedded import Embedded
from kubeletkit.dra.protocol import DRA_SERVICES, HEALTH_SERVICES, PLUGIN_TYPE
from kubeletkit.internal.kube import Client
from kubeletkit.internal.model import Json, name, namespace, uid
from kubeletkit.internal.rpc import Listener, serve
from kubeletkit.internal.rpc.files import DirectoryWatch
from kubeletkit.internal.rpc.registration import Registration
from kubeletkit.internal.tasks import Backoff, Tasks
from kubeletkit.internal.tasks.status import Metric
from kubeletkit.proto.dra.v1 import api_pb2

_log = logging.getLogger(__name__)


class Instance:
    def __init__(
        self,
        driver: Driver,
        paths: KubeletPaths,
        client: Client,
        node: str,
        orphan_delay: float | None,
    ) -> None:
        core = Embedded(driver, paths, client, node, on_devices=lambda d: self._publisher.offer(d))
        self.runner = core.runner
        self.set_status = core.statuses.update
        self._name = driver.name
        self._paths = paths
        self._orphan_delay = orphan_delay
        self._work = Tasks()
        self._has_devices = core.has_devices
        self._journal = core.journal
        self._inventory = core.inventory
        self._preparer = core.preparer
        self._statuses = core.statuses
        self._publisher: Publisher = Publisher(client, Pool(driver.name, node), core.journal)
        self._attempts = Attempts(self._work, self._preparer.waits_for)
        self._orphans = Orphans(self._journal, client, paths, node, self._clean_up)
        self._services = Services(
            self._preparer, self._attempts, self._inventory, node, self._on_held
        )
        self._lock_problem: str | None = None
        self._registered = asyncio.Event()
        self._refusal: str | None = f"no kubelet has registered {self._name} yet"

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        _socket.remove_abandoned(self._paths.plugins_registry, self._name)
        # The work on claims ends last. If a hook holds it up, another instance can take over the
        # kubelet's calls and the slices meanwhile.
        async with (
            self._statuses.running(),
            self._work,
            contextlib.AsyncExitStack() as server,
            Tasks() as tasks,
        ):
            watch = server.enter_context(DirectoryWatch(self._paths.plugins_registry))
            sockets = await server.enter_async_context(contextlib.AsyncExitStack())
            tasks.spawn(self._stay_reachable(await self._listen(sockets), sockets, watch))
            tasks.spawn(self._inventory.run())
            if self._has_devices:
                tasks.spawn(self._publish())
            tasks.spawn(self._preparer.adopt())
            if self._orphan_delay is not None:
                tasks.spawn(self._orphans.run(self._orphan_delay))
            yield

    async def drain(self) -> None:
        await self._attempts.drain(DRAIN_SECONDS)

    def problem(self) -> str | None:
        """Why this instance is of no use."""
        return (
            self.runner.problem()
            or self._refusal
            or self._inventory.problem
            or self._lock_problem
            or self._publisher.problem
            or self._statuses.workers.problem
        )

    def metrics(self) -> Iterator[Metric]:
        driver = {"driver": self._name}
        devices = self._inventory.devices.values()
        yield Metric(
            "kubeletkit_dra_devices",
            "gauge",
            "Devices that the driver lists.",
            [
                ({**driver, "health": "healthy"}, sum(d.healthy for d in devices)),
                ({**driver, "health": "unhealthy"}, sum(not d.healthy for d in devices)),
            ],
        )
        yield Metric(
            "kubeletkit_dra_claims",
            "gauge",
            "Claims that are prepared on this node, in whole or in part.",
            [(driver, len(self._journal.uids()))],
        )
        yield Metric(
            "kubeletkit_dra_operations_total",
            "counter",
            "Claims that the kubelet asked to prepare or unprepare, and orphans cleaned up.",
            [
                ({**driver, "operation": operation, "result": result}, count)
                for (operation, result), count in self._attempts.counts.items()
            ],
        )
        yield from self.runner.metrics("kubeletkit_dra", driver)

    def _on_held(self, holders: set[str]) -> None:
        self._orphans.suspect(holders)
        for holder in holders:
            self._preparer.waits_for(holder)

    async def _clean_up(self, claim: Json) -> None:
        orphan = api_pb2.Claim(namespace=namespace(claim), name=name(claim), uid=uid(claim))
        await self._attempts.run(
            "cleanup", [orphan], lambda _: self._preparer.unprepare(orphan.uid, if_orphaned=True)
        )

    async def _listen(self, sockets: contextlib.AsyncExitStack) -> Listener:
        path = _socket.fresh_path(self._paths.plugins_registry, self._name)
        listener = await sockets.enter_async_context(serve(path, self._add_services))
        _log.info("%s is waiting for the kubelet at %s", self._name, path)
        return listener

    def _add_services(self, server: grpc.aio.Server) -> None:
        versions = [*DRA_SERVICES, *HEALTH_SERVICES]
        Registration(PLUGIN_TYPE, self._name, versions, on_status=self._on_status).add_to(server)
        self._services.add_to(server)

    async def _stay_reachable(
        self, listener: Listener, sockets: contextlib.AsyncExitStack, watch: DirectoryWatch
    ) -> None:
        async for _ in watch:
            if not listener.reachable:
                await sockets.aclose()
                listener = await self._listen(sockets)

    def _on_status(self, refusal: str | None) -> None:
        self._refusal = refusal and f"the kubelet refuses {self._name}: {refusal}"
        if self._refusal:
            _log.error("%s", self._refusal)
        else:
            _log.info("%s is registered with the kubelet", self._name)
            self._registered.set()

    async def _publish(self) -> None:
        # A pod that arrives before the registration waits over a minute for the kubelet's retry.
        await self._registered.wait()
        # Two versions of a driver may list different devices. Only the older publishes, so that
        # they cannot overwrite each other without end.
        locks, backoff = Locks(self._paths.plugins / self._name), Backoff(1.0, 30.0)
        async with contextlib.AsyncExitStack() as held:
            while True:
                try:
                    await held.enter_async_context(locks.shared("publish"))
                    break
                except OSError as error:  # On a full disk, claims must still be unprepared.
                    self._lock_problem = f"cannot publish ResourceSlices: {error}"
                    _log.error("%s", self._lock_problem)
                    await backoff.sleep()
                    self._lock_problem = None
            await self._publisher.run()
