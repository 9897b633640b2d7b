"""Work on claims that outlasts the call that asked for it.

A kubelet hangs up after 45 s and asks again later. That must not interrupt a hook halfway, so each
attempt has a task of its own. A repeat joins the attempt that is under way. A success is in the
journal for any later repeat to find, and a failure is kept here until a caller has been told of it.
"""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple

from kubeletkit.core import KubeletKitError
from kubeletkit.dra._ownership import StillHeld
from kubeletkit.internal.hooks import error_text
from kubeletkit.internal.tasks import Tasks
from kubeletkit.proto.dra.v1.api_pb2 import Claim

_log = logging.getLogger(__name__)

_Work = Callable[[Claim], Awaitable[Any]]


class Outcome(NamedTuple):
    value: Any = None
    error: str = ""


class Attempts:
    """`counts` is by operation and result. `on_repeat(uid)` tells of a caller that has to wait."""

    def __init__(self, tasks: Tasks, on_repeat: Callable[[str], None]) -> None:
        self.counts: Counter[tuple[str, str]] = Counter()
        self._tasks = tasks
        self._on_repeat = on_repeat
        self._running: set[asyncio.Task[Outcome]] = set()
        # Only a claim's latest attempt may be joined, or a prepare could overtake an unprepare.
        self._latest: dict[str, tuple[str, asyncio.Task[Outcome]]] = {}

    async def run(self, operation: str, claims: Iterable[Claim], work: _Work) -> dict[str, Outcome]:
        """The outcome of `work` for each claim, by UID. Cancelling this leaves the work running."""
        attempts = {claim.uid: self._start(operation, claim, work) for claim in claims}
        outcomes = {uid: await asyncio.shield(task) for uid, task in attempts.items()}
        for uid, task in attempts.items():
            self._forget(uid, task)
        return outcomes

    async def drain(self, seconds: float) -> None:
        """Wait for the attempts that are under way, for `seconds` at most."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._running:
                    await asyncio.wait(self._running)

    def _start(self, operation: str, claim: Claim, work: _Work) -> asyncio.Task[Outcome]:
        match self._latest.get(claim.uid):
            case (latest, task) if latest == operation:
                self._on_repeat(claim.uid)
                return task
        task = self._tasks.spawn(self._attempt(operation, claim, work))
        self._latest[claim.uid] = operation, task
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    async def _attempt(self, operation: str, claim: Claim, work: _Work) -> Outcome:
        keep = False
        try:
            outcome = Outcome(await work(claim))
        except Exception as error:
            outcome = Outcome(error=error_text(error))
            unexpected = not isinstance(error, KubeletKitError)
            title = f"{claim.namespace}/{claim.name}"
            _log.error("cannot %s %r: %s", operation, title, outcome.error, exc_info=unexpected)
            # The device may be free by the time of the retry.
            keep = not isinstance(error, StillHeld)
        self.counts[operation, "error" if outcome.error else "ok"] += 1
        if not keep:
            self._forget(claim.uid, asyncio.current_task())
        return outcome

    def _forget(self, uid: str, task: object) -> None:
        if uid in self._latest and self._latest[uid][1] is task:
            del self._latest[uid]
