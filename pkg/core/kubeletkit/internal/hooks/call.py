"""One call of a hook.

Each call has a task of its own, so a hook that cancels "the current task" hits nothing of ours,
and whatever it raises is caught before asyncio, which stops the loop for SystemExit, can see it.
Blocking code has a thread to itself as well. A pool would run dry once enough hooks were
stuck, and Python waits for a pool's threads at exit.

A thread cannot be interrupted. So a call can have its result, or be given up, before it has ended.
"""

import asyncio
import contextlib
import contextvars
import inspect
import logging
import queue
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, Self, TypeAlias

from kubeletkit.internal.hooks import HookError, clip, error_text
from kubeletkit.internal.tasks.executor import adopter
from kubeletkit.internal.tasks.service import contains_exits

_log = logging.getLogger("kubeletkit")

_Jobs: TypeAlias = queue.SimpleQueue[Callable[[], None] | None]

_MAX_ADOPTED = 32  # A hook that fans out wider is using the executor as a pool.

SLOW = 10.0
"""The seconds after which a hook is reported as running long."""


class Threads:
    """Lends daemon threads, each as its queue of jobs. One is kept, since starting one is slow."""

    def __init__(self) -> None:
        self._spare: list[_Jobs] = []

    def lend(self) -> _Jobs:
        if self._spare:
            return self._spare.pop()
        jobs: _Jobs = queue.SimpleQueue()
        threading.Thread(target=_work, args=(jobs,), name="hook", daemon=True).start()
        return jobs

    def take_back(self, idle: _Jobs) -> None:
        self.end_spare()
        self._spare.append(idle)

    def end_spare(self) -> None:
        if self._spare:
            self._spare.pop().put(None)


