"""Brings the driver into the state that a check needs, whichever checks ran before.

The states are `registration`, `connected`, `published`, `started`, `idle` and `working`, and each
asks for those that it builds on. One that could not be reached is not tried again: later checks
that need it are Blocked at once. The scheduler allocates each kind of claim once, and every claim
that a check then asks for gets a copy of that allocation.
"""

import asyncio
import contextlib
import functools
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from kubeletkit.check._common import Stop, quote_some
from kubeletkit.check._program import Program
from kubeletkit.check.dra._api import Api, Claim
from kubeletkit.check.dra._inputs import Inputs, Sourced
from kubeletkit.check.dra._kubelet import Kubelet, Plugin
from kubeletkit.check.dra._pools import Pool, is_tainted
from kubeletkit.check.dra._writes import Writes
from kubeletkit.check.host import Host, Settings
from kubeletkit.check.runner import Blocked, Failure, Skip, awaiting, time_left
from kubeletkit.cluster import ClusterOptions, local_cluster
from kubeletkit.internal.kube import ApiError, connect
from kubeletkit.internal.model import Json, name
from kubeletkit.internal.rpc import socket_id
from kubeletkit.internal.tasks import Tasks

# The scheduler may refuse a pod once, before it has heard of the claim or the slices.
_SCHEDULER_SECONDS = 5.0
_CLEAN_UP_SECONDS = 10.0
_DIAL_SECONDS = 10.0
# A driver may publish its pool before it has found the devices.
_SETTLE_SECONDS = 3.0
# What a driver is allowed for the rest of its start, once it has published.
_LAST_STEPS_SECONDS = 0.3


