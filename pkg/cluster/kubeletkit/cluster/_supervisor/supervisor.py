"""Brings a cluster's processes in line with its plan.

`start` compares the plan with what runs, stops what differs, and gives each missing component a
worker. All workers begin at once, and each waits for its own conditions. A node's components run
in its sandbox, which lasts until the node is powered off. The API server reaches nodes, pods and
the PodGroup layer only through the egress relay, which asks `_dial` for each connection.
kube-proxy and CoreDNS are in the plan from the start, but get workers only on demand.
"""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import AsyncIterator, Collection

from kubeletkit.cluster import _cgroups
from kubeletkit.cluster._components.component import API_READY, Component
from kubeletkit.cluster._components.network import DNS, PROXY
from kubeletkit.cluster._components.node import Node
from kubeletkit.cluster._components.nodes import node_named, nodes
from kubeletkit.cluster._components.plan import plan
from kubeletkit.cluster._errors import ClusterError
from kubeletkit.cluster._options import ClusterOptions, of_node
from kubeletkit.cluster._status import ClusterStatus, ComponentStatus
from kubeletkit.cluster._supervisor import conditions
from kubeletkit.cluster._supervisor.host_ports import HostPorts
from kubeletkit.cluster._supervisor.network import Network, is_service
from kubeletkit.cluster._supervisor.sandbox import Sandbox
from kubeletkit.cluster._supervisor.services import Services, lacking
from kubeletkit.cluster._supervisor.worker import Worker
from kubeletkit.cluster.record import Setup
from kubeletkit.internal import relay
from kubeletkit.internal.cgroups import CgroupError
from kubeletkit.internal.linux.processes import Supervised
from kubeletkit.internal.tasks import Tasks

_log = logging.getLogger(__name__)


