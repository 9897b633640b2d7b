"""Keeps the node's ResourceSlices in line with the driver's devices, whoever deletes them."""

import json
import logging
import re
from collections.abc import Mapping, Sequence

from kubeletkit.core._kube import ApiError, Client, Informer, url
from kubeletkit.core._model import Json, name, uid
from kubeletkit.core._tasks import Backoff, Signal, Tasks
from kubeletkit.dra import _slices
from kubeletkit.dra._device import Device
from kubeletkit.dra._protocol import RESOURCE_API

_log = logging.getLogger(__name__)

_SLICES = url("resourceslices", api=RESOURCE_API)


class Publisher:
    """Publishes one pool, named after the node, for as long as `run` runs.

    `problem` says why the last attempt was refused, or is None.
    """

    def __init__(self, client: Client, driver: str, node: str) -> None:
        self.problem: str | None = None
        self._client = client
        self._driver = driver
        self._node = node
        self._selector = f"spec.driver={driver},spec.nodeName={node}"
        self._devices: Sequence[Device] | None = None
        self._changed = Signal()
        self._backoff = Backoff(most=10.0)
        self._generation = 0
        self._inline_counters: bool | None = None
        # Slice name -> what we sent and what was stored, where the API server dropped fields.
        self._trimmed: dict[str, tuple[Json, Json]] = {}

    def offer(self, devices: Sequence[Device]) -> None:
        self._devices = devices
        self._backoff.reset()
        self._changed.set()

    async def run(self) -> None:
        # The watch only says when to look. Deciding on a fresh list leaves no cache to be stale.
        informer = Informer(
            self._client, _SLICES, lambda *_: self._changed.set(), fieldSelector=self._selector
        )
        async with Tasks() as tasks:
            tasks.spawn(informer.run())
            # A slice that came and went before the watch began would never be missed.
            await informer.synced.wait()
            while True:
                try:
                    wrote = self._devices is not None and await self._publish(self._devices)
                except ApiError as error:
                    _log.warning("cannot publish ResourceSlices: %s", error)
                    if not error.transient and error.status != 409:
                        self.problem = f"the API server refuses the ResourceSlices: {error}"
                    await self._backoff.sleep()
                    continue
                self.problem = None
                if wrote:
                    # Look again, ever more slowly, in case another writer keeps undoing it.
                    await self._backoff.sleep()
                else:
                    self._backoff.reset()
                    await self._changed.wait()

    async def _publish(self, devices: Sequence[Device]) -> bool:
        """Returns whether anything had to be written."""
        inline = any(device.consumes for device in devices) and await self._wants_inline_counters()
        wanted = {
            _slices.slice_name(self._driver, self._node, position): content
            for position, content in enumerate(_slices.contents(devices, inline_counters=inline))
        }
        listed = await self._client.list(_SLICES, fieldSelector=self._selector)
        existing = {name(found): found for found in listed}
        plan = _slices.plan(self._as_stored(wanted), listed, self._generation)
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

    def _as_stored(self, wanted: Mapping[str, Json]) -> dict[str, Json]:
        trimmed = {
            key: kept for key, (sent, kept) in self._trimmed.items() if wanted.get(key) == sent
        }
        return {**wanted, **trimmed}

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
        if self._inline_counters is None or self.problem:
            version = await self._client.get("/version")
            minor = version.get("emulationMinor") or version.get("minor", "")
            self._inline_counters = bool(re.match(r"34\b", minor))
        return self._inline_counters
