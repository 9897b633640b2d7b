"""Makes an author's `prepare` and `unprepare` safe against repeats, crashes and reboots.

A claim is journalled as half done before either hook runs, and as prepared only once its CDI file
is written. So wherever the process dies, the next call finds one of:

    journal                              on prepare                  on unprepare
    nothing                              the hook                    nothing to do
    half done                            unprepare, then the hook    the hook
    prepared                             the recorded answer         the hook
    prepared, then a reboot or CDI loss  the hook, with state kept   the hook

A claim holds its devices for as long as it has an entry, and gets one only if they are free.

There are three locks, taken in this order. The claim's local lock keeps its calls in order. The
lock between instances, one for the claim or with `serialize` one for all, is held for as long as a
hook's code runs, and for every write. The directory's lock makes one step of finding the devices
free and journalling them. An answer that needs no hook waits for the first lock alone.
"""

import asyncio
import contextlib
import fnmatch
import functools
import logging
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

from kubeletkit.core import KubeletKitError, KubeletPaths
from kubeletkit.dra import (
    _attributes,
    _calls,
    _journal,
    _orphans,
    _ownership,
    _status,
    _status_writer,
    rules,
)
from kubeletkit.dra._claim import AllocatedDevice, Claim, State
from kubeletkit.dra._config import config_reader
from kubeletkit.dra._device import Device, changed
from kubeletkit.dra._edits import Edits, devices_in
from kubeletkit.dra._inventory import Inventory
from kubeletkit.dra._journal import Entry, Journal, remote_name
from kubeletkit.dra._locks import Locks
from kubeletkit.dra._metadata import MetadataFiles
from kubeletkit.dra._ownership import Hold
from kubeletkit.dra._status_writer import StatusWriter
from kubeletkit.dra.protocol import RESOURCE_API
from kubeletkit.internal.cdi import CdiError
from kubeletkit.internal.cdi.files import load_spec, spec_path, write_spec
from kubeletkit.internal.hooks.call import HookCall
from kubeletkit.internal.hooks.runner import HookRunner
from kubeletkit.internal.kube import ApiError, Client, url
from kubeletkit.internal.model import Json, uid
from kubeletkit.internal.store import discard

T = TypeVar("T")

_log = logging.getLogger(__name__)

_SERIALIZE = "serialize"


class Hooks(Protocol):
    """The part of a `Driver` that concerns claims."""

    name: str
    config: type | None
    serialize: bool
    network_pools: Collection[str]
    metadata_files: bool

    def prepare(self, claim: Claim) -> object: ...
    def unprepare(self, claim: Claim) -> object: ...


@dataclass
class _Work:
    """One claim's journal entry, while this process holds the claim's lock."""

    journal: Journal
    entry: Entry

    def record(self, **changes: Any) -> None:
        entry = replace(self.entry, **changes)
        self.journal.save(uid(entry.claim), entry)
        self.entry = entry


class _Undoing(_Work):
    """Carries on when the disk is full, since `unprepare` may be what frees it."""

    def record(self, **changes: Any) -> None:
        try:
            super().record(**changes)
        except OSError as error:
            self.journal.mark_half_done(uid(self.entry.claim))
            self.entry = replace(self.entry, **changes)
            _log.warning("unpreparing %s without saving its state: %s", self.entry.title, error)


