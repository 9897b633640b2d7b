"""DRA drivers and network pools in process, with the parts of the scheduler and the kubelet played.

The hooks run inside the library's own journal, locks and CDI files. Only the transport is left out:
there is no socket, and the API server is a dict.
"""

import asyncio
import contextlib
import contextvars
import itertools
import json
import shutil
import uuid
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from kubeletkit.core import KubeletKitError, KubeletPaths, UsageError
from kubeletkit.dra import Device, Driver, NetworkPool
from kubeletkit.dra.embedded import Embedded, MemoryApi, published
from kubeletkit.dra.embedded_pool import EmbeddedPool
from kubeletkit.dra.names import check_subdomain
from kubeletkit.dra.protocol import RESOURCE_API
from kubeletkit.internal.hooks.feed import unhealthy
from kubeletkit.internal.model import Json
from kubeletkit.testing import _scheduler
from kubeletkit.testing._claims import NODE, AllocatedClaim, Request, key_of
from kubeletkit.testing._scheduler import Share

T = TypeVar("T")
Provider = Driver | NetworkPool
Config = Mapping[str, Any] | None

_NAMESPACE = "default"


@dataclass
class _Running:
    provider: Provider
    core: Embedded | EmbeddedPool
    life: contextlib.AsyncExitStack
    context: contextvars.Context
    """Has the variables that `lifespan` set, which the other hooks must see."""