class Fixture:
    def __init__(self, host: Host, api: Api, writes: Writes, inputs: Inputs) -> None:
        self.host = host
        self.api = api
        self.writes = writes
        self.kubelet = Kubelet(host, inputs.driver)
        self.first_devices: set[str] = set()
        self.late_return: str | Failure | None = None
        """What came of deleting the slices in `kubelet-restart`, if that took long."""
        self.stop: Stop | None = None
        self._published: tuple[Program, float] | None = None
        self._inputs = inputs
        self._mark = 0
        self._pool_count = 1
        self._deleted: set[str] = set()
        self._claims_made: list[Claim] = []
        self._requested: list[str] = []
        self._allocations: dict[int, list[Json]] = {}
        self._works = False
        self._broken: dict[str, str] = {}

    def last_lines(self) -> list[str]:
        return self.host.last_lines()

    def check_alive(self) -> None:
        self.host.check_alive()

    @property
    def program(self) -> Program:
        return self.host.programs[-1]

    @property
    def driver(self) -> str:
        return self.kubelet.plugins[0].name

    # Registration

    async def start_first(self) -> None:
        """Start the kubelet and the program, if no check has yet."""
        if not self.host.programs:
            await self.delete_slices()
            await self.kubelet.start()
            await self.host.start()

    async def registration(self) -> Plugin:
        """The first registration."""
        if not self.kubelet.plugins:
            with self.stage("registration", "the program never registered"):
                await self.start_first()
                await self._await_registration()
        return self.kubelet.plugins[0]

    async def connected(self) -> Plugin:
        """A running instance that accepts connections. One is started if need be."""
        await self.registration()
        if not self.kubelet.plugins[0].dra_versions:
            raise Blocked("it offers no version of the DRA service that a kubelet knows")
        with self.stage("endpoint", "its endpoint could not be reached"):
            plugin = self._current()
            if (
                self.program.running
                and plugin
                and (plugin is self.kubelet.plugins[0] or socket_id(plugin.path))
            ):
                return await self._reach(plugin)
            await self.host.kill_all()
            self.host.remove_sockets(self.host.paths.root)
            return await self.start()

    async def start(self, what: str = "a new instance to register") -> Plugin:
        """Start one more instance, and wait until it can be called."""
        self._mark = len(self.kubelet.plugins)
        await self.host.start()
        return await self.await_registered(what)

    async def restart_kubelet(self) -> None:
        await self.kubelet.stop()
        self._mark = len(self.kubelet.plugins)
        await self.delete_slices()
        await self.kubelet.start()

    async def await_registered(self, what: str) -> Plugin:
        self.kubelet.failure = ""
        if not await self._wait(self._current, what):
            cause = self.kubelet.failure
            raise Failure(
                f"gave up waiting for {what}"
                + (f"; the plugin watcher could not use {cause}" if cause else "")
            )
        return await self._reach(self._current() or self.kubelet.plugins[-1])

    # Slices

    def pools(self) -> list[Pool]:
        return self.api.pools(self.driver, ignored=self._deleted)

    def devices(self, *, local: bool = False) -> dict[str, Json]:
        """What the scheduler sees now, by `pool/device`. `local` leaves out network pools."""
        pools = (pool for pool in self.pools() if pool.complete and (pool.local or not local))
        return {f"{pool.name}/{d['name']}": d for pool in pools for d in pool.devices}

    def has_slices(self) -> bool:
        """Whether its pools are all there. They may list fewer devices while claims hold some."""
        devices = bool(self.devices() or not self.first_devices)
        return devices and self._complete() and len(self.pools()) >= self._pool_count

    async def delete_slices(self) -> bool:
        """Returns whether there were any."""
        deleted = await self.api.delete_slices()
        self._deleted |= deleted
        return bool(deleted)

    async def published(self) -> list[Pool]:
        """The driver's pools, once all are complete."""
        await self.registration()
        with self.stage("slices", "it has no complete pool of ResourceSlices"):
            if self.first_devices and not self.has_slices():
                await self.start_afresh()  # An earlier check has lost them.
            if not await self.host.until(self._complete, "its slices", seconds=time_left() / 3):
                refusal = await self._refusal()  # Asked now, while there is time for it.
                if not await self._wait(self._complete, "its slices"):
                    raise Failure(refusal or self._why_incomplete())
            if not self.first_devices:
                local = functools.partial(self.devices, local=True)
                await self.host.until(local, "its devices", seconds=_SETTLE_SECONDS)
                self.first_devices, self._pool_count = set(self.devices()), len(self.pools())
        self._published = self._published or (self.host.programs[0], time.monotonic())
        return self.pools()

    async def start_afresh(self) -> float:
        """Replace the program and its slices. Returns how long the new one took to publish."""
        await self.host.kill_all()
        await self.delete_slices()
        await self.connected()
        if "slices" not in self._broken or self.first_devices:
            await self.host.until(self.has_slices, "its slices", seconds=time_left() / 2)
        self._published = self.program, time.monotonic()
        return time.monotonic() - self.program.started_at

    async def started(self) -> Plugin:
        """An instance that has finished starting, as far as can be seen.

        Drivers register first and publish last, so it is one that was seen to publish.
        """
        await self.registration()
        if not (self._published and self._published[0] is self.program and self.program.running):
            await self.start_afresh()
        assert self._published
        left = self._published[1] + _LAST_STEPS_SECONDS - time.monotonic()
        await self.host.pause("it to finish starting", left)
        return await self.connected()

    # Claims

    def specs(self) -> list[Sourced]:
        """The user's claims, or else one for any one device."""
        request = {"name": "device", "exactly": {"deviceClassName": self.driver.lower()}}
        derived = Sourced("a claim for one device", {"devices": {"requests": [request]}})
        return list(self._inputs.claims) or [derived]

    async def idle(self) -> Plugin:
        """A connected instance with devices, and with no claim left from an earlier check."""
        await self.published()
        plugin = await self.connected()
        if not self.first_devices:
            raise Skip("it publishes no devices")
        while self._claims_made:
            claim = self._claims_made.pop()
            with contextlib.suppress(Failure, TimeoutError):
                async with asyncio.timeout(_CLEAN_UP_SECONDS):
                    await plugin.unprepare(claim)
            await self.api.release([claim.name])
        return plugin

    async def working(self) -> Plugin:
        """Like `idle`, for a driver that has prepared a claim at least once."""
        plugin = await self.idle()
        if not self._works:
            await self.allocations()
            with self.stage("prepare", "it could not prepare a claim"):
                claim = await self.claim()
                await plugin.prepare(claim, when=f"for {self.specs()[0].source}")
            self._works = True
            await self.idle()
        return plugin

    async def claim(self, spec: int = 0) -> Claim:
        """A new allocated claim, which lasts until the next `idle`."""
        return (await self.claims(1, spec))[0]

    async def claims(self, most: int, spec: int = 0) -> list[Claim]:
        """Up to `most` claims: two if the driver's devices suffice, and otherwise one."""
        allocations = await self.allocations(spec)
        return [await self.claim_with(each, spec=spec) for each in allocations[:most]]

    async def allocations(self, spec: int = 0) -> list[Json]:
        """What the scheduler made of this kind of claim, once or twice."""
        wanted = self.specs()[spec]
        if spec not in self._allocations:
            if not (self._inputs.claims or self._untainted()):
                raise Skip("all its devices are tainted; pass --claim with a toleration")
            with self.stage(f"allocation {spec}", f"{wanted.source} could not be allocated"):
                self._allocations[spec] = await self._allocate(wanted, twice=spec == 0)
        return self._allocations[spec]

    async def claim_with(
        self, allocation: Json, statuses: Sequence[Json] = (), spec: int = 0
    ) -> Claim:
        """Like `claim`, with an allocation of the caller's making."""
        claim = await self.api.create_allocated(self.specs()[spec].body, allocation, statuses)
        self._claims_made.append(claim)
        return claim

    async def release_claims(self) -> None:
        await self.api.release([*self._requested, *(claim.name for claim in self._claims_made)])

    async def _wait(self, condition: Callable[[], object], what: str) -> bool:
        return await self.host.until(condition, what, seconds=time_left())

    async def _await_registration(self) -> None:
        kubelet, what = self.kubelet, "it to register"
        if not await self._wait(lambda: kubelet.plugins or kubelet.failure, what):
            raise Failure(
                f"it registered {quote_some(kubelet.others)}, and not {kubelet.driver!r}"
                if kubelet.others
                else "no socket appeared in plugins_registry"
            )
        # The watcher tries again, and the program may have another socket.
        if not await self.host.until(lambda: kubelet.plugins, what, seconds=self._dial_seconds):
            raise Failure(f"the plugin watcher could not use {kubelet.failure}")

    @property
    def _dial_seconds(self) -> float:
        return min(_DIAL_SECONDS, self.host.settings.timeout / 2)

    async def _allocate(self, wanted: Sourced, *, twice: bool) -> list[Json]:
        first = await self._schedule(wanted)
        if isinstance(first, str):
            raise Blocked(f"the scheduler cannot allocate {wanted.source}: {first}")
        spare = self._untainted() >= 2 * len(first["devices"].get("results", ()))
        second = await self._schedule(wanted) if twice and spare else ""
        await self.api.release(self._requested)
        await self.host.until(
            lambda: not any(map(self.api.has_claim, self._requested)), "its devices to be freed"
        )
        self._requested.clear()
        return [first] if isinstance(second, str) else [first, second]

    async def _schedule(self, wanted: Sourced) -> Json | str:
        """An allocation by the real scheduler, or its reason to refuse."""
        claim = await self.api.request(self.driver, wanted.body)
        self._requested.append(name(claim))
        allocation = functools.partial(self.api.allocation, claim)
        await self.host.until(lambda: allocation() or self.api.refusal(claim), "the scheduler")
        await self.host.until(allocation, "the scheduler", seconds=_SCHEDULER_SECONDS)
        return allocation() or self.api.refusal(claim) or ""

    def _current(self) -> Plugin | None:
        return next(reversed(self.kubelet.plugins[self._mark :]), None)

    async def _reach(self, plugin: Plugin) -> Plugin:
        if not plugin.path.is_relative_to(self.host.paths.root):
            raise Failure(f"the endpoint {plugin.endpoint!r} is not below the kubelet's root")
        try:
            with awaiting("its endpoint to accept a connection"):
                async with asyncio.timeout(self._dial_seconds):
                    await plugin.connection.channel_ready()
        except TimeoutError:
            self.check_alive()
            raise Failure(f"nothing speaks gRPC at the endpoint {plugin.endpoint!r}") from None
        return plugin

    def _complete(self) -> bool:
        return bool(self.pools()) and all(pool.complete for pool in self.pools())

    def _untainted(self) -> int:
        return sum(not is_tainted(device) for device in self.devices().values())

    async def _refusal(self) -> str | None:
        stored = [found["spec"] for found in self.api.slices()]
        for spec in [sent for sent in self.writes.slices if sent not in stored][-3:]:
            try:
                await self.writes.replay(spec)
            except ApiError as error:
                return f"the API server refuses its slice: {error}"
        return None

    def _why_incomplete(self) -> str:
        for pool in self.pools():
            if not pool.complete:
                return (
                    f"the newest generation of the pool {pool.name} has {len(pool.slices)} "
                    f"slices, with resourceSliceCount {quote_some(map(str, pool.counts))}"
                )
        if others := {found["spec"]["driver"] for found in self.api.slices()} - {self.driver}:
            return f"it registered as {self.driver!r}, but its slices name {quote_some(others)}"
        return f"no ResourceSlice of {self.driver!r} appeared"

    @contextlib.contextmanager
    def stage(self, stage: str, summary: str) -> Iterator[None]:
        """If the block fails, later ones of this `stage` are Blocked with `summary`."""
        if stage in self._broken:
            raise Blocked(self._broken[stage])
        self._broken[stage] = summary
        yield
        del self._broken[stage]


