"""The shell around the decisions: watches, a queue, and the requests that carry out a step."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator

from kubeletkit.dra import _verbatim, rules
from kubeletkit.dra._api_client import opened
from kubeletkit.dra.controller._reconcile import (
    Create,
    Delete,
    Gates,
    Record,
    Release,
    Report,
    Reserve,
    Step,
    Unprotect,
    next_step,
)
from kubeletkit.dra.controller._world import Key, Kind, World
from kubeletkit.dra.controller.claims import CLAIM_FINALIZER
from kubeletkit.internal.kube import ApiError, Client, Events, Informer, expected_shape
from kubeletkit.internal.model import Json, uid
from kubeletkit.internal.tasks import Backoff, Tasks

_log = logging.getLogger(__name__)

_CONCURRENT_STEPS = 16


@contextlib.asynccontextmanager
async def running_controller(client: object, gates: Gates) -> AsyncIterator[None]:
    """Run the controller. The block is entered once it has listed everything that it watches.

    `client` is the path of a kubeconfig, or an `ApiClient` of the official client.
    """
    async with opened(client) as api, Tasks() as tasks:
        controller = _Controller(api, gates, tasks)
        informers = [
            Informer(api, kind.url(), functools.partial(controller.changed, kind), max_delay=2.0)
            for kind in Kind
            if gates.groups or kind is not Kind.GROUP
        ]
        tasks.spawn(controller.events.run())
        for informer in informers:
            tasks.spawn(informer.run())
        for informer in informers:
            await informer.synced.wait()
        controller.synced.set()
        _log.info("reconciling claims with %s", gates)
        yield


class _Controller:
    """Gives each object that may need a step one task, which ends when it needs none."""

    def __init__(self, client: Client, gates: Gates, tasks: Tasks) -> None:
        self.events = Events(client, "resource_claim")
        self.synced = asyncio.Event()
        self._client = client
        self._gates = gates
        self._tasks = tasks
        self._world = World()
        self._woken: dict[Key, asyncio.Event] = {}
        self._turns = asyncio.Semaphore(_CONCURRENT_STEPS)

    def changed(self, kind: Kind, old: Json | None, new: Json | None) -> None:
        for key in self._world.update(kind, old, new):
            if key not in self._woken:
                self._woken[key] = asyncio.Event()
                self._tasks.spawn(self._settle(key, self._woken[key]))
            self._woken[key].set()

    async def _settle(self, key: Key, woken: asyncio.Event) -> None:
        await self.synced.wait()
        backoff = Backoff(most=30.0)
        while woken.is_set():
            try:
                async with self._turns:
                    woken.clear()
                    succeeded = await self._step(key)
            except ApiError as error:
                # A change to the object ends our back-off early, but not the server's Retry-After.
                if error.transient:
                    await backoff.sleep(at_least=error.retry_after or 0)
                    woken.set()
                    continue
                succeeded = False
            if not succeeded:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(backoff.next()):
                        await woken.wait()
                woken.set()
        del self._woken[key]

    async def _step(self, key: Key) -> bool:
        """Take the next step, if there is one. Returns False if it is to be decided again.

        A request that fails is reported, and its `ApiError` raised.
        """
        view = self._world.view(key)
        step = next_step(view, self._gates)
        if step is None or view.object is None:
            return True
        try:
            with expected_shape():
                for other, its_uid in step.absent if isinstance(step, Release | Delete) else ():
                    found = await self._client.find(other.url())
                    if found is not None and uid(found) == its_uid:
                        return False
                await self._carry_out(step, key, view.object)
        except ApiError as error:
            if error.status in (404, 409):  # The view was stale.
                _log.debug("%s: %s", key.url(), error)
            elif isinstance(step, Create):
                prefix = step.claim["metadata"]["generateName"]
                self._report(
                    key, view.object, step.entry, f"create ResourceClaim {prefix}: {error}"
                )
            else:
                _log.warning("%s: %s", key.url(), error)
            raise
        return True

    async def _carry_out(self, step: Step, key: Key, subject: Json) -> None:
        client = self._client
        match step:
            case Create(_, claim):
                await client.create(Kind.CLAIM.url(key.namespace), claim)
            case Record(statuses):
                # No resourceVersion: others write this status all the time, but never this field.
                status = {"resourceClaimStatuses": statuses}
                patch = {"metadata": {"uid": uid(subject)}, "status": status}
                await client.patch(key.url("status"), patch)
            case Reserve(claim, consumer):
                await self._reserve(claim, [*rules.reservations(claim), consumer])
            case Release(kept, deallocate=False):
                await self._reserve(subject, kept)
            case Release():
                patch = {
                    "metadata": _version(subject),
                    "status": {"reservedFor": None, "allocation": None},
                }
                freed = await client.patch(key.url("status"), patch)
                # Not a step of its own: a claim that the scheduler is allocating looks the same.
                await self._unprotect(key, freed, CLAIM_FINALIZER)
            case Unprotect(finalizer):
                await self._unprotect(key, subject, finalizer)
            case Delete():
                await client.delete(key.url(), {"preconditions": _version(subject)})
            case Report(entry, cause):
                self._report(key, subject, entry, cause)

    async def _reserve(self, claim: Json, consumers: list[Json]) -> None:
        patch = {"metadata": _version(claim), "status": {"reservedFor": consumers}}
        await self._update(Kind.CLAIM.key(claim), patch, "status")

    async def _unprotect(self, key: Key, obj: Json, finalizer: str) -> None:
        others = [each for each in obj["metadata"]["finalizers"] if each != finalizer]
        await self._update(key, {"metadata": {**_version(obj), "finalizers": others}})

    async def _update(self, key: Key, patch: Json, subresource: str | None = None) -> None:
        if key.kind is Kind.CLAIM:
            await _verbatim.patch(self._client, key.url(subresource), patch)
        else:
            await self._client.patch(key.url(subresource), patch)

    def _report(self, key: Key, owner: Json, entry: str, cause: str) -> None:
        kind = key.kind
        message = f"{kind.title}ResourceClaim {entry}: {cause}"
        self.events.emit(
            owner, "Warning", "FailedResourceClaimCreation", message, kind=kind.title, api=kind.api
        )


def _version(obj: Json) -> Json:
    return {"resourceVersion": obj["metadata"]["resourceVersion"]}