class Drivers:
    """`on_change` is called at each new list and status. `timeout` gives the seconds for a hook."""

    def __init__(
        self, paths: KubeletPaths, on_change: Callable[[], None], timeout: Callable[[], float]
    ) -> None:
        self._paths = paths
        self._on_change = on_change
        self._timeout = timeout
        self._api = MemoryApi(on_change)
        self._running: dict[tuple[str, str], _Running] = {}  # by driver and pool
        self._claims: dict[AllocatedClaim, list[Share]] = {}
        self._failed: dict[tuple[str, str], str] = {}  # messages, by driver and device
        self._calls: set[asyncio.Task[Any]] = set()
        self._numbers = itertools.count(1)
        self._boot = 1

    async def close(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._let_calls_end)
            for running in self._running.values():
                stack.push_async_callback(self.stop, running.provider)

    def knows(self, driver: str) -> bool:
        return any(name == driver for name, _ in self._running)

    async def start(self, provider: Provider) -> None:
        core: Embedded | EmbeddedPool
        if isinstance(provider, NetworkPool):
            core = EmbeddedPool(provider, self._api, self._listed)
        else:
            core = Embedded(
                provider,
                self._paths,
                self._api,
                NODE,
                on_devices=self._listed,
                boot=str(self._boot),
            )
        if (key := _key(provider)) in self._running:
            raise UsageError(f"{_title(key)} is running already; see restart_driver")

        async def enter() -> _Running:
            async with contextlib.AsyncExitStack() as life:
                await life.enter_async_context(core.alone())
                await core.inventory.current()
                if core.inventory.problem:
                    raise KubeletKitError(f"{_title(key)}: {core.inventory.problem}")
                return _Running(provider, core, life.pop_all(), contextvars.copy_context())

        self._running[key] = await self._call(f"{_title(key)} has listed no devices", enter())
        self._on_change()

    async def stop(self, provider: Provider) -> None:
        key = next((key for key, r in self._running.items() if r.provider is provider), None)
        if key is None:
            raise UsageError(f"this {type(provider).__name__} is not running")
        running = self._running.pop(key)
        await self._call(f"{_title(key)} has not stopped", running.life.aclose(), running)

    async def replace(self, successor: Provider) -> None:
        await self.stop(self._get(_key(successor)).provider)
        await self.start(successor)
        await self.prepare_again()

    async def reboot(self, successors: Sequence[Driver]) -> None:
        local = {key: r.provider for key, r in self._running.items() if key[1] == NODE}
        for key in map(_key, successors):
            if key not in local:
                raise UsageError(f"{_title(key)} is not a driver that runs on this node")
        for driver in local.values():
            await self.stop(driver)
        self._boot += 1
        shutil.rmtree(self._paths.cdi, ignore_errors=True)  # It is in /run.
        for driver in (local | {_key(each): each for each in successors}).values():
            await self.start(driver)

    async def prepare_again(self) -> None:
        """As a kubelet does when it starts."""
        for claim in list(self._claims):
            if claim._prepared is not None and (claim.driver, NODE) in self._running:
                await self._prepare(claim)

    def devices(self, driver: str) -> dict[str, Device]:
        if not self.knows(driver):
            self._get((driver, NODE))
        found = {}
        for (name, pool), running in self._running.items():
            for device in running.core.inventory.devices.values() if name == driver else ():
                if (driver, key := key_of(pool, device.name)) in self._failed:
                    device = unhealthy(device, message=self._failed[driver, key])
                found[key] = published(device, driver, keep_health=True)
        return found

    def set_fault(self, driver: str, key: str, message: str | None) -> None:
        _scheduler.find(key, self.devices(driver))
        if message is not None:
            self._failed[driver, key] = message
        elif self._failed.pop((driver, key), None) is None:
            raise UsageError(f"fail_device has not failed {key}")
        self._on_change()

    async def claim(
        self,
        driver: str,
        requests: Sequence[Request],
        config: Config,
        class_config: Config,
        name: str | None,
        *,
        prepare: bool,
    ) -> AllocatedClaim:
        """Allocate, attach and perhaps prepare. A failure is undone, as if its pod were deleted."""
        if prepare:
            self._get((driver, NODE))
        claim = self._allocate(driver, requests, config, class_config, name)
        try:
            if not prepare and any(share.pool == NODE for share in self._claims[claim]):
                raise UsageError("only the devices of a NetworkPool are attached; use prepare")
            await self._settle_pools(claim)
            if prepare:
                claim._prepared = []
                await self._prepare(claim)
        except Exception as error:
            if not isinstance(error, TimeoutError):  # Else the hook may be running still.
                with contextlib.suppress(KubeletKitError):  # It is in the log.
                    await self.release(claim)
            self._claims.pop(claim, None)
            raise
        return claim

    async def release(self, claim: AllocatedClaim) -> None:
        if claim not in self._claims:
            raise UsageError(f"{claim!r:.80} is not a claim that is prepared or attached")
        if claim._prepared is not None:
            running, core = self._driver(claim.driver)
            await self._call(
                "unprepare() has not ended", core.preparer.unprepare(claim.uid), running
            )
            claim._prepared = None
            await core.statuses.workers.drain(self._timeout())
        self._api.remove(claim.raw)
        claim.raw["status"] = {}
        await self._settle_pools(claim)
        del self._claims[claim]

    def _allocate(
        self,
        driver: str,
        requests: Sequence[Request],
        config: Config,
        class_config: Config,
        name: str | None,
    ) -> AllocatedClaim:
        name = name or f"claim-{next(self._numbers)}"
        check_subdomain("the claim's name", name)
        if any(claim.name == name for claim in self._claims):
            raise UsageError(f"there is a claim named {name} already")
        if len({request.name.partition("/")[0] for request in requests}) < len(requests):
            raise UsageError("each request of a claim needs a name of its own")
        held = (
            s for other, shares in self._claims.items() if other.driver == driver for s in shares
        )
        shares = _scheduler.allocate(name, requests, self.devices(driver), held)
        results, on_node = [], False
        for share in shares:
            results.append(share.result(driver))
            running = self._running[driver, share.pool]
            on_node |= getattr(running.provider, "binds_to_node", True)
            if isinstance(running.core, EmbeddedPool):
                results[-1] |= running.core.binding
        entries = [
            *_entries(driver, "FromClass", class_config),
            *_entries(driver, "FromClaim", config),
            *(e for r in requests for e in _entries(driver, "FromClaim", r.config, r.name)),
        ]
        allocation: Json = {"devices": {"results": results, "config": entries}}
        if on_node:
            field = {"key": "metadata.name", "operator": "In", "values": [NODE]}
            allocation["nodeSelector"] = {"nodeSelectorTerms": [{"matchFields": [field]}]}
        pod = {"resource": "pods", "name": f"{name}-pod", "uid": str(uuid.uuid4())}
        raw = {
            "apiVersion": RESOURCE_API,
            "kind": "ResourceClaim",
            "metadata": {"namespace": _NAMESPACE, "name": name, "uid": str(uuid.uuid4())},
            "spec": {"devices": {"requests": [_spec(driver, request) for request in requests]}},
            "status": {"allocation": allocation, "reservedFor": [pod]},
        }
        self._api.put(raw)
        self._claims[claim := AllocatedClaim(raw, driver, self._paths.cdi)] = shares
        return claim

    async def _prepare(self, claim: AllocatedClaim) -> None:
        running, core = self._driver(claim.driver)
        work = core.preparer.prepare(_NAMESPACE, claim.name, claim.uid)
        claim._prepared = await self._call("prepare() has not ended", work, running)
        await core.statuses.workers.drain(self._timeout())

    async def _settle_pools(self, claim: AllocatedClaim) -> None:
        """A pool that is stopped catches up when it starts."""
        for pool in dict.fromkeys(share.pool for share in self._claims[claim]):
            running = self._running.get((claim.driver, pool))
            if running and isinstance(running.core, EmbeddedPool):
                work = running.core.settle(claim.raw)
                await self._call("attach() or detach() has not ended", work, running)

    def _get(self, key: tuple[str, str]) -> _Running:
        if key not in self._running:
            others = ", ".join(map(_title, self._running)) or "none"
            raise UsageError(f"{_title(key)} is not running; the drivers and pools are: {others}")
        return self._running[key]

    def _driver(self, name: str) -> tuple[_Running, Embedded]:
        running = self._get((name, NODE))
        assert isinstance(running.core, Embedded)
        return running, running.core

    def _listed(self, _: Sequence[Device]) -> None:
        self._on_change()

    async def _call(
        self, lateness: str, work: Coroutine[Any, Any, T], running: _Running | None = None
    ) -> T:
        """In a task of its own, since work that is cancelled still waits for a hook's thread."""
        task = asyncio.create_task(work, context=running.context.copy() if running else None)
        self._calls.add(task)
        task.add_done_callback(self._calls.discard)
        try:
            await asyncio.wait([task], timeout=self._timeout())
        finally:
            late = task.cancel()
        if late:
            raise TimeoutError(f"after {self._timeout():g} s, {lateness}")
        return task.result()

    async def _let_calls_end(self) -> None:
        if self._calls:
            await asyncio.wait(self._calls, timeout=self._timeout())


def _key(provider: Provider) -> tuple[str, str]:
    if isinstance(provider, NetworkPool):
        return provider.driver, provider.name
    if not isinstance(provider, Driver):
        raise UsageError(f"expected an instance of Driver or NetworkPool, not {provider!r:.80}")
    return provider.name, NODE


def _title(key: tuple[str, str]) -> str:
    driver, pool = key
    return str(driver) if pool == NODE else f"{driver}/{pool}"


def _spec(driver: str, request: Request) -> Json:
    """A request as a claim's spec has it, of a DeviceClass that is named after the driver."""
    asked = {"deviceClassName": driver, "count": len(request.devices)}
    name, _, alternative = request.name.partition("/")
    if alternative:
        return {"name": name, "firstAvailable": [{"name": alternative, **asked}]}
    return {"name": name, "exactly": asked}


def _entries(driver: str, source: str, config: Config, *requests: str) -> list[Json]:
    if config is None:
        return []
    try:
        parameters = json.loads(json.dumps({**config}, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"give configuration as a manifest has it, a dict of JSON: {error}"
        ) from None
    opaque = {"driver": driver, "parameters": parameters}
    return [{"source": source, "requests": list(requests), "opaque": opaque}]
