"""One running copy of a network pool: it waits for the Lease, and works while it holds it."""

import contextlib
import hashlib
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from typing import NamedTuple

from kubeletkit.core import UsageError
from kubeletkit.dra._attacher import Attacher
from kubeletkit.dra._attachments import Attachments
from kubeletkit.dra._device import Device
from kubeletkit.dra._inventory import Inventory
from kubeletkit.dra._lease import Lease
from kubeletkit.dra._pool import NetworkPool
from kubeletkit.dra._provider import DRAIN_SECONDS, overrides
from kubeletkit.dra._publisher import Publisher
from kubeletkit.dra._slices import Pool
from kubeletkit.dra._status_writer import Update
from kubeletkit.internal.hooks.runner import HookRunner
from kubeletkit.internal.kube import Client
from kubeletkit.internal.tasks import Tasks
from kubeletkit.internal.tasks.status import Metric


class PoolInventory(Inventory):
    def read(self, devices: Iterable[Device]) -> Mapping[str, Device]:
        by_name = super().read(devices)
        for device in by_name.values():
            if device.consumes:
                raise UsageError(f"device {device.name}: a NetworkPool cannot have counter sets")
        return by_name


class _Term(NamedTuple):
    inventory: Inventory
    publisher: Publisher
    attacher: Attacher


class PoolInstance:
    def __init__(self, pool: NetworkPool, client: Client, namespace: str) -> None:
        title = f"{pool.driver}/{pool.name}"
        self.runner = HookRunner(title)
        self._hooks = pool
        self._client = client
        self._attaches = any(overrides(pool, NetworkPool, hook) for hook in ("attach", "detach"))
        self._pool = Pool(
            pool.driver,
            pool.name,
            local=False,
            labels=pool.nodes,
            binding=self._attaches,
            binds_to_node=pool.binds_to_node,
        )
        stem = f"{pool.name}.{pool.driver}"[:54].rstrip(".-")
        name = f"{stem}-{hashlib.sha256(title.encode()).hexdigest()[:8]}"
        self._lease = Lease(client, namespace, name, pool.lease_seconds)
        self._records = Attachments(client, namespace, name)
        self._counts: Counter[tuple[str, str]] = Counter()
        self._term: _Term | None = None

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with Tasks() as tasks:
            tasks.spawn(self._lease.run(self._lead))
            yield

    async def drain(self) -> None:
        if self._term:
            await self._term.attacher.drain(DRAIN_SECONDS)

    def set_status(self, update: Update) -> None:
        if self._term:
            self._term.attacher.update(update)

    def problem(self) -> str | None:
        """A copy that waits for the Lease has none."""
        problems = (part.problem for part in (self._lease, *(self._term or ())))
        return self.runner.problem() or next(filter(None, problems), None)

    def metrics(self) -> Iterator[Metric]:
        labels = {"driver": self._pool.driver, "pool": self._pool.name}
        devices = self._term.inventory.devices.values() if self._term else ()
        yield Metric(
            "kubeletkit_dra_pool_leader",
            "gauge",
            "1 if this copy holds the pool's Lease.",
            [(labels, self._lease.held)],
        )
        yield Metric(
            "kubeletkit_dra_pool_devices",
            "gauge",
            "Devices that the pool lists.",
            [
                ({**labels, "health": "healthy"}, sum(d.healthy for d in devices)),
                ({**labels, "health": "unhealthy"}, sum(not d.healthy for d in devices)),
            ],
        )
        yield Metric(
            "kubeletkit_dra_pool_claims",
            "gauge",
            "Claims that are attached, in whole or in part.",
            [(labels, len(self._term.attacher.known) if self._term else 0)],
        )
        yield Metric(
            "kubeletkit_dra_pool_operations_total",
            "counter",
            "Calls of attach and detach.",
            [
                ({**labels, "operation": operation, "result": result}, count)
                for (operation, result), count in self._counts.items()
            ],
        )
        yield from self.runner.metrics("kubeletkit_dra_pool", labels)

    async def _lead(self) -> None:
        hooks, client = self._hooks, self._client
        publisher = Publisher(client, self._pool)
        inventory = PoolInventory(hooks.devices, publisher.offer, self.runner)
        attacher = Attacher(
            hooks, self.runner, client, self._records, inventory, self._lease, self._counts
        )
        self._term = _Term(inventory, publisher, attacher)
        try:
            async with Tasks() as tasks:
                tasks.spawn(inventory.run())
                if self._attaches:
                    tasks.spawn(attacher.run())
                await publisher.run()
        finally:
            self._term = None
