"""Keeps the counters of a withdrawn partition from the scheduler while a claim may hold it.

The scheduler subtracts from a counter set only what the allocated devices in the slices consume.
Leave out a half that a pod holds, and the whole card looks free. So the published set shrinks by
that half's amounts. The journal names the prepared claims, but a node cannot afford to look for
those that are only allocated, so any device that was on offer counts as held until:

    a prepared claim held it, and is now unprepared and deallocated; or
    it overlaps what prepared claims hold, so the scheduler cannot have given it out; or
    it is not prepared, and has left the author's list, so `prepare` would refuse it.

The first two rules count only claims that the API server showed as allocated after the withdrawal.
After a force-delete, a claim is still prepared while the scheduler gives its devices to another.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated

from kubeletkit.core import Quantity
from kubeletkit.dra import _slices, rules
from kubeletkit.dra._device import Device
from kubeletkit.dra._journal import Journal
from kubeletkit.dra._ownership import Counts, Hold, consumed, counters
from kubeletkit.dra.protocol import RESOURCE_API
from kubeletkit.internal.convert import Via
from kubeletkit.internal.kube import ApiError, Client, expected_shape, url
from kubeletkit.internal.model import Json, total, uid
from kubeletkit.internal.rpc.files import DirectoryWatch
from kubeletkit.internal.store import Checkpoint, CorruptCheckpoint
from kubeletkit.internal.tasks import Backoff, Signal, Tasks

_log = logging.getLogger(__name__)

# A device that left the list may be back in a moment, and be prepared after all.
_GRACE_SECONDS = 30.0
_NONE = Quantity(0)


def _from_rows(rows: list[list[str]]) -> Counts:
    return {(source, counter): Quantity(amount) for source, counter, amount in rows}


@dataclass
class _Partition:
    """A device that consumes counters, and is or was on offer.

    Attributes:
        claim: the namespace, name and UID of the one claim that held it after it was withdrawn.
        withdrawn: when this process saw slices without it stored.
    """

    consumes: Annotated[Counts, Via(list[list[str]], _from_rows)]
    shared: bool
    claim: Sequence[str] | None = None
    withdrawn: float | None = field(default=None, init=False)


class Partitions:
    """While `run` runs, `on_change` is called when `withheld` may have a new answer."""

    def __init__(self, client: Client, journal: Journal, on_change: Callable[[], None]) -> None:
        self._client = client
        self._journal = journal
        self._on_change = on_change
        path = journal.directory.with_name("partitions.json")
        self._checkpoint = Checkpoint(path, kind="Partitions", version=1)
        self._saved: Json | None = None
        self._known: dict[str, _Partition] = {}
        self._listed: Mapping[str, Device] = {}
        # Whether each prepared claim was still allocated at some time since the last withdrawal.
        self._verified: dict[Hold, bool] = {}
        self._due = Signal()

    def recover(self, slices: Iterable[Json]) -> None:
        """Take over from an earlier instance. One that kept no checkpoint left only its slices."""
        for found in slices:
            with contextlib.suppress(ApiError, ValueError), expected_shape():
                for device in found["spec"].get("devices") or ():
                    if consumes := _slices.consumed_by_published(device):
                        shared = bool(device.get("allowMultipleAllocations"))
                        self._known[device["name"]] = _Partition(consumes, shared)
        try:
            self._known |= self._checkpoint.load_as(dict[str, _Partition]) or {}
        except CorruptCheckpoint as error:
            _log.warning("%s; going by the ResourceSlices and the prepared claims", error)

    def withheld(self, devices: Sequence[Device]) -> Counts:
        """What to take off the counter sets, in slices that offer the healthy `devices`."""
        self._listed = {device.name: device for device in devices}
        if not (self._known or any(device.consumes for device in devices)):
            return {}
        holds = self._journal.holds(self._listed)
        self._note(devices, holds)
        self._save()
        self._due.set()
        # What was verified says nothing about a device that is only now being withdrawn.
        verified = () if self._withdrawing() else filter(self._verified.get, holds)
        held = {hold.device for hold in verified}
        offered = {device.name: consumed(device) for device in devices if device.healthy}
        unseen = total(_minus(p.consumes, offered.get(key, {})) for key, p in self._known.items())
        # A counter that falls below what is allocated stops the scheduler for the other cards too.
        room = _minus(counters(devices), total(offered.get(key, {}) for key in held))
        return {counter: min(n, room.get(counter, _NONE)) for counter, n in unseen.items()}

    def published(self) -> None:
        """The slices that `withheld` was last asked about are stored."""
        for key in self._withdrawing():
            _log.info("%s is withdrawn, and keeps its counters while a claim may hold it", key)
            self._known[key].withdrawn = time.monotonic()
            self._verified = {}
            self._due.set()

    async def run(self) -> None:
        # The journal is shared with the other instance in a rollout, so only its folder tells all.
        with DirectoryWatch(self._journal.directory) as watch:
            async with Tasks() as tasks:
                tasks.spawn(self._settle())
                self._on_change()
                async for _ in watch:
                    if self._known:
                        self._on_change()

    def _withdrawing(self) -> list[str]:
        offered = {key for key, device in self._listed.items() if device.healthy}
        return [key for key, p in self._known.items() if p.withdrawn is None and key not in offered]

    def _withdrawn(self) -> dict[str, _Partition]:
        return {key: p for key, p in self._known.items() if p.withdrawn is not None}

    def _note(self, devices: Sequence[Device], holds: Iterable[Hold]) -> None:
        for device in devices:
            if device.healthy:
                self._known[device.name] = _Partition(consumed(device), device.shared)
        for hold in holds:
            # A claim consumes the counters that it was prepared with, even if the list has changed.
            if hold.consumes:
                self._known.setdefault(hold.device, _Partition(hold.consumes, hold.shared))
                self._known[hold.device].consumes = hold.consumes
        self._known = {key: p for key, p in self._known.items() if p.consumes}

    async def _settle(self) -> None:
        """Polls while it waits for a claim, since a driver may get claims but not watch them."""
        backoff = Backoff(0.25, 10.0)
        while True:
            try:
                await self._verify()
                await self._release()
            except ApiError as error:
                _log.warning("cannot tell which partitions are still allocated: %s", error)
                await backoff.sleep(at_least=error.retry_after or 0)
                continue
            if self._expiring():
                # Pause after a change too, so that a flapping list cannot flood the API server.
                await asyncio.sleep(backoff.first)
                await self._due.wait(backoff.next())
            else:
                backoff.reset()
                await self._due.wait()

    async def _verify(self) -> None:
        """Learn what the prepared claims that are still allocated prove about withdrawn devices."""
        withdrawn, verified = self._withdrawn(), self._verified
        if not withdrawn:
            return
        affected = {counter for partition in withdrawn.values() for counter in partition.consumes}
        holds = self._journal.holds(self._listed)
        for gone in verified.keys() - holds:
            del verified[gone]
        for hold in holds:
            near = hold.device in withdrawn or affected & hold.consumes.keys()
            if near and hold not in verified:
                verified[hold] = await self._allocated(hold.device, _claim(hold))
                self._on_change()
        held = {hold.device: hold for hold in holds if verified.get(hold)}
        taken = total(hold.consumes for hold in held.values())
        # Count only counters that claims consume: a set that has merely shrunk may grow again.
        free = _minus(counters(self._listed.values()), taken)
        free = {counter: amount for counter, amount in free.items() if counter in taken}
        prepared = {hold.device for hold in holds}
        for key, partition in withdrawn.items():
            if key in held and not partition.shared:
                partition.claim = _claim(held[key])
            elif key not in prepared and _exceeds(partition.consumes, free):
                self._give_back(key, partition)
        self._save()

    async def _release(self) -> None:
        for key, partition in self._expiring().items():
            if partition.claim:
                free = not await self._allocated(key, partition.claim)
            else:
                free = time.monotonic() - (partition.withdrawn or 0) >= _GRACE_SECONDS
            if free and key in self._expiring():
                self._give_back(key, partition)

    def _give_back(self, key: str, partition: _Partition) -> None:
        if self._known.get(key) is partition:  # It may have been offered again meanwhile.
            _log.info("no claim holds %s, so its counters are given back", key)
            del self._known[key]
            self._on_change()

    def _expiring(self) -> dict[str, _Partition]:
        withdrawn = self._withdrawn()
        held = {hold.device for hold in self._journal.holds(self._listed)} if withdrawn else set()
        return {
            key: partition
            for key, partition in withdrawn.items()
            if key not in held and (partition.claim or key not in self._listed)
        }

    async def _allocated(self, device: str, reference: Sequence[str]) -> bool:
        namespace, name, claim_uid = reference
        claim = await self._client.find(url("resourceclaims", namespace, name, api=RESOURCE_API))
        with expected_shape():
            return (
                claim is not None
                and uid(claim) == claim_uid
                and any(result["device"] == device for result in rules.allocated_devices(claim))
            )

    def _save(self) -> None:
        data = {
            key: {
                "consumes": [[*counter, str(n)] for counter, n in partition.consumes.items()],
                "shared": partition.shared,
                "claim": partition.claim,
            }
            for key, partition in self._known.items()
        }
        try:
            if data != self._saved:
                self._checkpoint.save(data)
                self._saved = data
        except OSError as error:  # A full disk must not keep a failed device on offer.
            _log.warning("cannot save %s: %s", self._checkpoint.path, error)


def _claim(hold: Hold) -> list[str]:
    return [hold.namespace, hold.name, hold.uid]


def _minus(have: Counts, take: Counts) -> Counts:
    return {counter: max(n - take.get(counter, _NONE), _NONE) for counter, n in have.items()}


def _exceeds(wanted: Counts, free: Counts) -> bool:
    return any(amount > free.get(counter, amount) for counter, amount in wanted.items())
