"""Calls a pool's `attach` and `detach` as allocations come and go, whenever the publisher dies.

A claim is recorded as half done before either hook runs, and its binding condition turns true only
once it is recorded as attached. So whoever holds the Lease next finds one of:

    record       the claim has that allocation    it has another, or none, or is gone
    none         attach                           attach to the new one, if any
    half done    detach, then attach              detach, then as above
    attached     write the status, if missing     detach, then as above

A claim holds its devices for as long as it has a record. The watch only says when to look: each
decision is made on a fresh record and a fresh claim.
"""

import asyncio
import contextlib
import functools
import logging
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Protocol

from kubeletkit.core import KubeletKitError
from kubeletkit.dra import _calls, _orphans, _ownership, _status, _status_writer, rules
from kubeletkit.dra._attachments import Attachment, Attachments
from kubeletkit.dra._claim import AllocatedDevice, Claim, State
from kubeletkit.dra._config import config_reader
from kubeletkit.dra._device import Device
from kubeletkit.dra._edits import read_statuses
from kubeletkit.dra._inventory import Inventory
from kubeletkit.dra._lease import Lease
from kubeletkit.dra._ownership import Hold, StillHeld
from kubeletkit.dra._status import ATTACH_FAILED, ATTACHED, Condition, DeviceStatus
from kubeletkit.dra._status_writer import Update
from kubeletkit.dra._workers import Workers
from kubeletkit.dra.protocol import RESOURCE_API
from kubeletkit.internal.hooks import error_text
from kubeletkit.internal.hooks.runner import HookRunner
from kubeletkit.internal.kube import ApiError, Client, Informer, expected_shape, url
from kubeletkit.internal.model import Json, name, namespace, uid
from kubeletkit.internal.tasks import Backoff, Tasks

_log = logging.getLogger(__name__)

_SIDE_BY_SIDE = 32
_STATE_SECONDS = 10.0


class Hooks(Protocol):
    """The part of a `NetworkPool` that concerns claims."""

    driver: str
    name: str
    config: type | None
    serialize: bool

    def attach(self, claim: Claim) -> object: ...
    def detach(self, claim: Claim) -> object: ...


