"""Brings a cluster's processes in line with its plan.

`start` compares the plan with what runs, stops what differs, and gives each missing component a
worker. All workers begin at once, and each waits for its own conditions. A node's components run
in its sandbox, which lasts until the node is powered off. The API server reaches nodes, pods and
the PodGroup layer only through the egress relay, which asks `_dial` for each connection.
"""

import asyncio
import contextlib
import dataclasses
import ipaddress
from collections.abc import AsyncIterator, Collection

from kubeletkit.cluster import _cgroups
from kubeletkit.cluster._components.component import API_READY, SERVICE_IP, Component
from kubeletkit.cluster._components.node import Node
from kubeletkit.cluster._components.nodes import node_named, nodes
from kubeletkit.cluster._components.plan import plan
from kubeletkit.cluster._errors import ClusterError
from kubeletkit.cluster._options import ClusterOptions
from kubeletkit.cluster._status import ClusterStatus, ComponentStatus
from kubeletkit.cluster._supervisor import conditions
from kubeletkit.cluster._supervisor.sandbox import Sandbox
from kubeletkit.cluster._supervisor.worker import Worker
from kubeletkit.cluster.record import Setup
from kubeletkit.internal import relay
from kubeletkit.internal.cgroups import CgroupError
from kubeletkit.internal.linux.processes import Supervised
from kubeletkit.internal.tasks import Tasks


class Supervisor:
    """Owns every process of one cluster. Call one method that changes it at a time."""

    def __init__(self, setup: Setup, lock: int) -> None:
        self.setup = setup
        self._lock = lock
        self._workers: dict[str, Worker] = {}
        self._sandboxes: dict[str, Sandbox] = {}

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Leaving the block kills everything: the cluster's state is about to be deleted."""
        listener = relay.unix_listener(self.setup.folder.egress_socket)
        async with relay.serve(listener, relay.tunnel(self._dial)):
            try:
                yield
            finally:
                await self.stop(list(self._workers), kill=True)
                await asyncio.gather(*(each.close() for each in self._sandboxes.values()))

    async def start(self) -> None:
        """Starts what is not running, restarts what is out of date, and awaits their readiness."""
        wanted = plan(self.setup)
        await self.stop([n for n, each in self._workers.items() if each.component != wanted.get(n)])
        for node in nodes(self.setup):
            if node.name not in self._sandboxes:
                await self._power_on(node)
        started = []
        for name, component in wanted.items():
            if name not in self._workers:
                self._workers[name] = Worker(self.setup, component, self._spawn)
                started.append(self._workers[name])
        try:
            await self._until_ready(started)
        except ClusterError:
            await self.stop([worker.component.name for worker in started], kill=True)
            raise
        for worker in started:
            worker.restart_on_exit = True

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
        workers = [self._workers[name] for name in names if name in self._workers]
        await asyncio.gather(*(worker.stop(kill=kill) for worker in workers))
        for worker in workers:
            del self._workers[worker.component.name]

    async def power_off(self, node: str) -> None:
        """Does to a node what a power cut does: its processes end, and /run is lost."""
        its = [name for name, each in self._workers.items() if each.component.on_node == node]
        await self.stop(its, kill=True)
        if sandbox := self._sandboxes.pop(node, None):
            await sandbox.close()
        node_named(self.setup, node).folder.empty_cdi()

    def pids(self) -> dict[str, int]:
        processes = {name: worker.process for name, worker in self._workers.items()}
        return {name: each.pid for name, each in processes.items() if each and each.running}

    async def status(self) -> ClusterStatus:
        pids, restarts = self.pids(), {name: each.restarts for name, each in self._workers.items()}
        components = [
            ComponentStatus(name, pids.get(name), restarts.get(name, 0))
            for name in plan(self.setup)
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

    async def _power_on(self, node: Node) -> None:
        try:
            self._sandboxes[node.name] = sandbox = Sandbox(self.setup, node, self._lock)
        except (OSError, CgroupError) as error:
            _cgroups.remove(node.cgroups)
            raise ClusterError(f"cannot create the node's cgroups: {error}") from None
        if node.own_network:
            port = self.setup.ports["apiserver"]
            for address in (("127.0.0.1", port), (SERVICE_IP, 443)):
                await sandbox.forward(address, port)

    async def _spawn(self, component: Component) -> Supervised:
        log, directory = self.setup.folder.log(component.name), component.directory
        if not component.on_node:
            return Supervised.start(
                component.command, log=log, directory=directory, inherit=(self._lock,)
            )
        sandbox = self._sandboxes[component.on_node]
        return await sandbox.spawn(component.command, log=log, directory=directory)

    async def _dial(self, host: str, port: int) -> relay.Streams:
        """Connects the API server to the node, a pod or an extension, and to nothing else."""
        for node in nodes(self.setup):
            if (host, port) == (node.address, node.port) and not node.own_network:
                host = "127.0.0.1"
        if host in ("localhost", "127.0.0.1") and port in self.setup.ports.values():
            return await asyncio.open_connection("127.0.0.1", port)
        for sandbox in self._sandboxes.values():
            if sandbox.node.own_network and _is_address(host):
                return await sandbox.connect(host, port)
        raise ClusterError(f"this cluster has no route to {host}:{port}")


def _is_address(host: str) -> bool:
    try:
        ipaddress.IPv4Address(host)
    except ValueError:
        return False
    return True
