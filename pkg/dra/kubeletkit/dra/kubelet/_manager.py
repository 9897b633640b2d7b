"""Prepares a pod's claims before it starts, and unprepares them after their last pod."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Self
from weakref import WeakValueDictionary

from kubeletkit.core import KubeletPaths
from kubeletkit.dra import rules
from kubeletkit.dra._api_client import opened
from kubeletkit.dra.kubelet._claim_info import ClaimInfoCache, ClaimRecord, Key, PreparedDevice
from kubeletkit.dra.kubelet._drivers import Drivers
from kubeletkit.dra.kubelet._health import DeviceKey, HealthInfoCache
from kubeletkit.dra.kubelet._metrics import ClaimMetrics
from kubeletkit.dra.protocol import RESOURCE_API, choose_service
from kubeletkit.dra.rules import ClaimError
from kubeletkit.internal.kube import ApiError, url
from kubeletkit.internal.model import Json, extended, name, namespace, uid
from kubeletkit.internal.releases import is_on
from kubeletkit.internal.tasks import Backoff, Tasks

_log = logging.getLogger(__name__)


class _Use(NamedTuple):
    """What a container has of one claim. `label` is its name in the container's status."""

    label: str
    record: ClaimRecord
    requests: Sequence[str | None]

    @property
    def devices(self) -> list[PreparedDevice]:
        return [each for each in self.record.devices if any(map(each.serves, self.requests))]