class HookCall:
    """Runs `body(self)`, which reaches the author's code through `invoke` and `in_thread`."""

    def __init__(
        self,
        owner: str,
        name: str,
        subject: str,
        patience: float | None,
        body: Callable[[Self], Awaitable[Any]],
        threads: Threads,
    ) -> None:
        self.name = name
        self.subject = subject
        self.title = f"{name}() for {clip(subject, 200)}" if subject else f"{name}()"
        self.patience = patience
        """The seconds after which this call holds up work, or None if it never does."""
        self.error: HookError | None = None
        self.abandoned = False
        self.ran_long = False
        self._owner = owner
        self._loop = asyncio.get_running_loop()
        self._value: Any = None
        self._ran = False
        self._began: float | None = None
        self._reminder: asyncio.TimerHandle | None = None
        self._threads = threads
        self._jobs: _Jobs | None = None
        self._unfinished_jobs = 0
        self._adopted: set[Future[Any]] = set()
        self._ended = asyncio.Event()
        self._on_end: list[Callable[[], object]] = []
        self.start_clock()
        self._task = asyncio.create_task(self._run(body), name=f"{owner}: {self.title}")
        self._task.add_done_callback(self._task_done)

    @property
    def ended(self) -> bool:
        """Whether none of the hook's code is running any more, in a task or in a thread."""
        return self._ended.is_set()

    @property
    def seconds(self) -> float:
        """For how long the hook has kept us waiting."""
        began = self._began
        return 0.0 if began is None else time.monotonic() - began

    async def result(self) -> Any:
        """What the hook returned, or else HookError. Cancelling this leaves the hook running."""
        await asyncio.wait([self._task])
        if self.error:
            raise self.error
        return self._value

    async def wait(self) -> None:
        """Wait until `ended`. Cancelling this leaves the hook running."""
        await self._ended.wait()

    def on_end(self, callback: Callable[[], object]) -> None:
        """Call `callback` on the event loop once `ended`."""
        if self.ended:
            callback()
        else:
            self._on_end.append(callback)

    def blocks_work(self) -> None:
        """Other work waits for this call, so it is a problem as soon as it runs long."""
        self.patience = min(self.patience or SLOW, SLOW)

    def abandon(self) -> None:
        """Give up: an `async def` hook is cancelled, and a thread is left to finish."""
        self.abandoned = True
        self._task.cancel()

    async def stop(self, seconds: float = 2.0) -> None:
        """Abandon the call, and give an `async def` hook `seconds` to clean up."""
        self.abandon()
        await asyncio.wait([self._task], timeout=seconds)

    def start_clock(self) -> None:
        self._began = time.monotonic()
        self._reminder = self._loop.call_later(SLOW, self._remind)

    def stop_clock(self) -> None:
        """From here on nothing waits for the hook, so it may take as long as it likes."""
        if self.seconds >= SLOW:
            self.ran_long = True
            _log.info("%s: %s took %.0f s", self._owner, self.title, self.seconds)
        if self._reminder:
            self._reminder.cancel()
        self._began = None

    async def invoke(
        self, hook: Callable[..., Any], *args: object, read: Callable[[Any], Any] | None = None
    ) -> Any:
        """Call a hook of either kind. `read` converts its answer, in the same trip to a thread."""

        def call() -> Any:
            answer = hook(*args)
            return read(answer) if read and not inspect.isawaitable(answer) else answer

        on_loop = inspect.iscoroutinefunction(hook) or inspect.isasyncgenfunction(hook)
        result = call() if on_loop else await self.in_thread(call)
        # A decorator written as a plain function can hide a coroutine too.
        if not inspect.isawaitable(result):
            return result
        return await self.beside_hook(read, await result) if read else await result

    async def beside_hook(self, function: Callable[..., Any], *args: object) -> Any:
        """Call `function` where the hook ran: in its thread, or on the loop."""
        return await self.in_thread(function, *args) if self._jobs else function(*args)

    async def in_thread(self, function: Callable[..., Any], *args: object) -> Any:
        value, error = await self.submit(function, *args)
        if error is not None:
            raise error
        return value

    def submit(
        self, function: Callable[..., Any], *args: object
    ) -> asyncio.Future[tuple[Any, BaseException | None]]:
        """Queue a job for this call's one thread. A future cannot raise every exception."""
        future = self._loop.create_future()

        def job() -> None:
            try:
                outcome = self._context.run(function, *args), None
            except BaseException as error:
                outcome = None, error  # type: ignore[assignment]
            self._on_loop(done, outcome)

        def done(outcome: tuple[Any, BaseException | None]) -> None:
            self._unfinished_jobs -= 1
            if not future.cancelled():
                future.set_result(outcome)
            elif outcome[1] is not None:
                _log.error(
                    "%s: %s failed late: %s", self._owner, self.title, error_text(outcome[1])
                )
            self._end_if_idle()

        if self._jobs is None:
            self._jobs, self._context = self._threads.lend(), contextvars.copy_context()
        self._unfinished_jobs += 1
        self._jobs.put(job)
        return future

    async def _run(self, body: Callable[[Self], Awaitable[Any]]) -> None:
        adopter.set(self._adopt)
        # What `lifespan` starts is the program's own background work, which may end the process.
        contains_exits.set(self.name != "lifespan")
        try:
            self._value = await body(self)
        except BaseException as error:
            self.error = HookError(error_text(error))
            self.error.__cause__ = error
        self._ran = True

    def _adopt(self, job: Future[Any]) -> bool:
        def done() -> None:
            self._adopted.remove(job)
            self._end_if_idle()

        if len(self._adopted) >= _MAX_ADOPTED:
            return False
        self._adopted.add(job)
        job.add_done_callback(lambda _: self._on_loop(done))
        return True

    def _on_loop(self, callback: Callable[..., None], *args: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed meanwhile.
            self._loop.call_soon_threadsafe(callback, *args)

    def _task_done(self, task: object) -> None:
        if not self._ran:
            self.error = HookError(f"{self.title} was cancelled before it began")
        if self._jobs and self._unfinished_jobs:
            self._jobs.put(None)
        elif self._jobs:
            self._threads.take_back(self._jobs)
        self._end_if_idle()

    def _end_if_idle(self) -> None:
        # A hook that returned may have left an executor's job running on purpose.
        busy = self._unfinished_jobs or (self.abandoned and self._adopted)
        if self._task.done() and not busy and not self.ended:
            self._ended.set()
            self.stop_clock()
            while self._on_end:
                self._on_end.pop(0)()

    def _remind(self) -> None:
        self.ran_long = True
        _log.warning("%s: %s has been running for %.0f s", self._owner, self.title, self.seconds)
        self._reminder = self._loop.call_later(self.seconds, self._remind)


def _work(jobs: _Jobs) -> None:
    while job := jobs.get():
        job()
