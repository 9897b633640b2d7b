"""Keeps a pool's ResourceSlices in line with its devices, whoever deletes them."""

import asyncio
import logging
import random
import re
import time
from collections.abc import Mapping, Sequence

from kubeletkit.dra import _features, _slices
from kubeletkit.dra._device import Device, changed
from kubeletkit.dra._features import Features
from kubeletkit.dra._journal import Journal
from kubeletkit.dra._partitions import Partitions
from kubeletkit.dra._slices import Pool, TaintTimes
from kubeletkit.dra.protocol import RESOURCE_API
from kubeletkit.internal import releases
from kubeletkit.internal.kube import ApiError, Client, Informer, expected_shape, url
from kubeletkit.internal.model import Json, name, uid
from kubeletkit.internal.tasks import Backoff, Signal, Tasks

_log = logging.getLogger(__name__)

_SLICES = url("resourceslices", api=RESOURCE_API)

# Changes are written at once up to a burst of this many, and then one at each interval.
_BURST = 8
_INTERVAL = 2.0
_PATIENCE_SECONDS = 30.0


class Publisher:
    """Publishes one pool for as long as `run` runs. That of a node has a `journal`."""

    def __init__(self, client: Client, pool: Pool, journal: Journal | None = None) -> None:
        self._client = client
        self._pool = pool
        self._journal = journal
        self._features = Features(pool.driver, self._dry_run)
        self._devices: Sequence[Device] | None = None
        self._changed = Signal()
        self._partitions = journal and Partitions(client, journal, self._changed.set)
        # The watch only says when to look. Deciding on a fresh list leaves no cache to be stale.
        self._informer = Informer(
            client, _SLICES, self._observe, per_node=pool.local, fieldSelector=pool.selector
        )
        # What the last list showed to be stored, until the watch reports a change.
        self._confirmed: Mapping[str, Json] | None = None
        self._error: ApiError | None = None
        self._behind_since: float | None = None
        self._paid_until = 0.0
        self._generation = 0
        self._inline_counters: bool | None = None
        # Kept here too, since a kubelet that starts deletes the slices.
        self._taint_times: TaintTimes = {}
        # The devices on offer while the server drops counters.
        self._disjoint: set[str] = set()
        # Slice name -> what we sent and what was stored, where something changed it on the way.
        self._trimmed: dict[str, tuple[Json, Json]] = {}

    @property
    def problem(self) -> str | None:
        """Why the driver cannot publish, or None.

        An outage counts only once it has held up a change for a while. Otherwise it would restart
        every driver in the cluster, although their slices are right.
        """
        for error in (self._error, self._informer.error):
            if error and not error.transient and error.status != 409:
                return f"the API server refuses the ResourceSlices: {error}"
        since = self._behind_since
        if since is not None and (waited := time.monotonic() - since) >= _PATIENCE_SECONDS:
            cause = self._error or self._informer.error or "the API server does not answer"
            return f"cannot publish the ResourceSlices for {waited:.0f} s: {cause}"
        return None

    def offer(self, devices: Sequence[Device]) -> None:
        self._devices = devices
        self._changed.set()

    async def run(self) -> None:
        self._behind_since = time.monotonic()
        async with Tasks() as tasks:
            tasks.spawn(self._informer.run())
            # A slice that came and went before the watch began would go unnoticed.
            await self._informer.synced.wait()
            self._behind_since = None
            if self._partitions:
                slices = self._informer.objects.values()
                self._partitions.recover(slices)
                self._disjoint = _slices.uncounted(slices)
                tasks.spawn(self._partitions.run())
            while True:
                await self._changed.wait()
                if self._devices is not None and await self._publish_patiently():
                    await self._pace()

    def _observe(self, *_: Json | None) -> None:
        self._confirmed = None
        self._changed.set()

    async def _publish_patiently(self) -> bool:
        """Only success ends the back-off. A new list waits for the next try."""
        backoff = Backoff(0.1, 30.0)
        self._behind_since = time.monotonic()
        while True:
            try:
                with expected_shape():
                    wrote = await self._publish()
            except ApiError as error:
                _log.warning("cannot publish ResourceSlices: %s", error)
                self._error, self._confirmed = error, None
                self._features.forget(everything=error.status == 422)
                await backoff.sleep(at_least=error.retry_after or 0)
            else:
                self._error = self._behind_since = None
                if self._partitions:
                    self._partitions.published()
                return wrote

    async def _pace(self) -> None:
        """Slows a flapping list, and a fight with another writer."""
        now = time.monotonic()
        self._paid_until = max(self._paid_until, now) + _INTERVAL * random.uniform(0.8, 1.2)
        await asyncio.sleep(max(0.05, self._paid_until - now - _BURST * _INTERVAL))
        # What we wrote may have come and gone while the watch was down.
        self._observe()

    async def _publish(self) -> bool:
        """Returns whether anything had to be written."""
        wanted = await self._wanted()
        if wanted == self._confirmed:
            return False
        if self._features.forget():
            wanted = await self._wanted()
        self._confirmed = wanted
        selected = await self._client.list(_SLICES, fieldSelector=self._pool.selector)
        listed = [
            s for s in selected if self._pool.local or s["spec"]["pool"]["name"] == self._pool.name
        ]
        existing = {name(found): found for found in listed}
        times = {**self._taint_times, **_slices.taint_times(listed)}
        self._taint_times = _slices.still_wanted(times, wanted.values())
        trimmed = {k: kept for k, (sent, kept) in self._trimmed.items() if wanted.get(k) == sent}
        plan = _slices.plan(wanted | trimmed, listed, self._generation)
        self._generation = plan.generation
        pool = {"generation": plan.generation, "resourceSliceCount": len(wanted)}
        for key in plan.write:
            body = self._slice(_slices.with_times(wanted[key], self._taint_times), pool)
            reply = await self._write(key, body, existing.get(key))
            self._taint_times = {**self._taint_times, **_slices.taint_times([reply])}
            if (stored := _slices.content_of(reply)) != wanted[key]:
                if self._features.compare(wanted[key], stored):
                    await self._publish()  # What is stored may be unsafe, so do not pace this.
                    return True
                _log.warning("the API server has stored %s otherwise than it was sent", key)
                self._trimmed[key] = wanted[key], stored
        for key in plan.delete:
            await self._client.delete(url("resourceslices", name=key, api=RESOURCE_API))
        if plan.write:
            count = sum(len(content.get("devices", ())) for content in wanted.values())
            _log.info("published %d devices in %d ResourceSlices", count, len(wanted))
        return bool(plan.write or plan.delete)

    async def _wanted(self) -> dict[str, Json]:
        """The content of each slice, by its name."""
        pool, listed = self._pool, self._devices or ()
        lacking = await self._features.lacking(listed, binding=pool.binding)
        counted = _features.COUNTERS not in lacking and any(device.consumes for device in listed)
        inline = counted and await self._wants_inline_counters()
        devices = [_features.adapted(device, pool.driver, lacking) for device in listed]
        if self._journal and _features.COUNTERS in lacking:
            holds = self._journal.holds({device.name: device for device in devices})
            held = {hold.device: hold.consumes for hold in holds}
            self._disjoint = _features.disjoint(devices, held, self._disjoint)
            devices = [
                d if d.name in self._disjoint else changed(d, healthy=False) for d in devices
            ]
        withheld = self._partitions.withheld(devices) if self._partitions else {}
        if _features.COUNTERS in lacking:
            devices = [changed(device, consumes={}) for device in devices]
        contents = _slices.contents(devices, inline_counters=inline, withheld=withheld)
        return {
            _slices.slice_name(pool.driver, pool.name, position): pool.placed(content)
            for position, content in enumerate(contents)
        }

    def _slice(self, content: Json, pool: Json) -> Json:
        ours = {"driver": self._pool.driver, "pool": {"name": self._pool.name, **pool}}
        spec = ours | self._pool.placement | content
        return {"apiVersion": RESOURCE_API, "kind": "ResourceSlice", "spec": spec}

    async def _write(self, key: str, body: Json, existing: Json | None) -> Json:
        if existing:
            path = url("resourceslices", name=key, api=RESOURCE_API)
            return await self._client.replace(path, {**body, "metadata": existing["metadata"]})
        metadata: Json = {"name": key}
        if self._pool.local:
            # Read each time: a node that registers anew has a new UID, and loses its old slices.
            node = await self._client.get(url("nodes", name=self._pool.name))
            owner = {"apiVersion": "v1", "kind": "Node", "name": self._pool.name, "uid": uid(node)}
            metadata["ownerReferences"] = [{**owner, "controller": True}]
        return await self._client.create(_SLICES, {**body, "metadata": metadata})

    async def _dry_run(self, content: Json) -> Json:
        body = self._slice(content, {"generation": 1, "resourceSliceCount": 1})
        metadata = {"generateName": f"{self._pool.driver}-"}
        return await self._client.create(_SLICES, {**body, "metadata": metadata}, dryRun="All")

    async def _wants_inline_counters(self) -> bool:
        if self._inline_counters is None or (self._error and not self._error.transient):
            version = await self._client.get("/version")
            minor = version.get("emulationMinor") or version["minor"]
            digits = re.sub(r"\D", "", minor)  # It can be "34+", or empty.
            release = (1, int(digits)) if digits else releases.OURS
            self._inline_counters = not releases.has("CountersInOwnSlices", release)
        return self._inline_counters
