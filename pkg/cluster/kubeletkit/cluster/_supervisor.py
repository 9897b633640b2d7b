"""Brings a cluster's processes in line with its plan."""

import asyncio
import contextlib
import dataclasses
import ipaddress
from collections.abc import AsyncIterator, Collection

from kubeletkit.cluster import _cgroups, _conditions
from kubeletkit.cluster._component import (
    API_READY,
    NODE_IP,
    NODE_READY,
    SERVICE_IP,
    Component,
    Setup,
)
from kubeletkit.cluster._errors import ClusterError
from kubeletkit.cluster._keeper import Keeper
from kubeletkit.cluster._options import ClusterOptions
from kubeletkit.cluster._plan import plan
from kubeletkit.cluster._sandbox import Sandbox
from kubeletkit.cluster._status import ClusterStatus, ComponentStatus
from kubeletkit.internal import relay
from kubeletkit.internal.cgroups import CgroupError
from kubeletkit.internal.linux.processes import Supervised
from kubeletkit.internal.tasks import Tasks


class Supervisor:
    """Owns every process of one cluster. Call one method that changes it at a time."""

    def __init__(self, setup: Setup, lock: int) -> None:
        self.setup = setup
        self._lock = lock
        self._keepers: dict[str, Keeper] = {}
        self._sandbox: Sandbox | None = None
        self._boot = contextlib.AsyncExitStack()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Leaving the block kills everything: the cluster's state is about to be deleted."""
        listener = relay.unix_listener(self.setup.folder.egress_socket)
        async with relay.serve(listener, relay.tunnel(self._dial)):
            try:
                yield
            finally:
                await self.stop(list(self._keepers), kill=True)
                await self._boot.aclose()

    async def start(self) -> None:
        """Starts what is not running, restarts what is out of date, and awaits their readiness."""
        wanted = plan(self.setup)
        await self.stop([n for n, kept in self._keepers.items() if kept.component != wanted.get(n)])
        if self.setup.options.node and not self._sandbox:
            await self._power_on()
        started = []
        for name, component in wanted.items():
            if name not in self._keepers:
                self._keepers[name] = Keeper(self.setup, component, self._spawn)
                started.append(self._keepers[name])
        try:
            await self._until_ready(started)
        except ClusterError:
            await self.stop([keeper.component.name for keeper in started], kill=True)
            raise
        for keeper in started:
            keeper.prove()

    async def configure(self, options: ClusterOptions) -> None:
        """Runs the cluster with other options. If it cannot, goes back to the old ones."""
        before = self.setup
        self.setup = dataclasses.replace(before, options=options)
        try:
            await self.start()
        except ClusterError as error:
            if self.setup == before:
                raise
            self.setup = before
            await self.start()
            raise ClusterError(f"the cluster keeps its old settings, since {error}") from None
        self.setup.folder.write(self.setup.to_json())

    async def stop(self, names: Collection[str], *, kill: bool = False) -> None:
        """Stops components until the next `start`."""
        keepers = [self._keepers[name] for name in names if name in self._keepers]
        await asyncio.gather(*(keeper.stop(kill=kill) for keeper in keepers))
        for keeper in keepers:
            del self._keepers[keeper.component.name]

    async def power_off(self) -> None:
        """Does to the node what a power cut does: its processes end, and /run is lost."""
        await self.stop(
            [n for n, kept in self._keepers.items() if kept.component.on_node], kill=True
        )
        await self._boot.aclose()
        self.setup.folder.empty_cdi()

    def pids(self) -> dict[str, int]:
        processes = {name: keeper.process for name, keeper in self._keepers.items()}
        return {name: each.pid for name, each in processes.items() if each and each.running}

    async def status(self) -> ClusterStatus:
        pids, restarts = self.pids(), {name: kept.restarts for name, kept in self._keepers.items()}
        components = [
            ComponentStatus(name, pids.get(name), restarts.get(name, 0))
            for name in plan(self.setup)
        ]
        api_ready = await _conditions.holds(self.setup, API_READY)
        node_ready = "node" in pids and await _conditions.holds(self.setup, NODE_READY)
        return ClusterStatus(True, api_ready, node_ready, tuple(components))

    async def _until_ready(self, keepers: list[Keeper]) -> None:
        timeout = self.setup.options.timeout
        try:
            async with asyncio.timeout(timeout), Tasks() as tasks:
                for check in [tasks.spawn(keeper.ready()) for keeper in keepers]:
                    await asyncio.wait([check])
        except TimeoutError:
            delay = next(filter(None, (keeper.delay() for keeper in keepers)), "")
            raise ClusterError(f"the cluster was not ready after {timeout:g} s: {delay}") from None
        for keeper in keepers:
            keeper.raise_if_failed()

    async def _power_on(self) -> None:
        try:
            self._sandbox = sandbox = Sandbox(self.setup, self._lock)
        except (OSError, CgroupError) as error:
            _cgroups.remove(self.setup.cgroups)
            raise ClusterError(f"cannot create the node's cgroups: {error}") from None
        self._boot.push_async_callback(self._close_sandbox, sandbox)
        if self.setup.options.node == "kubelet":
            port = self.setup.ports["apiserver"]
            for address in (("127.0.0.1", port), (SERVICE_IP, 443)):
                listener = await sandbox.new_socket()
                listener.bind(address)
                await self._boot.enter_async_context(relay.serve(listener, relay.forward(port)))

    async def _close_sandbox(self, sandbox: Sandbox) -> None:
        self._sandbox = None
        await sandbox.close()

    async def _spawn(self, component: Component) -> Supervised:
        log, directory = self.setup.folder.log(component.name), component.directory
        if not component.on_node:
            return Supervised.start(
                component.command, log=log, directory=directory, inherit=(self._lock,)
            )
        assert self._sandbox
        return await self._sandbox.spawn(component.command, log=log, directory=directory)

    async def _dial(self, host: str, port: int) -> relay.Streams:
        """Connects the API server to the node, a pod or an extension, and to nothing else."""
        if host == NODE_IP and port == self.setup.ports["node"]:
            host = NODE_IP if self.setup.options.node == "kubelet" else "127.0.0.1"
        if host in ("localhost", "127.0.0.1") and port in self.setup.ports.values():
            return await asyncio.open_connection("127.0.0.1", port)
        if self.setup.options.node != "kubelet" or not self._sandbox or not _is_address(host):
            raise ClusterError(f"this cluster has no route to {host}:{port}")
        connection = await self._sandbox.new_socket()
        try:
            await asyncio.get_running_loop().sock_connect(connection, (host, port))
        except BaseException:
            connection.close()
            raise
        return await asyncio.open_connection(sock=connection)


def _is_address(host: str) -> bool:
    try:
        ipaddress.IPv4Address(host)
    except ValueError:
        return False
    return True
