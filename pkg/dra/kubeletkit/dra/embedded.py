"""A driver's hooks with their journal, CDI files and statuses, but no socket and no slices.

`Instance` serves one to a kubelet. A test kit can call one directly, with `MemoryApi` for a client.
"""

import contextlib
import copy
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Self, cast

from kubeletkit.core import KubeletPaths
from kubeletkit.dra import _features, _status
from kubeletkit.dra._device import Device, changed
from kubeletkit.dra._driver import Driver, check_driver
from kubeletkit.dra._inventory import Inventory
from kubeletkit.dra._journal import Journal
from kubeletkit.dra._preparer import Preparer
from kubeletkit.dra._provider import overrides
from kubeletkit.dra._status import DeviceStatus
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
        check_driver(driver)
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
        with listening(self._driver, self.statuses.update):
            lifespan = self.runner.lifespan(self._driver.lifespan)
            async with lifespan, self.statuses.running(), Tasks() as tasks:
                tasks.spawn(self.inventory.run())
                yield self


def published(device: Device, driver: str, *, keep_health: bool = False) -> Device:
    """A device as a server with every gate on has it: tainted if it is unhealthy."""
    adapted = _features.adapted(device, driver)
    return changed(adapted, healthy=device.healthy) if keep_health else adapted


def statuses(claim: Json) -> list[tuple[str, str, DeviceStatus]]:
    """The pool, name and status of each device that has an entry in the claim's status."""
    stored = _status.stored(claim)
    return [
        (pool, device, _status.from_json(each)) for (_, pool, device, _), each in stored.items()
    ]


class MemoryApi:
    """As much of an API server as embedded drivers and pools ask for.

    `slices` are those of network pools, by driver and pool. `on_status` follows each patch.
    """

    def __init__(self, on_status: Callable[[], None] = lambda: None) -> None:
        self.slices: dict[tuple[str, str], Sequence[Json]] = {}
        self._on_status = on_status
        self._objects: dict[str, Json] = {}

    def put(self, claim: Json) -> None:
        """Store `claim` itself, so that the caller sees its `status.devices` change."""
        claim["metadata"].setdefault("resourceVersion", "1")
        self._objects[_path(claim)] = claim

    def remove(self, claim: Json) -> None:
        self._objects.pop(_path(claim), None)

    async def find(self, path: str) -> Json | None:
        return copy.deepcopy(self._objects.get(path))

    async def get(self, path: str) -> Json:
        if (claim := await self.find(path)) is None:
            raise ApiError(404, f'resourceclaims "{path.rpartition("/")[2]}" not found')
        return claim

    async def patch(self, path: str, body: Json) -> Json:
        self._objects[path := path.removesuffix("/status")]["status"].update(body["status"])
        self._on_status()
        return await self.get(path)

    async def create(self, path: str, body: Json) -> Json:
        return await self.replace(f"{path}/{name(body)}", body)

    async def replace(self, path: str, body: Json) -> Json:
        self._objects[path] = body | {"metadata": body["metadata"] | {"resourceVersion": "1"}}
        return await self.get(path)

    async def delete(self, path: str, _options: Json) -> None:
        del self._objects[path]

    async def list(self, path: str, **query: str) -> Sequence[Json]:
        """A driver's slices by a field selector, or else what has the one label asked for."""
        if fields := query.get("fieldSelector"):
            driver = fields.partition(",")[0].removeprefix("spec.driver=")
            return [s for (owner, _), pool in self.slices.items() if owner == driver for s in pool]
        key, _, value = query["labelSelector"].partition("=")
        below = (obj for at, obj in self._objects.items() if at.startswith(f"{path}/"))
        return [obj for obj in below if obj["metadata"]["labels"].get(key) == value]


def _path(claim: Json) -> str:
    return url("resourceclaims", namespace(claim), name(claim), api=RESOURCE_API)
