"""A driver's hooks with their journal, CDI files and statuses, but no socket and no slices.

`Instance` serves one to a kubelet. A test kit can call one directly, with `MemoryApi` for a client.
"""

import contextlib
import copy
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Self, cast

from kubeletkit.core import KubeletPaths
from kubeletkit.dra import _features, _slices
from kubeletkit.dra._device import Device
from kubeletkit.dra._driver import Driver, check_driver
from kubeletkit.dra._inventory import Inventory
from kubeletkit.dra._journal import Journal
from kubeletkit.dra._preparer import Preparer
from kubeletkit.dra._provider import overrides
from kubeletkit.dra._status_writer import StatusWriter, listening
from kubeletkit.dra.protocol import RESOURCE_API
from kubeletkit.internal.hooks.runner import HookRunner
from kubeletkit.internal.kube import ApiError, Client, url
from kubeletkit.internal.model import Json, name, namespace
from kubeletkit.internal.tasks import Tasks


class Embedded:
    """`on_devices` gets each new list. A `boot` other than the last makes a reboot of a restart."""

    def __init__(
        self,
        driver: Driver,
        paths: KubeletPaths,
        client: "Client | MemoryApi",
        node: str,
        *,
        on_devices: Callable[[Sequence[Device]], None] = lambda _: None,
        boot: str | None = None,
    ) -> None:
        api = cast(Client, client)
        self.has_devices = overrides(driver, Driver, "devices")
        self.runner = HookRunner(driver.name)
        self.journal = Journal(paths.plugins / driver.name / "claims", driver.name)
        hook = driver.devices if self.has_devices else list
        self.inventory = Inventory(hook, on_devices, self.runner)
        self.statuses = StatusWriter(
            api, self.journal, driver.name, node, lambda *args: self.preparer.amend(*args)
        )
        self.preparer: Preparer = Preparer(
            driver, self.runner, self.journal, paths, api, node, self.inventory, self.statuses, boot
        )
        self._driver = driver

    @contextlib.asynccontextmanager
    async def alone(self) -> AsyncIterator[Self]:
        """Run the driver, `lifespan` included, for a caller that plays the kubelet."""
        check_driver(self._driver)
        with listening(self._driver, self.statuses.update):
            lifespan = self.runner.lifespan(self._driver.lifespan)
            async with lifespan, self.statuses.running(), Tasks() as tasks:
                tasks.spawn(self.inventory.run())
                yield self

    async def published(self) -> list[Json]:
        """The devices as a server with every gate on would have them in its slices."""
        listed = (await self.inventory.current()).values()
        contents = _slices.contents([_features.adapted(d, self._driver.name) for d in listed])
        return [device for content in contents for device in content.get("devices", ())]


class MemoryApi:
    """As much of an API server as `Embedded` asks for. `slices` are those of network pools."""

    def __init__(self) -> None:
        self.slices: list[Json] = []
        self._claims: dict[str, Json] = {}

    def put(self, claim: Json) -> None:
        """Store `claim` itself, so that the caller sees its `status.devices` change."""
        claim["metadata"].setdefault("resourceVersion", "1")
        path = url("resourceclaims", namespace(claim), name(claim), api=RESOURCE_API)
        self._claims[path] = claim

    async def find(self, path: str) -> Json | None:
        return copy.deepcopy(self._claims.get(path))

    async def get(self, path: str) -> Json:
        if (claim := await self.find(path)) is None:
            raise ApiError(404, f'resourceclaims "{path.rpartition("/")[2]}" not found')
        return claim

    async def patch(self, path: str, body: Json) -> Json:
        self._claims[path := path.removesuffix("/status")]["status"].update(body["status"])
        return await self.get(path)

    async def list(self, path: str, **_: object) -> Sequence[Json]:
        return self.slices
