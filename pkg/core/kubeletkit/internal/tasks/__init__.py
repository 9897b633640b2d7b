"""Background work: who owns a task, when it wakes and how it retries."""

import asyncio
import contextlib
import inspect
import random
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

T = TypeVar("T")


class Tasks:
    """Owns tasks that run until the block ends, and cancels and awaits them then.

    A task that raises is a bug: the block is interrupted and raises that same exception.
    Unlike `asyncio.TaskGroup`, nothing is wrapped in an exception group, and the block may be
    entered and left by different tasks, as test fixtures do.
    """

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()
        self._owner: asyncio.Task[Any] | None = None
        self._failure: BaseException | None = None
        self._interrupted = False

    async def __aenter__(self) -> Self:
        self._owner = asyncio.current_task()
        return self

    async def __aexit__(self, *_: object) -> None:
        owner, self._owner = self._owner, None
        cancelled = None
        while self._running:
            for task in self._running:
                task.cancel()
            try:
                await asyncio.wait(self._running)
            except asyncio.CancelledError as interruption:  # No task may outlive the block.
                cancelled = interruption
        if self._failure is not None:
            if self._interrupted and owner is not None:
                owner.uncancel()
            raise self._failure
        if cancelled:
            raise cancelled

    def spawn(self, work: Coroutine[Any, Any, T], name: str | None = None) -> asyncio.Task[T]:
        """Start `work`. The caller may cancel the task early, and need not keep it."""
        task = asyncio.create_task(work, name=name)
        self._running.add(task)
        task.add_done_callback(self._ended)
        return task

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if task.cancelled() or task.exception() is None or self._failure is not None:
            return
        self._failure = task.exception()
        if self._owner is not None:
            self._interrupted = self._owner.cancel()


class Signal:
    """Wakes one loop. Several `set` calls before it looks count as one, and none is lost."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def set(self) -> None:
        self._event.set()

    async def wait(self, seconds: float | None = None) -> bool:
        """Wait for `set`, or for `seconds` at most. Returns whether it was set."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._event.wait()
        was_set = self._event.is_set()
        self._event.clear()
        return was_set


@dataclass
class Backoff:
    """Delays in seconds that double from `first` up to `most`, each less a random part up to half.

    The jitter keeps nodes that failed together from all trying again together.
    """

    first: float = 0.05
    most: float = 5.0
    _last: float = field(default=0.0, init=False)

    def next(self, *, at_least: float = 0.0) -> float:
        """The next delay. `at_least`, such as a server's Retry-After, may exceed `most`."""
        self._last = min(self._last * 2 or self.first, self.most)
        return max(self._last * random.uniform(0.5, 1), at_least * random.uniform(1, 1.25))

    def reset(self) -> None:
        self._last = 0.0

    async def sleep(self, *, at_least: float = 0.0) -> None:
        await asyncio.sleep(self.next(at_least=at_least))


def being_cancelled() -> bool:
    """Whether the running task was asked to stop.

    A CancelledError does not prove it: awaiting something else that was cancelled, such as a
    gRPC call whose channel closed, raises one too.
    """
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


async def call_hook(hook: Callable[..., Any], *args: object) -> Any:
    """Call back a caller, a plain `def` in a thread. Plugins and drivers use HookRunner."""
    if inspect.iscoroutinefunction(hook):
        return await hook(*args)

    def call() -> Any:
        try:
            return hook(*args)
        except StopIteration as error:  # A future cannot carry it, and would never finish.
            raise RuntimeError("the hook raised StopIteration") from error

    result = await asyncio.to_thread(call)
    # A decorator written as a plain function can hide a coroutine.
    return await result if inspect.isawaitable(result) else result
