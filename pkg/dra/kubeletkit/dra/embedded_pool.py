"""A network pool's hooks with their records and statuses, but no Lease and no watch.

It is for a test kit, which plays the scheduler and says when a claim has changed.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from types import SimpleNamespace
from typing import Self, cast

from kubeletkit.dra import _slices
from kubeletkit.dra._attacher import Attacher
from kubeletkit.dra._attachments import Attachments
from kubeletkit.dra._device import Device
from kubeletkit.dra._lease import Lease
from kubeletkit.dra._pool import NetworkPool
from kubeletkit.dra._pool_instance import PoolInventory
from kubeletkit.dra._provider import overrides
from kubeletkit.dra._serving import check_pool
from kubeletkit.dra._status_writer import listening
from kubeletkit.dra.embedded import MemoryApi, published
from kubeletkit.internal.hooks.runner import HookRunner
from kubeletkit.internal.kube import Client
from kubeletkit.internal.model import Json, uid
from kubeletkit.internal.tasks import Tasks


class EmbeddedPool:
    """`on_devices` gets each new list. `binding` is what a result for one of its devices has."""

    def __init__(
        self, pool: NetworkPool, api: MemoryApi, on_devices: Callable[[Sequence[Device]], None]
    ) -> None:
        check_pool(pool)
        client, title = cast(Client, api), f"{pool.driver}/{pool.name}"
        attaches = any(overrides(pool, NetworkPool, hook) for hook in ("attach", "detach"))
        self.binding = _slices.BINDING if attaches else {}
        self._pool = pool
        self._api = api
        self._on_devices = on_devices
        self._runner = HookRunner(title)
        self.inventory = PoolInventory(pool.devices, self._publish, self._runner)
        records = Attachments(client, pool.driver, pool.name)
        lease = cast(Lease, SimpleNamespace(held=True))
        self._attacher = _OnDemand(
            pool, self._runner, client, records, self.inventory, lease, Counter()
        )
        self.settle = self._attacher.settle

    @contextlib.asynccontextmanager
    async def alone(self) -> AsyncIterator[Self]:
        """Run the pool, `lifespan` included. It first detaches what went while it was down."""
        with listening(self._pool, self._attacher.update):
            async with self._runner.lifespan(self._pool.lifespan), Tasks() as tasks:
                tasks.spawn(self.inventory.run())
                async with self._attacher.opened():
                    yield self

    def _publish(self, devices: Sequence[Device]) -> None:
        driver, name = self._pool.driver, self._pool.name
        contents = _slices.contents([published(device, driver) for device in devices])
        self._api.slices[driver, name] = [
            {"spec": {"pool": {"name": name, "generation": 1}, **each}} for each in contents
        ]
        self._on_devices(devices)


class _OnDemand(Attacher):
    """Takes a step when it is asked to, so that a failure goes to the caller."""

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        # `set_status` takes steps too, and two for one claim must not overlap.
        self._turns = asyncio.Semaphore(1)
        recorded = await self._recover()
        async with self._tasks:
            self._open = True
            try:
                for claim_uid in recorded:
                    await self._step(claim_uid)
                yield
            finally:
                self._open = False

    async def settle(self, claim: Json) -> None:
        """Attach or detach, as the claim's state in the API calls for."""
        self._claims.objects[uid(claim)] = claim
        await self._step(uid(claim))
