"""Keeps the node's ResourceSlices in line with the driver's devices, whoever deletes them."""

import asyncio
import json
import logging
import random
import re
import time
from collections.abc import Mapping, Sequence

from kubeletkit.dra import _slices
from kubeletkit.dra._device import Device
from kubeletkit.dra._journal import Journal
from kubeletkit.dra._partitions import Partitions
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
    """Publishes one pool, named after the node, for as long as `run` runs."""

    def __init__(self, client: Client, driver: str, node: str, journal: Journal) -> None:
        self._client = client
        self._driver = driver
        self._node = node
        self._selector = f"spec.driver={driver},spec.nodeName={node}"
        self._devices: Sequence[Device] | None = None
        self._changed = Signal()
        self._partitions = Partitions(client, journal, self._changed.set)
        # The watch only says when to look. Deciding on a fresh list leaves no cache to be stale.
        self._informer = Informer(client, _SLICES, self._observe, fieldSelector=self._selector)
        # What the last list showed to be stored, until the watch reports a change.
        self._confirmed: Mapping[str, Json] | None = None
        self._error: ApiError | None = None
        self._behind_since: float | None = None
        self._paid_until = 0.0
        self._generation = 0
        self._inline_counters: bool | None = None
        # Slice name -> what we sent and what was stored, where the API server dropped fields.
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
            self._partitions.recover(self._informer.objects.values())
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
                await backoff.sleep(at_least=error.retry_after or 0)
            else:
                self._error = self._behind_since = None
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
        devices = self._devices or ()
        inline = any(device.consumes for device in devices) and await self._wants_inline_counters()
        withheld = self._partitions.withheld(devices)
        contents = _slices.contents(devices, inline_counters=inline, withheld=withheld)
        wanted = {
            _slices.slice_name(self._driver, self._node, position): content
            for position, content in enumerate(contents)
        }
        if wanted == self._confirmed:
            return False
        self._confirmed = wanted
        listed = await self._client.list(_SLICES, fieldSelector=self._selector)
        existing = {name(found): found for found in listed}
        trimmed = {k: kept for k, (sent, kept) in self._trimmed.items() if wanted.get(k) == sent}
        plan = _slices.plan(wanted | trimmed, listed, self._generation)
        self._generation = plan.generation
        pool = {"name": self._node, "generation": plan.generation}
        for key in plan.write:
            spec = {"pool": {**pool, "resourceSliceCount": len(wanted)}, **wanted[key]}
            stored = _slices.content_of(await self._write(key, spec, existing.get(key)))
            if stored != wanted[key]:
                self._note_trimmed(key, wanted[key], stored)
        for key in plan.delete:
            await self._client.delete(url("resourceslices", name=key, api=RESOURCE_API))
        if plan.write:
            count = sum(device.healthy for device in devices)
            _log.info("published %d devices in %d ResourceSlices", count, len(wanted))
        return bool(plan.write or plan.delete)

    async def _write(self, key: str, spec: Json, existing: Json | None) -> Json:
        body = {
            "apiVersion": RESOURCE_API,
            "kind": "ResourceSlice",
            "spec": {"driver": self._driver, "nodeName": self._node, **spec},
        }
        if existing:
            path = url("resourceslices", name=key, api=RESOURCE_API)
            return await self._client.replace(path, {**body, "metadata": existing["metadata"]})
        # Read each time: a node that registers anew has a new UID, and its old slices are garbage.
        node = await self._client.get(url("nodes", name=self._node))
        owner = {"apiVersion": "v1", "kind": "Node", "name": self._node, "uid": uid(node)}
        metadata = {"name": key, "ownerReferences": [{**owner, "controller": True}]}
        return await self._client.create(_SLICES, {**body, "metadata": metadata})

    def _note_trimmed(self, key: str, sent: Json, stored: Json) -> None:
        self._trimmed[key] = sent, stored
        for field, gate in (
            ("consumesCounters", "DRAPartitionableDevices"),
            ("allowMultipleAllocations", "DRAConsumableCapacity"),
        ):
            if f'"{field}":' in json.dumps(sent) and f'"{field}":' not in json.dumps(stored):
                _log.warning(
                    "the API server dropped %s from %s, so the scheduler ignores it: "
                    "turn on the feature gate %s",
                    field,
                    key,
                    gate,
                )

    async def _wants_inline_counters(self) -> bool:
        if self._inline_counters is None or (self._error and not self._error.transient):
            version = await self._client.get("/version")
            minor = version.get("emulationMinor") or version["minor"]
            release = 1, int(re.sub(r"\D", "", minor) or 0)  # It can be "34+", or empty.
            self._inline_counters = releases.OLDEST <= release < releases.COUNTERS_IN_OWN_SLICES
        return self._inline_counters