class Supervisor:
    """Owns every process of one cluster. Call one method that changes it at a time."""

    def __init__(self, setup: Setup, lock: int) -> None:
        self.setup = setup
        self._lock = lock
        self._workers: dict[str, Worker] = {}
        self._sandboxes: dict[str, Sandbox] = {}
        self._links: dict[str, asyncio.Task[str | None]] = {}
        self._demands: set[str] = set()
        self._network = Network(setup, lambda: self._demand(DNS))
        self._services = Services(setup, lambda: self._demand(PROXY))
        self._watching = False

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Leaving the block kills everything: the cluster's state is about to be deleted."""
        listener = relay.unix_listener(self.setup.folder.egress_socket)
        async with relay.serve(listener, relay.tunnel(self._dial)):
            try:
                async with Tasks() as self._tasks:
                    yield
            finally:
                await self._network.close()
                await self.stop(list(self._workers), kill=True)
                await asyncio.gather(*(each.close() for each in self._sandboxes.values()))

    async def start(self) -> None:
        """Starts what is not running, restarts what is out of date, and awaits their readiness."""
        wanted = plan(self.setup)
        await self.stop([n for n, each in self._workers.items() if each.component != wanted.get(n)])
        await self.stop([n for n, c in wanted.items() if c.follows not in (None, *self._workers)])
        for node in nodes(self.setup):
            if node.name not in self._sandboxes:
                await self._power_on(node)
        started = []
        for name, component in wanted.items():
            if name not in self._workers and not component.demand:
                self._workers[name] = Worker(self.setup, component, self._spawn)
                started.append(self._workers[name])
        self._start_demanded()
        try:
            await self._until_ready(started)
        except ClusterError:
            await self.stop([worker.component.name for worker in started], kill=True)
            raise
        for worker in started:
            worker.restart_on_exit = True
        if self._sandboxes and not self._watching:
            self._watching = True
            self._tasks.spawn(self._services.run())
            self._tasks.spawn(HostPorts(self.setup, self._network.namespaces).run())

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
            try:
                await self.start()
            except ClusterError as second:
                raise ClusterError(f"{error}\nBack on the old settings, {second}") from None
            raise ClusterError(f"the cluster keeps its old settings, since {error}") from None
        self.setup.folder.write(self.setup.to_json())

    async def stop(self, names: Collection[str], *, kill: bool = False) -> None:
        """Stops components until the next `start`."""
        workers = [self._workers[name] for name in names if name in self._workers]
        await asyncio.gather(*(worker.stop(kill=kill) for worker in workers))
        for worker in workers:
            del self._workers[worker.component.name]

    async def power_off(self, name: str) -> None:
        """Does to a node what a power cut does: its processes end, and /run is lost."""
        node = node_named(self.setup, name)
        if link := self._links.get(name):
            await link
        await self._network.remove(node)
        components = [worker.component for worker in self._workers.values()]
        await self.stop([c.name for c in components if name in (c.on_node, c.network)], kill=True)
        if sandbox := self._sandboxes.pop(name, None):
            await sandbox.close()
        node.folder.empty_cdi()

    def pids(self) -> dict[str, int]:
        processes = {name: worker.process for name, worker in self._workers.items()}
        return {name: each.pid for name, each in processes.items() if each and each.running}

    async def status(self) -> ClusterStatus:
        pids, restarts = self.pids(), {name: each.restarts for name, each in self._workers.items()}
        components = [
            ComponentStatus(name, pids.get(name), restarts.get(name, 0))
            for name, component in plan(self.setup).items()
            if component.demand in (None, *self._demands)
        ]
        api_ready = await conditions.holds(self.setup, API_READY)
        ready = [
            node.named("node") in pids and await conditions.holds(self.setup, node.ready)
            for node in nodes(self.setup)
        ]
        return ClusterStatus(True, api_ready, bool(ready) and all(ready), tuple(components))

    async def _until_ready(self, workers: list[Worker]) -> None:
        timeout = self.setup.options.timeout
        try:
            async with asyncio.timeout(timeout), Tasks() as tasks:
                for check in [tasks.spawn(worker.ready()) for worker in workers]:
                    await asyncio.wait([check])
        except TimeoutError:
            cause = next(filter(None, (worker.waiting_for() for worker in workers)), "")
            raise ClusterError(f"the cluster was not ready after {timeout:g} s: {cause}") from None
        for worker in workers:
            worker.raise_if_failed()

    def _demand(self, what: str) -> None:
        if what not in self._demands:
            self._demands.add(what)
            self._start_demanded()

    def _start_demanded(self) -> None:
        for name, component in plan(self.setup).items():
            wanted = component.demand in self._demands and name not in self._workers
            if wanted and component.network in self._network.namespaces:
                on_exit = self._services.warn if component.demand == PROXY else None
                self._workers[name] = Worker(self.setup, component, self._spawn, on_exit)
                self._workers[name].restart_on_exit = True

    async def _power_on(self, node: Node) -> None:
        namespace = await self._network.add(node)
        try:
            self._sandboxes[node.name] = Sandbox(self.setup, node, self._lock, namespace)
        except (OSError, CgroupError) as error:
            _cgroups.remove(node.cgroups)
            await self._network.remove(node)
            raise ClusterError(f"cannot create the node's cgroups: {error}") from None
        self._links[node.name] = self._tasks.spawn(self._link(node))

    async def _link(self, node: Node) -> str | None:
        """Returns why that failed, if it did."""
        try:
            await self._network.link(node)
        except ClusterError as error:
            _log.warning("%s", error)
            return str(error)
        return None

    async def _spawn(self, component: Component) -> Supervised:
        log, directory = self.setup.folder.log(component.name), component.directory
        if node := component.on_node:
            alone = self.setup.options.nodes == 1
            if not alone and (failure := await asyncio.shield(self._links[node])):
                raise ClusterError(failure)
            machine = of_node(self.setup.options, node).machine
            return await self._sandboxes[node].spawn(
                component.command, log=log, directory=directory, machine=machine
            )
        namespace = None
        if network := component.network:
            if network not in self._network.namespaces:
                raise ClusterError(f"{network} is powered off")
            namespace = self._network.namespaces[network].descriptor
        return Supervised.start(
            component.command,
            log=log,
            directory=directory,
            inherit=(self._lock,),
            namespace=namespace,
        )

    async def _dial(self, host: str, port: int) -> relay.Streams:
        """Connects the API server to an extension or to the cluster's network, and nothing else."""
        # The API server will not proxy to loopback, which is where a built-in node listens.
        for node in nodes(self.setup):
            if (host, port) == (node.address, node.port(self.setup)) and not node.own_network:
                host = "127.0.0.1"
        if host in ("localhost", "127.0.0.1") and port in self.setup.ports.values():
            return await asyncio.open_connection("127.0.0.1", port)
        if is_service(host) and PROXY not in self._demands and (cause := lacking(self.setup)):
            raise ClusterError(cause)
        return await self._network.connect(host, port)
