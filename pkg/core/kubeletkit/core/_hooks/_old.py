"""Authors' hooks that yield, whether written with `async def` or with a `def` that may block."""

import asyncio
import concurrent.futures
import contextlib
import inspect
import queue
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from kubeletkit.core._tasks import call_hook


@contextlib.contextmanager
def stray_cancellation_fails() -> Iterator[None]:
    """Make an error of a CancelledError that nobody asked this task for.

    A hook gets one by awaiting a task of its own that was cancelled. Let through, it would end
    our task in silence, and gRPC would never answer the call.
    """
    try:
        yield
    except asyncio.CancelledError as error:
        task = asyncio.current_task()
        if task is None or task.cancelling():
            raise
        raise RuntimeError("the hook raised CancelledError") from error


@contextlib.asynccontextmanager
async def around_hook(hook: Callable[[], Any]) -> AsyncIterator[None]:
    """Run a hook up to its one `yield` on entry, and the rest on exit, however the block ends.

    A hook that returns a context manager will do too.
    """
    manager = await _begin(hook)
    if inspect.isasyncgen(manager):
        manager = contextlib.asynccontextmanager(lambda steps: steps)(manager)
    elif inspect.isgenerator(manager):
        manager = contextlib.contextmanager(lambda steps: steps)(manager)
    # The hook is not shown the block's exception, or code after a bare `yield` would not run.
    if isinstance(manager, contextlib.AbstractAsyncContextManager):
        await manager.__aenter__()
        try:
            yield
        finally:
            await manager.__aexit__(None, None, None)
    elif isinstance(manager, contextlib.AbstractContextManager):
        with _own_thread() as call:
            await call(manager.__enter__)
            try:
                yield
            finally:
                await call(manager.__exit__, None, None, None)
    else:
        yield


async def _begin(hook: Callable[[], Any]) -> Any:
    lazy = inspect.isasyncgenfunction(hook) or inspect.isgeneratorfunction(hook)
    with stray_cancellation_fails():
        return hook() if lazy else await call_hook(hook)


@contextlib.contextmanager
def _own_thread() -> Iterator[Callable[..., "asyncio.Future[Any]"]]:
    """Make calls in order on one thread that, unlike an executor's, cannot hold up the exit."""
    jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

    def work() -> None:
        while job := jobs.get():
            job()

    def call(function: Callable[..., object], *args: object) -> "asyncio.Future[Any]":
        outcome: concurrent.futures.Future[object] = concurrent.futures.Future()
        outcome.set_running_or_notify_cancel()

        def job() -> None:
            try:
                outcome.set_result(function(*args))
            except BaseException as error:
                outcome.set_exception(error)

        jobs.put(job)
        return asyncio.wrap_future(outcome)

    threading.Thread(target=work, name="kubeletkit hook", daemon=True).start()
    try:
        yield call
    finally:
        jobs.put(None)