class ClaimManager:
    """The DRA part of a kubelet: an async context manager, and the handler of `DRAPlugin` sockets.

    `client` is the path of a kubeconfig, or an `ApiClient` of the official client.
    `on_health(pod_uid)` is called when a device of that pod changes health. `on_driver()` is
    called when a driver becomes reachable, which is the moment to retry what failed. The slices
    of a driver that stays unreachable for `grace` seconds are deleted.

    Raises:
        CorruptCheckpoint: the record of prepared claims cannot be trusted.
    """

    def __init__(
        self,
        paths: KubeletPaths,
        client: object,
        node_name: str,
        *,
        gates: Mapping[str, bool],
        on_health: Callable[[str], None],
        on_driver: Callable[[], None],
        grace: float = 30.0,
    ) -> None:
        self._opening = opened(client)
        self._node_name = node_name
        self._on_health = on_health
        self._grace = grace
        self._group_claims = is_on(rules.GROUP_GATE, gates)
        self._health_messages = is_on("ResourceHealthStatusMessage", gates)
        self._health = (
            HealthInfoCache(paths.root / "dra_health_state", self._health_changed)
            if is_on("ResourceHealthStatus", gates)
            else None
        )
        self._cache = ClaimInfoCache(paths.root / "dra_manager_state")
        self._tasks = Tasks()
        self._metrics = ClaimMetrics(lambda: self._cache.records.values())
        self.metrics = self._metrics.families
        self._drivers = Drivers(
            self._tasks, self._health, self._metrics, on_driver, self._driver_lost
        )
        self._locks: WeakValueDictionary[Key, asyncio.Lock] = WeakValueDictionary()
        self._unpreparing: set[Key] = set()

    async def __aenter__(self) -> Self:
        self._stack = contextlib.AsyncExitStack()
        self._client = await self._stack.enter_async_context(self._opening)
        self._stack.push_async_callback(self._drivers.close)
        await self._stack.enter_async_context(self._tasks)
        self._tasks.spawn(self._delete_slices())
        if self._health:
            self._tasks.spawn(self._health.expire())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    def validate(self, name: str, endpoint: str, versions: Sequence[str]) -> None:
        """Raises `KubeletKitError` for a driver that has no DRA service that we know."""
        choose_service(name, endpoint, versions)

    async def register(self, name: str, endpoint: str, versions: Sequence[str]) -> None:
        """Starts using one instance of the driver `name`."""
        self._drivers.add(name, endpoint, versions)

    async def deregister(self, name: str, endpoint: str) -> None:
        """Drops an instance whose socket is gone."""
        await self._drivers.remove(name, endpoint)

    async def prepare(self, pod: Json) -> None:
        """Have every claim of `pod` prepared. Call it before the pod's sandbox is made.

        That includes the claim for its extended resources. It may be repeated. After a
        `ClaimError` the pod should wait and try again, and must still be passed to `unprepare`
        in the end.
        """
        entries = rules.entries(pod)
        if claim_name := extended.claim_name(pod):
            entries = [*entries, {"resourceClaimName": claim_name}]
        try:
            with self._metrics.operation("PrepareResources"):
                wanted = [await self._admit(pod, entry) for entry in entries]
                await self._prepare(uid(pod), {claim.key: claim for claim in wanted if claim})
        except ClaimError as error:
            raise ClaimError(f"prepare dynamic resources: {error}") from None

    async def unprepare(self, pod_uid: str) -> None:
        """Drop a stopped pod's references. After a `ClaimError`, try again before deleting it."""
        try:
            with self._metrics.operation("UnprepareResources"):
                async with self._locked(record.key for record in self._cache.of_pod(pod_uid)):
                    await self._unprepare(pod_uid)
        except ClaimError as error:
            raise ClaimError(f"unprepare dynamic resources: {error}") from None

    async def retain(self, pod_uids: Collection[str]) -> None:
        """Unprepare for every other pod. What fails is logged, and left for the next call."""
        known = {pod for record in self._cache.records.values() for pod in record.pods}
        for pod_uid in known.difference(pod_uids):
            try:
                await self.unprepare(pod_uid)
            except ClaimError as error:
                _log.warning("pod %s is gone, but: %s", pod_uid, error)

    def cdi_devices(self, pod: Json, container: Json) -> list[str]:
        """The CDI names to start `container` with. Raises `ClaimError` before `prepare`."""
        names = (
            cdi_name
            for use in self._uses(pod, container)
            for device in use.devices
            for cdi_name in device.cdi_devices
        )
        return list(dict.fromkeys(names))

    def claims(self, pod: Json, container: Json) -> list[ClaimRecord]:
        """The claims of `container`, with all their devices; none until all are recorded."""
        try:
            return list({use.record.key: use.record for use in self._uses(pod, container)}.values())
        except ClaimError:
            return []

    def health(self, pod: Json, container: Json) -> list[Json]:
        """The claims' entries in an app container's `allocatedResourcesStatus`."""
        if self._health is None:
            return []
        try:
            uses = self._uses(pod, container)
        except ClaimError:
            return []
        statuses = []
        for use in uses:
            resources: dict[str, Json] = {}
            for device in use.devices:
                state, message = self._health.of(device.driver, (device.pool, device.device))
                fallback = f"{device.driver}/{device.pool}/{device.device}"
                resource_id = next(iter(device.cdi_devices), fallback)
                resources[resource_id] = {"resourceID": resource_id, "health": state}
                if message and self._health_messages:
                    resources[resource_id]["message"] = message
            if resources:
                statuses.append({"name": use.label, "resources": list(resources.values())})
        return statuses

    async def _admit(self, pod: Json, entry: Json) -> ClaimRecord | None:
        """Check that `pod` may use the claim of `entry` now, and record nothing yet."""
        claim_name = rules.claim_name(pod, entry)
        if claim_name is None:
            return None
        try:
            path = url("resourceclaims", namespace(pod), claim_name, api=RESOURCE_API)
            claim = await self._client.get(path)
        except ApiError as error:
            raise ClaimError(f"fetch ResourceClaim {claim_name}: {error}") from error
        group = rules.group_name(pod) if self._group_claims else None
        if rules.is_generated(entry):
            rules.check_owner(claim, pod, group)
        if not rules.is_reserved_for(claim, pod, group):
            raise ClaimError(
                f"pod {name(pod)} ({uid(pod)}) is not allowed to use "
                f"ResourceClaim {claim_name} ({uid(claim)})"
            )
        drivers = tuple(dict.fromkeys(r["driver"] for r in rules.allocated_devices(claim)))
        for driver in drivers:
            self._drivers.get(driver)
        return ClaimRecord(namespace(pod), claim_name, uid(claim), drivers)

    async def _prepare(self, pod_uid: str, wanted: Mapping[Key, ClaimRecord]) -> None:
        if busy := wanted.keys() & self._unpreparing:
            raise ClaimError(f"ResourceClaim {min(busy)[1]} is being unprepared")
        async with self._locked(wanted):
            records = []
            for key, claim in wanted.items():
                record = self._cache.records.get(key, claim)
                if record.uid != claim.uid:
                    raise ClaimError(
                        f"old ResourceClaim with same name {record.name} and different UID "
                        f"{record.uid} still exists (previous pod force-deleted?!)"
                    )
                records.append(replace(record, pods=record.pods | {pod_uid}))
            # On disk before any call, so that whatever a driver begins is unprepared one day.
            self._cache.update(records)

            pending = {record.uid: record for record in records if not record.prepared}
            for driver, batch in _by_driver(pending.values()).items():
                for claim_uid, devices in (await self._drivers.get(driver).prepare(batch)).items():
                    others = (d for d in pending[claim_uid].devices if d.driver != driver)
                    pending[claim_uid] = replace(pending[claim_uid], devices=(*others, *devices))
            self._cache.update(replace(record, prepared=True) for record in pending.values())

    async def _unprepare(self, pod_uid: str) -> None:
        records = self._cache.of_pod(pod_uid)
        last = [record for record in records if record.pods == {pod_uid}]
        # Shared claims are let go at once, and the others no longer count as prepared: a call
        # that fails may still have undone a part.
        self._cache.update(
            replace(record, prepared=False)
            if record in last
            else replace(record, pods=record.pods - {pod_uid})
            for record in records
        )
        keys = {record.key for record in last}
        self._unpreparing |= keys
        try:
            for driver, batch in _by_driver(last).items():
                await self._drivers.get(driver).unprepare(batch)
        finally:
            self._unpreparing -= keys
        self._cache.update(replace(record, pods=frozenset()) for record in last)

    @contextlib.asynccontextmanager
    async def _locked(self, keys: Iterable[Key]) -> AsyncIterator[None]:
        """Pods that share a claim take turns, so that it is prepared once. Others never wait."""
        async with contextlib.AsyncExitStack() as stack:
            for key in sorted(keys):
                await stack.enter_async_context(self._locks.setdefault(key, asyncio.Lock()))
            yield

    def _uses(self, pod: Json, container: Json) -> list[_Use]:
        """The container's `resources.claims` that have a claim, then its extended resources."""
        entries = {entry["name"]: entry for entry in rules.entries(pod)}
        uses = []
        for use in (container.get("resources") or {}).get("claims") or ():
            if claim_name := rules.claim_name(pod, entries[use["name"]]):
                request = use.get("request")
                label = f"claim:{use['name']}" + (f"/{request}" if request else "")
                uses.append(_Use(label, self._record(pod, claim_name), [request]))
        if claim_name := extended.claim_name(pod):
            for resource, requests in extended.claimed(pod, container).items():
                uses.append(_Use(resource, self._record(pod, claim_name), requests))
        return uses

    def _record(self, pod: Json, claim_name: str) -> ClaimRecord:
        if record := self._cache.records.get((namespace(pod), claim_name)):
            return record
        raise ClaimError(f"unable to get information for ResourceClaim {claim_name}")

    def _health_changed(self, driver: str, devices: set[DeviceKey]) -> None:
        for pod_uid in {
            pod_uid
            for record in self._cache.records.values()
            if any(d.driver == driver and (d.pool, d.device) in devices for d in record.devices)
            for pod_uid in record.pods
        }:
            self._on_health(pod_uid)

    async def _driver_lost(self, driver: str) -> None:
        await asyncio.sleep(self._grace)
        await self._delete_slices(driver)

    async def _delete_slices(self, driver: str | None = None) -> None:
        """Keep the scheduler from sending pods here for devices that nobody would prepare."""
        selector = f"spec.nodeName={self._node_name}"
        if driver is not None:
            # The name is whatever a peer sent, and must stay one term of the selector.
            escaped = driver.replace("\\", "\\\\").replace(",", "\\,").replace("=", "\\=")
            selector += f",spec.driver={escaped}"
        backoff = Backoff(most=30.0)
        while True:
            try:
                path = url("resourceslices", api=RESOURCE_API)
                await self._client.delete(path, fieldSelector=selector)
                return
            except ApiError as error:
                _log.warning("cannot delete ResourceSlices with %s: %s", selector, error)
                await backoff.sleep(at_least=error.retry_after or 0)


def _by_driver(records: Iterable[ClaimRecord]) -> dict[str, list[ClaimRecord]]:
    batches: dict[str, list[ClaimRecord]] = {}
    for record in records:
        for driver in record.drivers:
            batches.setdefault(driver, []).append(record)
    return batches