def unknown_claim(like: Claim, *, same_name: bool = False) -> Claim:
    """A claim that the API server does not have."""
    return replace(like, uid=str(uuid.uuid4()), name=like.name if same_name else "no-such-claim")


@contextlib.asynccontextmanager
async def open_fixture(
    settings: Settings,
    inputs: Inputs,
    *,
    kubernetes: str | None = None,
    kubernetes_bin: Path | None = None,
) -> AsyncIterator[Fixture]:
    options = ClusterOptions(
        node=None,
        feature_gates=inputs.feature_gates,
        kubernetes=kubernetes,
        kubernetes_bin=kubernetes_bin,
    )
    async with (
        local_cluster(options) as cluster,
        fixture_on(cluster.kubeconfig, settings, inputs) as fixture,
    ):
        yield fixture


@contextlib.asynccontextmanager
async def fixture_on(
    kubeconfig: Path, settings: Settings, inputs: Inputs
) -> AsyncIterator[Fixture]:
    """A fixture on a control plane that is already running, on loopback and with no node."""
    async with contextlib.AsyncExitStack() as stack:
        client = await stack.enter_async_context(connect(kubeconfig))
        port = urlsplit(client.credentials.server).port or 443
        host = Host(settings, env={"KUBECONFIG": str(kubeconfig)}, ports=[port], keep=[kubeconfig])
        await stack.enter_async_context(host)
        api = Api(client, host.changed.set)
        tasks = await stack.enter_async_context(Tasks())
        for informer in api.informers:
            tasks.spawn(informer.run())
        await api.set_up(inputs)
        writes = await stack.enter_async_context(Writes(client, host.changed.set))
        fixture = Fixture(host, api, writes, inputs)
        stack.push_async_callback(fixture.kubelet.stop)
        yield fixture
        await fixture.release_claims()
