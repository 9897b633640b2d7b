"""Gets device statuses from the journal onto their claims, without holding up a `prepare`."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

from kubeletkit.dra import _orphans, _status, _verbatim, rules
from kubeletkit.dra._claim import AllocatedDevice
from kubeletkit.dra._journal import Entry, Journal
from kubeletkit.dra._provider import LISTENERS, Provider
from kubeletkit.dra._status import Key
from kubeletkit.dra._workers import Workers
from kubeletkit.dra.protocol import RESOURCE_API
from kubeletkit.internal.kube import ApiError, Client, expected_shape, timestamp, url
from kubeletkit.internal.model import Json, name, namespace, uid
from kubeletkit.internal.tasks import Tasks

_log = logging.getLogger(__name__)

_DRAIN_SECONDS = 2.0


@dataclass(frozen=True)
class Update:
    """A call of `set_status`. Without `claim_uid`, it is for every claim that has the device."""

    device: str | AllocatedDevice
    claim_uid: str | None
    status: Json

    def applied(self, claim: Json, results: list[Json], statuses: Json) -> Json:
        """`statuses`, which are by position in `results`, with this one merged in."""
        return statuses | {
            str(position): _status.merged(statuses.get(str(position), {}), self.status)
            for position, result in enumerate(results)
            if self.claim_uid in (None, uid(claim)) and self._is_for(result)
        }

    def _is_for(self, result: Json) -> bool:
        if isinstance(device := self.device, str):
            return bool(result["device"] == device)
        return _status.key_of(result)[1:] == (device.pool, device.name, device.share_id)


@contextlib.contextmanager
def listening(provider: Provider, receive: Callable[[Update], None]) -> Iterator[None]:
    """Have the provider's `set_status` reach `receive`, on this event loop."""
    loop = asyncio.get_running_loop()

    def listener(device: str | AllocatedDevice, claim_uid: str | None, status: Json) -> None:
        loop.call_soon_threadsafe(receive, Update(device, claim_uid, status))

    # Past `__setattr__`, since an author's class may be a frozen dataclass.
    listeners = vars(provider).setdefault(LISTENERS, [])
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.remove(listener)


def merged(earlier: Json, later: Json) -> Json:
    """For the statuses of a claim's devices, by position."""
    return earlier | {at: _status.merged(earlier.get(at, {}), new) for at, new in later.items()}


def by_key(results: list[Json], statuses: Json) -> dict[Key, Json]:
    return {_status.key_of(results[int(at)]): status for at, status in statuses.items()}


async def write(
    client: Client, claim: Json, updates: Mapping[Key, Json], cleared: Collection[Key] = ()
) -> None:
    """Change `status.devices`, unless it is right. Fails with 409 if `claim` is not current."""
    entries = _status.entries(claim, updates, cleared, timestamp())
    if entries == list(_status.stored(claim).values()):
        return
    path = url("resourceclaims", namespace(claim), name(claim), "status", api=RESOURCE_API)
    version = {"resourceVersion": claim["metadata"]["resourceVersion"]}
    patch = {"metadata": version, "status": {"devices": entries}}
    try:
        stored = await _verbatim.patch(client, path, patch)
    except ApiError as error:
        # Kubernetes 1.36 reports a missing permission on resourceclaims/driver as invalid input.
        if error.status == 422 and "resourceclaims/driver" in error.message:
            raise ApiError(403, error.message, error.body) from error
        raise
    if entries and stored and not _status.stored(stored):
        _log.warning(
            "the API server drops the status of devices: "
            "turn on the feature gate DRAResourceClaimDeviceStatus"
        )


class StatusWriter:
    """`amend(uid, statuses)` merges later statuses into a prepared claim's journal entry."""

    def __init__(
        self,
        client: Client,
        journal: Journal,
        driver: str,
        node: str,
        amend: Callable[[str, Json], Awaitable[None]],
    ) -> None:
        self._client = client
        self._journal = journal
        self._driver = driver
        self._node = node
        self._amend = amend
        self._tasks = Tasks()
        self.workers = Workers(self._tasks, "report on", self._step)
        self._later: dict[str, Json] = {}
        # Unprepared claims, and the entries that they still show.
        self._stale: dict[str, tuple[Json, set[Key]]] = {}
        self._open = False

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self._tasks:
            self._open = True
            # An earlier process may have died between the journal and the API.
            for claim_uid in self._later.keys() | {
                claim_uid for claim_uid, entry in self._journal.entries().items() if entry.statuses
            }:
                self._wake(claim_uid)
            try:
                yield
            finally:
                self._open = False
                await self.workers.drain(_DRAIN_SECONDS)

    def update(self, update: Update) -> None:
        for claim_uid, entry in self._journal.entries().items():
            later = self._later.get(claim_uid, {})
            newer = update.applied(entry.claim, self._results(entry), later)
            if merged(entry.statuses, newer) != merged(entry.statuses, later):
                self._later[claim_uid] = newer
                self._wake(claim_uid)

    def prepared(self, entry: Entry) -> None:
        if entry.statuses:
            self._wake(uid(entry.claim))

    def unprepared(self, entry: Entry) -> None:
        """The status of a network-attached device stays, since other nodes may be using it."""
        self._later.pop(uid(entry.claim), None)
        keys = by_key(self._results(entry), entry.statuses)
        if local := {key for key in keys if key[1] == self._node}:
            self._stale[uid(entry.claim)] = entry.claim, local
            self._wake(uid(entry.claim))

    def _wake(self, claim_uid: str) -> None:
        if self._open:
            self.workers.wake(claim_uid)

    async def _step(self, claim_uid: str) -> None:
        if later := self._later.get(claim_uid):
            await self._amend(claim_uid, later)
            if self._later.get(claim_uid) is later:
                del self._later[claim_uid]
        entry, stale = self._journal.load(claim_uid), self._stale.get(claim_uid)
        known, cleared = stale or (entry.claim if entry else None, set())
        with expected_shape():
            current = known and await _orphans.find_claim(self._client, known)
            if current and uid(current) == claim_uid:
                updates = {}
                if entry and entry.boot and _orphans.has_allocation_of(current, entry.claim):
                    updates = by_key(self._results(entry), entry.statuses)
                await write(self._client, current, updates, cleared)
        if self._stale.get(claim_uid) is stale:
            self._stale.pop(claim_uid, None)

    def _results(self, entry: Entry) -> list[Json]:
        return rules.results_for(entry.claim, self._driver)
