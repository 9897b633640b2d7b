"""Resizes many pods, a few at a time, over one watch.

A worker takes a pod, patches its newest copy, waits for the outcome, and reverts it if need be.
No patch is sent while the watch is down, so an outage pauses the batch and does not fail the rest.

A revert must put back exactly what the pod had, and undo nobody else's change. So with reverts on,
both patches name the version of the pod that they were made from, and are made anew on a conflict.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Collection, Coroutine, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kubeletkit.core import KubeletKitError, UsageError
from kubeletkit.internal.kube import ApiError
from kubeletkit.internal.model import Json, is_finished, name, namespace, uid
from kubeletkit.internal.tasks import Backoff, Tasks
from kubeletkit.resize import refusals
from kubeletkit.resize._sizes import as_pod, differ, sizes_of
from kubeletkit.resize._verdict import Outcome, Verdict, verdict
from kubeletkit.resize._waiting import Wait
from kubeletkit.resize._watch import PodWatch
from kubeletkit.resize.dry_run import Planner, forecast

if TYPE_CHECKING:
    from kubeletkit.resize._client import AsyncClient

_INTERRUPTED = Verdict(Outcome.INTERRUPTED)
_CONFLICTS = 10
_PARTING_SECONDS = 15.0
"""After an interruption, how long a patch on its way gets, and then a revert."""


@dataclass(frozen=True)
class Result:
    """What became of one pod in `resize_all`. True if it is `DONE` or `SKIPPED`."""

    pod: Json
    """The pod just before the resize."""
    verdict: Verdict
    applied: Json | None = None
    """What the API server stored, if it is known to have accepted the resize."""
    revert: Verdict | None = None
    """How the revert went, if one was due.

    `REFUSED`, `FAILED` and `SUPERSEDED` mean that the spec is not restored. `INTERRUPTED` means
    that it is, and that the node was not waited for.
    """

    def __bool__(self) -> bool:
        return self.verdict.outcome in (Outcome.DONE, Outcome.SKIPPED)


@dataclass
class _Attempt:
    """How far one pod has got, which an interruption must know."""

    pod: Json
    sent: Json | None = None
    """What the server may have stored."""
    applied: Json | None = None
    verdict: Verdict = _INTERRUPTED


@dataclass(frozen=True)
class Batch:
    client: AsyncClient
    watch: PodWatch
    change: Callable[[Json], object]
    timeout: float | None
    through: Collection[Outcome]
    reverts: bool
    planner: Planner | None
    """Makes it a dry run, which needs no watch."""
    on_result: Callable[[Result], object] | None

    async def run(self, pods: Sequence[Json], parallel: int) -> list[Result]:
        results: dict[str, Result] = {}

        def report(result: Result) -> None:
            results[uid(result.pod)] = result
            if self.on_result:
                self.on_result(result)

        async def work(queue: Iterator[Json]) -> None:
            for pod in queue:
                await self._take(_Attempt(pod), report)

        async with Tasks() as tasks:
            if not self.planner:
                tasks.spawn(self.watch.run())
            queue = iter(pods)
            await asyncio.wait([tasks.spawn(work(queue)) for _ in pods[:parallel]])
        return [results[uid(pod)] for pod in pods]

    async def _take(self, attempt: _Attempt, report: Callable[[Result], None]) -> None:
        revert = None
        try:
            attempt.verdict = await self._resize(attempt)
            revert = await self._revert(attempt, self.timeout, wait=True)
        except asyncio.CancelledError:
            if self._owes(attempt):  # This stands if the revert is interrupted in its turn.
                revert = Verdict(Outcome.FAILED, "it was interrupted too")
            revert = await self._revert(attempt, _PARTING_SECONDS, wait=False)
            raise
        finally:
            report(Result(attempt.pod, attempt.verdict, attempt.applied, revert))

    async def _resize(self, attempt: _Attempt) -> Verdict:
        try:
            if not self.planner:
                async with asyncio.timeout(self.timeout):
                    await self.watch.open.wait()
        except TimeoutError:
            return Verdict(Outcome.FAILED, f"nothing was sent: {self.watch.outage or 'no watch'}")
        try:
            if skipped := await self._apply(attempt):
                return Verdict(Outcome.SKIPPED, skipped)
            assert attempt.applied
            if self.planner:
                planned = await self.planner.plan(attempt.pod, attempt.applied)
                return forecast(attempt.applied, planned.fit)
        except UsageError as error:
            return Verdict(Outcome.INVALID, str(error))
        except ApiError as error:
            return _failure(attempt.pod, error)
        return await Wait(self.watch, attempt.applied, self.through).run(self.timeout, shared=True)

    async def _apply(self, attempt: _Attempt) -> str | None:
        """Sends the change, or returns why this pod needs none."""
        pod, conflicts = self.watch.pods.get(uid(attempt.pod)), 0
        while not (ended := _ended(pod)):
            assert pod
            attempt.pod = pod
            try:
                await _seen_through(self._send(attempt, as_pod(self.change(pod))))
                return None
            except ApiError as error:
                if error.transient:
                    raise
                attempt.sent = None
                if error.status not in (404, 409, 422):  # These may be about a pod that has gone.
                    raise
                pod, conflicts = await self._read(pod), conflicts + 1
                if not _ended(pod) and (error.status != 409 or conflicts == _CONFLICTS):
                    raise
        return ended

    async def _send(self, attempt: _Attempt, desired: Json) -> None:
        version = attempt.pod["metadata"]["resourceVersion"] if self.reverts else None
        attempt.sent = desired
        attempt.sent = attempt.applied = await self.client.apply(
            attempt.pod, desired, resource_version=version, dry_run=bool(self.planner)
        )

    def _owes(self, attempt: _Attempt) -> bool:
        """Whether a revert is due."""
        if not self.reverts or attempt.sent is None or _same(attempt.sent, attempt.pod):
            return False
        return attempt.verdict.outcome not in (Outcome.DONE, Outcome.GONE, Outcome.INVALID)

    async def _revert(
        self, attempt: _Attempt, seconds: float | None, *, wait: bool
    ) -> Verdict | None:
        if not self._owes(attempt):
            return None
        backoff, problem = Backoff(), "the API server does not answer"
        try:
            # A short timeout is meant for the node, and must not cost the revert.
            async with asyncio.timeout(seconds and max(seconds, _PARTING_SECONDS)):
                while True:
                    try:
                        restored = await self._restore(attempt)
                        break
                    except ApiError as error:
                        if not error.transient and error.status != 409:
                            return _failure(attempt.pod, error)
                        problem = error.message
                        await backoff.sleep(at_least=error.retry_after or 0)
        except TimeoutError:
            return Verdict(Outcome.FAILED, problem)
        if isinstance(restored, Verdict):
            return restored
        if not wait:
            return Verdict(Outcome.INTERRUPTED, "the node was not waited for")
        return await Wait(self.watch, restored, self.through).run(seconds, shared=True)

    async def _restore(self, attempt: _Attempt) -> Json | Verdict:
        """Returns the pod with its old sizes stored, or why they are not."""
        assert attempt.sent
        now = await self._read(attempt.pod)
        if ended := _ended(now):
            return Verdict(Outcome.GONE, ended)
        assert now
        if _same(now, attempt.pod):
            return now
        if not _same(now, attempt.sent) or attempt.verdict.outcome is Outcome.SUPERSEDED:
            return Verdict(Outcome.SUPERSEDED, "someone else has resized the pod since")
        version = now["metadata"]["resourceVersion"]
        stored = await self.client.apply(attempt.sent, attempt.pod, resource_version=version)
        if not _same(stored, attempt.pod):
            return Verdict(Outcome.REFUSED, "the API server stored other amounts than the old ones")
        return stored

    async def _read(self, pod: Json) -> Json | None:
        try:
            found = await self.client.get(name(pod), namespace(pod))
        except ApiError as error:
            if error.status != 404:
                raise
            return None
        return found if uid(found) == uid(pod) else None


async def _seen_through(request: Coroutine[Any, Any, None]) -> None:
    """A patch that was dropped on its way could still be stored, after the look of a revert."""
    task = asyncio.create_task(request)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        with contextlib.suppress(KubeletKitError, TimeoutError):
            await asyncio.wait_for(task, _PARTING_SECONDS)
        raise


def _ended(pod: Json | None) -> str | None:
    """Why the pod is past resizing, if it is."""
    if pod and not pod["metadata"].get("deletionTimestamp") and not is_finished(pod):
        return None
    return verdict(pod, 0).message


def _same(one: Json, other: Json) -> bool:
    return not differ(sizes_of(one), sizes_of(other))


def _failure(pod: Json, error: ApiError) -> Verdict:
    outcome = Outcome.FAILED if error.transient else Outcome.REFUSED
    cause = refusals.cause(pod, error.message)
    return Verdict(outcome, f"{error.message} ({cause})" if cause else error.message)
