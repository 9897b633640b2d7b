"""Background work by claim, repeated until it succeeds."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from kubeletkit.core import KubeletKitError
from kubeletkit.internal.hooks import error_text
from kubeletkit.internal.kube import ApiError
from kubeletkit.internal.tasks import Backoff, Signal, Tasks

_log = logging.getLogger(__name__)


class Workers:
    """Runs `step(uid)` after each `wake(uid)`, one at a time for a claim. `verb` is for the log."""

    def __init__(self, tasks: Tasks, verb: str, step: Callable[[str], Awaitable[None]]) -> None:
        self.failing: dict[str, Exception] = {}
        self._tasks = tasks
        self._verb = verb
        self._step = step
        self._due: dict[str, Signal] = {}
        self._running: set[asyncio.Task[None]] = set()

    @property
    def problem(self) -> str | None:
        for error in self.failing.values():
            if isinstance(error, ApiError) and error.status in (401, 403):
                return f"cannot {self._verb} claims: {error}"
        return None

    def wake(self, uid: str) -> None:
        if uid in self._due:
            self._due[uid].set()
        else:
            self._due[uid] = Signal()
            self._running.add(task := self._tasks.spawn(self._work(uid)))
            task.add_done_callback(self._running.discard)

    async def drain(self, seconds: float | None) -> None:
        """Wait for the work that there is now, for `seconds` at most."""
        if self._running:
            await asyncio.wait(self._running, timeout=seconds)

    async def _work(self, uid: str) -> None:
        backoff, due = Backoff(0.5, 60.0), self._due[uid]
        try:
            while True:
                try:
                    await self._step(uid)
                except Exception as error:
                    self._report(uid, error)
                    if isinstance(error, ApiError):  # News of the claim will not mend the server.
                        await backoff.sleep(at_least=error.retry_after or 0)
                    else:
                        await due.wait(backoff.next())
                    continue
                self.failing.pop(uid, None)
                if not await due.wait(0):
                    return
        finally:
            del self._due[uid]

    def _report(self, uid: str, error: Exception) -> None:
        text, earlier = error_text(error), self.failing.get(uid)
        raced = isinstance(error, ApiError) and error.status == 409
        if not raced and (earlier is None or error_text(earlier) != text):
            bug = not isinstance(error, KubeletKitError | OSError)
            _log.warning("cannot %s the claim %s yet: %s", self._verb, uid, text, exc_info=bug)
        self.failing[uid] = error