class Attacher:
    """Lasts for one term as the Lease's holder. `counts` is by operation and result."""

    def __init__(
        self,
        hooks: Hooks,
        runner: HookRunner,
        client: Client,
        records: Attachments,
        inventory: Inventory,
        lease: Lease,
        counts: Counter[tuple[str, str]],
    ) -> None:
        self.known: dict[str, Attachment] = {}
        self._hooks = hooks
        self._runner = runner
        self._client = client
        self._records = records
        self._inventory = inventory
        self._lease = lease
        self._counts = counts
        self._read_config = config_reader(hooks.config)
        self._tasks = Tasks()
        self._workers = Workers(self._tasks, "attach or detach", self._step)
        self._claims = Informer(client, url("resourceclaims", api=RESOURCE_API), self._observe)
        self._turns = asyncio.Semaphore(1 if hooks.serialize else _SIDE_BY_SIDE)
        self._later: dict[str, Json] = {}
        self._busy: set[asyncio.Future[None]] = set()
        self._error: ApiError | None = None
        self._open = False

    @property
    def problem(self) -> str | None:
        for error in (self._error, self._claims.error):
            if error and not error.transient:
                return f"cannot attach or detach claims: {error}"
        return self._workers.problem

    async def run(self) -> None:
        # Before any attach, or it could take a device that a deleted claim still has.
        recorded = await self._recover()
        async with self._tasks:
            self._open = True
            try:
                for claim_uid in recorded:
                    self._workers.wake(claim_uid)
                await self._claims.run()
            finally:
                self._open = False

    async def drain(self, seconds: float) -> None:
        """Begin nothing more, and wait for what has begun, for `seconds` at most."""
        self._open = False
        if self._busy:
            await asyncio.wait(self._busy, timeout=seconds)

    def update(self, update: Update) -> None:
        for claim_uid, record in self.known.items() if self._open else ():
            later, saved = self._later.get(claim_uid, {}), record.statuses
            newer = update.applied(record.claim, self._results(record.claim), later)
            if _status_writer.merged(saved, newer) != _status_writer.merged(saved, later):
                self._later[claim_uid] = newer
                self._workers.wake(claim_uid)

    async def _recover(self) -> list[str]:
        backoff = Backoff(0.1, 30.0)
        while True:
            try:
                for claim_uid in (recorded := await self._records.uids()):
                    try:
                        await self._load(claim_uid)
                    except ApiError:
                        raise
                    except KubeletKitError:  # Damaged, which its own step reports.
                        continue
            except ApiError as error:
                _log.warning("cannot read what is attached: %s", error)
                self._error = error
                await backoff.sleep(at_least=error.retry_after or 0)
            else:
                self._error = None
                return recorded

    def _observe(self, old: Json | None, new: Json | None) -> None:
        before, after = self._allocation(old), self._allocation(new)
        lost_status = old and new and _status.stored(old).keys() - _status.stored(new).keys()
        if before != after or (after and lost_status):
            self._workers.wake(uid(new or old or {}))

    async def _step(self, claim_uid: str) -> None:
        await self._inventory.current_if_any()  # Wait for the first list before taking a turn.
        async with self._turns:
            if not self._open:
                return
            self._busy.add(done := asyncio.get_running_loop().create_future())
            try:
                with expected_shape():
                    await self._reconcile(claim_uid, self._inventory.devices)
            finally:
                self._busy.remove(done)
                done.set_result(None)

    async def _reconcile(self, claim_uid: str, offered: Mapping[str, Device]) -> None:
        record = await self._load(claim_uid)
        claim = await self._fetch(record.claim if record else self._claims.objects.get(claim_uid))
        if record and not (
            record.attached and self._allocation(claim) == self._allocation(record.claim)
        ):
            await self._detach(record, offered)
            record, claim = None, await self._fetch(claim)
        if claim is None or not self._results(claim):
            return
        if record is None:
            try:
                record = await self._attach(claim, offered)
            except (ApiError, StillHeld):
                raise
            except KubeletKitError as error:
                if self._lease.held:
                    await self._report(claim, {}, error_text(error))
                raise
        if later := self._later.get(claim_uid):
            statuses = _status_writer.merged(record.statuses, later)
            record = await self._save(replace(record, statuses=statuses))
            if self._later.get(claim_uid) is later:
                del self._later[claim_uid]
        await self._report(record.claim, record.statuses)

    async def _attach(self, claim: Json, offered: Mapping[str, Device]) -> Attachment:
        results = self._results(claim)
        for result in results:
            if result["device"] not in offered:
                raise KubeletKitError(f"the pool no longer has the device {result['device']}")
        devices = [
            _calls.allocated(claim, result, offered[result["device"]], self._read_config)
            for result in results
        ]
        others = [hold for record in self.known.values() for hold in self._holds(record.claim)]
        _ownership.check(self._holds(claim), others, offered)
        record = self.known[uid(claim)] = Attachment(claim)
        await self._save(record)
        record, statuses = await self._call("attach", uid(claim), devices, read_statuses)
        record = await self._save(replace(record, attached=True, statuses=statuses))
        _log.info("attached %s/%s", namespace(claim), name(claim))
        return record

    async def _detach(self, record: Attachment, offered: Mapping[str, Device]) -> None:
        claim = record.claim
        devices = [
            _calls.allocated(
                claim,
                result,
                offered.get(result["device"]),
                self._read_config,
                record.statuses.get(str(position)),
                lenient=True,
            )
            for position, result in enumerate(self._results(claim))
        ]
        if record.attached:
            await self._save(replace(record, attached=False))
        record, _ = await self._call("detach", uid(claim), devices, lambda *_: {})
        await self._records.remove(record)
        self._forget(uid(claim))
        _log.info("detached %s/%s", namespace(claim), name(claim))

    async def _call(
        self,
        hook: str,
        claim_uid: str,
        devices: list[AllocatedDevice],
        read: Callable[[Claim, object], Json],
    ) -> tuple[Attachment, Json]:
        """The record with the hook's state, and what `read` makes of its answer."""
        loop, values = asyncio.get_running_loop(), self.known[claim_uid].state

        async def store() -> None:
            if values != self.known[claim_uid].state:
                await self._save(replace(self.known[claim_uid], state=values))

        def save(changed: Json) -> None:
            nonlocal values
            values = changed
            if not _on_thread_of(loop):  # Only a hook in a thread can wait for the API server.
                storing = asyncio.wait_for(store(), _STATE_SECONDS)
                asyncio.run_coroutine_threadsafe(storing, loop).result()

        if not self._lease.held:
            raise KubeletKitError("this publisher has lost its Lease")
        raw, state = self.known[claim_uid].claim, State(values, save)
        claim = _calls.claim_of(raw, devices, state, _bound_node(raw))
        call = self._runner.start(
            hook,
            getattr(self._hooks, hook),
            claim,
            subject=f"{claim.namespace}/{claim.name}",
            patience=None,
            read=functools.partial(read, claim),
        )
        try:
            answer = await _calls.outcome(call)
        finally:
            self._counts[hook, "error" if call.error else "ok"] += 1
            state.close()
            # Also for a hook that was cancelled, but then an outage must not hold up the end.
            async with asyncio.timeout(_STATE_SECONDS if call.abandoned else None):
                await store()
        return self.known[claim_uid], answer

    async def _report(self, recorded: Json, statuses: Json, failure: str | None = None) -> None:
        """Tell the scheduler, unless the allocation is another by now."""
        reason = "Attached" if failure is None else "AttachFailed"
        conditions = [
            Condition(ATTACHED, failure is None, reason=reason),
            Condition(ATTACH_FAILED, failure is not None, reason=reason, message=failure or ""),
        ]
        verdict = _status.to_json(DeviceStatus(conditions=conditions))
        results = self._results(recorded)
        statuses = _status_writer.merged(statuses, {str(n): verdict for n in range(len(results))})
        claim = await self._fetch(recorded)
        if claim and self._allocation(claim) == self._allocation(recorded):
            await _status_writer.write(
                self._client, claim, _status_writer.by_key(results, statuses)
            )

    async def _fetch(self, known: Json | None) -> Json | None:
        """That very claim, as it is now."""
        claim = known and await _orphans.find_claim(self._client, known)
        if not (known and claim and uid(claim) == uid(known)):
            return None
        claim["metadata"].pop("managedFields", None)
        return claim

    async def _load(self, claim_uid: str) -> Attachment | None:
        if record := await self._records.load(claim_uid):
            self.known[claim_uid] = record
        elif claim_uid in self.known:
            self._forget(claim_uid)
        return record

    async def _save(self, record: Attachment) -> Attachment:
        self.known[uid(record.claim)] = saved = await self._records.save(record)
        return saved

    def _forget(self, claim_uid: str) -> None:
        del self.known[claim_uid]
        self._later.pop(claim_uid, None)
        for other, error in self._workers.failing.items():
            if self._open and isinstance(error, StillHeld) and claim_uid in error.holders:
                self._workers.wake(other)

    def _results(self, claim: Json) -> list[Json]:
        """Those that the scheduler expects us to attach."""
        return [
            result
            for result in rules.results_for(claim, self._hooks.driver)
            if result["pool"] == self._hooks.name
            and ATTACHED in (result.get("bindingConditions") or ())
        ]

    def _allocation(self, claim: Json | None) -> object:
        """What tells one allocation of the pool's devices from the next, or None."""
        if not (claim and (results := self._results(claim))):
            return None
        allocation = claim["status"]["allocation"]
        return results, allocation.get("nodeSelector"), allocation.get("allocationTimestamp")

    def _holds(self, claim: Json) -> list[Hold]:
        return [
            Hold(r["device"], namespace(claim), name(claim), uid(claim), bool(r.get("shareID")))
            for r in self._results(claim)
            if not r.get("adminAccess")
        ]


def _bound_node(claim: Json) -> str | None:
    match claim["status"]["allocation"].get("nodeSelector"):
        case {"nodeSelectorTerms": [{"matchFields": [{"operator": "In", "values": [str(node)]}]}]}:
            return node
    return None


def _on_thread_of(loop: asyncio.AbstractEventLoop) -> bool:
    with contextlib.suppress(RuntimeError):
        return asyncio.get_running_loop() is loop
    return False