class Preparer:
    """`boot` stands in for the kernel's boot ID."""

    def __init__(
        self,
        hooks: Hooks,
        runner: HookRunner,
        journal: Journal,
        paths: KubeletPaths,
        client: Client,
        node: str,
        inventory: Inventory,
        statuses: StatusWriter,
        boot: str | None = None,
    ) -> None:
        self._hooks = hooks
        self._runner = runner
        self._journal = journal
        self._read_config = config_reader(hooks.config)
        self._client = client
        self._node = node
        self._devices = inventory.current
        self._devices_if_any = inventory.current_if_any
        self._statuses = statuses
        self._boot = boot
        self._metadata = MetadataFiles(paths.plugins / hooks.name, hooks.name)
        self._locks = Locks(paths.plugins / hooks.name, self._guards_a_claim)
        self._cdi = paths.cdi
        # A driver's name may begin with a digit, and a CDI vendor may not.
        self._kind = f"k8s.{hooks.name}/claim"
        self._running: dict[str, HookCall] = {}
        self._queued: set[str] = set()

    async def prepare(
        self, claim_namespace: str, claim_name: str, claim_uid: str
    ) -> list[tuple[Json, list[str]]]:
        """Each of the scheduler's results, and the CDI names that hand it to a container."""
        # Taken before the first wait, so that a later unprepare cannot overtake this call.
        async with self._in_order(claim_uid):
            claim = await self._fetch(claim_namespace, claim_name, claim_uid)
            entry = self._journal.load(claim_uid)
            if entry is None or self._differ(entry, claim) or not self._in_effect(entry):
                await self._devices()  # Wait before locking, or another instance waits too.
                remote = await self._network_devices(claim)
                async with self._exclusive(claim_uid):
                    entry = self._journal.load(claim_uid)
                    if entry and (entry.boot is None or self._differ(entry, claim)):
                        await self._undo(entry, await self._devices())
                        entry = None
                    if entry is None or not self._in_effect(entry):
                        entry = _with_status_of(claim, entry) if entry else Entry(claim)
                        entry = await self._do(entry, remote, await self._devices())
        return list(zip(self._results(entry.claim), entry.cdi_names, strict=False))

    async def unprepare(self, claim_uid: str, *, if_orphaned: bool = False) -> None:
        async with self._in_order(claim_uid):
            if self._journal.load(claim_uid) is None:
                # A process may have died while it wrote the first entry, and left files behind.
                with contextlib.suppress(OSError):
                    async with self._locks.shared(self._lock_name(claim_uid), wait=False):
                        if self._journal.load(claim_uid) is None:
                            self._journal.remove(claim_uid)
                return
            offered = await self._devices_if_any()
            async with self._exclusive(claim_uid):
                if entry := self._journal.load(claim_uid):
                    if if_orphaned:
                        await self._check_orphaned(entry)
                    await self._undo(entry, offered)

    async def adopt(self) -> None:
        """Give entries of the first release what they lack: a lock file, and their devices."""
        offered = await self._devices_if_any()
        for claim_uid, seen in self._journal.entries().items():
            if seen.devices:
                continue
            try:
                async with self._locks.shared(self._lock_name(claim_uid)):
                    if entry := self._journal.load(claim_uid):
                        self._journal.save(claim_uid, entry.described(self._hooks.name, offered))
            except (OSError, KubeletKitError) as error:
                _log.warning("cannot record the devices of %s: %s", seen.title, error)

    async def amend(self, claim_uid: str, statuses: Json) -> None:
        """Record later statuses for a claim, if it is prepared."""
        async with self._locks.shared(self._lock_name(claim_uid)):
            if (entry := self._journal.load(claim_uid)) and entry.boot:
                statuses = _status_writer.merged(entry.statuses, statuses)
                self._journal.save(claim_uid, replace(entry, statuses=statuses))
                self._metadata.update(entry.claim, statuses)

    def waits_for(self, claim_uid: str) -> None:
        """A call has to wait for this claim, so its hook, if one runs, is holding up work."""
        if call := self._running.get(claim_uid):
            call.blocks_work()

    async def _network_devices(self, claim: Json) -> Json:
        """What the journal is to record of the claim's devices that are in network pools."""
        results = [result for result in self._results(claim) if self._is_remote(result)]
        if not results:
            return {}
        for result in results:
            _check_bound(claim, result)
        selector = f"spec.driver={self._hooks.name},spec.nodeName="
        try:
            path = url("resourceslices", api=RESOURCE_API)
            slices = await self._client.list(path, fieldSelector=selector)
        except ApiError as error:
            raise KubeletKitError(f"cannot read the network pools: {error}") from error
        specs = sorted((found["spec"] for found in slices), key=lambda s: s["pool"]["generation"])
        published = {
            f"{spec['pool']['name']}/{device['name']}": device.get("attributes") or {}
            for spec in specs
            for device in spec.get("devices") or ()
        }
        # One that is withdrawn by now is still the claim's.
        return {key: {"attributes": published.get(key, {})} for key in map(remote_name, results)}

    def _is_remote(self, result: Json) -> bool:
        pool, patterns = result["pool"], self._hooks.network_pools
        return pool != self._node and any(fnmatch.fnmatchcase(pool, each) for each in patterns)

    def _allocated(
        self, entry: Entry, offered: Mapping[str, Device], *, undoing: bool = False
    ) -> list[AllocatedDevice]:
        devices = []
        for position, result in enumerate(self._results(entry.claim)):
            device = offered.get(result["device"]) if result["pool"] == self._node else None
            if remote := entry.devices.get(remote_name(result)):
                attributes = _attributes.from_json(remote["attributes"])
                device = changed(Device(result["device"]), attributes=attributes)
            if not (device or undoing):
                hint = "" if result["pool"] == self._node else ", nor is its pool in network_pools"
                raise KubeletKitError(
                    f"the device {remote_name(result)} is not among those that "
                    f"this driver now has on node {self._node}{hint}"
                )
            status = entry.statuses.get(str(position))
            devices.append(
                _calls.allocated(
                    entry.claim, result, device, self._read_config, status, lenient=undoing
                )
            )
        return devices

    async def _do(self, entry: Entry, remote: Json, offered: Mapping[str, Device]) -> Entry:
        entry = replace(entry, devices=remote).described(self._hooks.name, offered)
        devices = self._allocated(entry, offered)
        claim_uid, work = uid(entry.claim), _Work(self._journal, entry)
        async with self._locks.directory(entry.title):
            others = [hold for hold in self._holds(offered) if hold.uid != claim_uid]
            _ownership.check(list(work.entry.holds(self._hooks.name)), others, offered)
            work.record()

        edits = await self._call("prepare", work, devices, Edits.read)
        for variable, setters in edits.conflicts():
            _log.warning(
                "%s: %s set the variable %r differently, and a container gets only one value. "
                "Give each device its own variable, or set it once for the claim as a whole",
                entry.title,
                " and ".join(setters),
                variable,
            )
        statuses = _status_writer.merged(entry.statuses, edits.statuses)
        if self._hooks.metadata_files:
            edits = edits.plus(self._metadata.write(edits.claim, statuses))
        spec, cdi_names = edits.to_cdi(self._kind)
        if spec:
            write_spec(self._cdi, spec, claim_uid)
        work.record(boot=self._this_boot(), cdi_names=cdi_names, statuses=statuses)
        self._statuses.prepared(work.entry)
        _log.info("prepared %s", entry.title)
        return work.entry

    def _holds(self, offered: Mapping[str, Device]) -> list[Hold]:
        """Where an entry is damaged, the CDI file still tells which devices containers have."""
        holds = self._journal.holds(offered)
        for claim_uid in self._journal.unknown():
            with contextlib.suppress(CdiError):
                spec = load_spec(spec_path(self._cdi, self._kind, claim_uid))
                for device in devices_in(spec, claim_uid):
                    holds.append(Hold(device, "?", "?", claim_uid).of(offered))
        return holds

    async def _undo(self, entry: Entry, offered: Mapping[str, Device]) -> None:
        devices = self._allocated(entry, offered, undoing=True)
        work = _Undoing(self._journal, entry)
        work.record(boot=None)
        discard(self._spec_file(entry))
        await self._call("unprepare", work, devices, lambda *_: None)
        self._metadata.remove(uid(entry.claim))
        self._journal.remove(uid(entry.claim))
        self._statuses.unprepared(entry)
        _log.info("unprepared %s", entry.title)

    async def _call(
        self,
        hook: str,
        work: _Work,
        devices: list[AllocatedDevice],
        read: Callable[[Claim, object], T],
    ) -> T:
        """`read` the hook's answer. Even if cancelled, this ends only when the hook has."""

        def save(values: Json) -> None:
            if values != work.entry.state:
                work.record(state=values)

        title, state = work.entry.title, State(work.entry.state, save)
        claim = _calls.claim_of(work.entry.claim, devices, state, self._node)
        call = self._runner.start(
            hook,
            getattr(self._hooks, hook),
            claim,
            subject=title,
            patience=None,
            read=functools.partial(read, claim),
        )
        self._running[claim.uid] = call
        if self._hooks.serialize and self._queued:
            call.blocks_work()
        try:
            return cast(T, await _calls.outcome(call))
        finally:
            del self._running[claim.uid]
            try:
                state.close()
            except Exception as error:
                if not call.error:
                    raise
                _log.error("cannot save the state of %s: %s", title, error)

    async def _check_orphaned(self, entry: Entry) -> None:
        """The claim may have been allocated and asked for again while its clean-up queued."""
        current = await _orphans.find_claim(self._client, entry.claim)
        if current and _orphans.has_allocation_of(current, entry.claim):
            raise KubeletKitError("it is allocated again")

    async def _fetch(self, claim_namespace: str, claim_name: str, claim_uid: str) -> Json:
        what = f"ResourceClaim {claim_namespace}/{claim_name}"
        try:
            path = url("resourceclaims", claim_namespace, claim_name, api=RESOURCE_API)
            claim = await self._client.get(path)
        except ApiError as error:
            raise KubeletKitError(f"cannot read {what}: {error}") from error
        if uid(claim) != claim_uid:
            raise KubeletKitError(f"{what} was replaced: its UID is {uid(claim)}, not {claim_uid}")
        if not self._results(claim):
            raise KubeletKitError(f"{what} is not allocated any device of {self._hooks.name}")
        claim["metadata"].pop("managedFields", None)
        return claim

    def _in_order(self, claim_uid: str) -> asyncio.Lock:
        _journal.check_uid(claim_uid)
        self.waits_for(claim_uid)
        return self._locks.local(claim_uid)

    @contextlib.asynccontextmanager
    async def _exclusive(self, claim_uid: str) -> AsyncIterator[None]:
        if self._hooks.serialize:
            for call in self._running.values():
                call.blocks_work()
        self._queued.add(claim_uid)
        try:
            async with self._locks.shared(self._lock_name(claim_uid), who=f"claim {claim_uid}"):
                self._queued.remove(claim_uid)
                yield
        finally:
            self._queued.discard(claim_uid)

    def _lock_name(self, claim_uid: str) -> str:
        return _SERIALIZE if self._hooks.serialize else claim_uid

    def _guards_a_claim(self, lock: str) -> bool:
        return lock in map(self._lock_name, self._journal.uids())

    def _results(self, claim: Json) -> list[Json]:
        return rules.results_for(claim, self._hooks.name)

    def _differ(self, entry: Entry, claim: Json) -> bool:
        """A claim whose pod was force-deleted can be allocated anew before it is unprepared."""
        return self._results(entry.claim) != self._results(claim)

    def _this_boot(self) -> str:
        return self._boot or _journal.current_boot()

    def _in_effect(self, entry: Entry) -> bool:
        same_boot = entry.boot == self._this_boot()
        ours = any(name.startswith(f"{self._kind}=") for each in entry.cdi_names for name in each)
        return same_boot and (not ours or self._spec_file(entry).exists())

    def _spec_file(self, entry: Entry) -> Path:
        return spec_path(self._cdi, self._kind, uid(entry.claim))


def _with_status_of(claim: Json, entry: Entry) -> Entry:
    """A pool may have changed its devices' status since the claim was first prepared."""
    status = entry.claim["status"] | {"devices": list(_status.stored(claim).values())}
    return replace(entry, claim=entry.claim | {"status": status})


def _check_bound(claim: Json, result: Json) -> None:
    """A pod that names its node skips the scheduler, and with it the wait for `attach`."""
    conditions = _status.stored(claim).get(_status.key_of(result), {}).get("conditions") or ()
    true = {condition["type"] for condition in conditions if condition["status"] == "True"}
    for condition in result.get("bindingConditions") or ():
        if condition not in true:
            raise KubeletKitError(f"the device {remote_name(result)} still waits for {condition}")
