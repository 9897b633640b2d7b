"""The blocking face of an async class.

A `Blocking` holds the async object, and an event loop on a thread of its own. A method made by
`blocking` hands its call to that loop and waits. So any thread may call it, several at once, and
even one that runs a loop itself.
"""

import asyncio
import functools
import inspect
import threading
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from kubeletkit.core import UsageError

A = TypeVar("A", bound=AbstractAsyncContextManager[Any])
P = ParamSpec("P")
T = TypeVar("T")


class Blocking(Generic[A]):
    """Its `with` is the `async with` of `inner`. Unless `needs_with`, calls work outside it too."""

    def __init__(self, inner: A, *, needs_with: bool = True) -> None:
        self._inner = inner
        self._needs_with = needs_with
        self._entered = False
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def __enter__(self) -> Self:
        self._entered = True
        try:
            self._run(self._inner.__aenter__)
        except BaseException:
            self._stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if self._thread:
                self._run(lambda: self._inner.__aexit__(None, None, None))
        finally:
            self._stop()

    def _run(self, work: Callable[[], Awaitable[T]]) -> T:
        async def call() -> T:
            return await work()

        with self._lock:
            if self._needs_with and not self._entered:
                name = type(self).__name__.lower()
                raise UsageError(f"the {name} is not open: use it in a `with` block")
            if not (self._thread and self._thread.is_alive()):  # No thread survives a fork.
                self._start()
            future = asyncio.run_coroutine_threadsafe(call(), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, the work would otherwise go on.

    def _start(self) -> None:
        self._loop = asyncio.new_event_loop()
        stopped: Future[None] = Future()
        stopped.set_running_or_notify_cancel()
        # The thread holds no reference to us, so it also ends if we are dropped unclosed.
        self._end_loop = weakref.finalize(self, stopped.set_result, None)
        self._end_loop.atexit = False
        self._thread = threading.Thread(target=_serve, args=[self._loop, stopped], daemon=True)
        self._thread.start()

    def _stop(self) -> None:
        with self._lock:
            thread, self._thread, self._entered = self._thread, None, False
            if thread is None:
                return
            self._end_loop()
        thread.join(self._join_timeout())

    def _join_timeout(self) -> float | None:
        """How long closing waits for tasks and threads that the loop has left over."""
        return None


def blocking(
    method: Callable[Concatenate[A, P], Awaitable[T]],
) -> Callable[Concatenate[Blocking[A], P], T]:
    """An async method as a method of a `Blocking`, with the same signature and docstring."""

    def call(self: Blocking[A], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._run(lambda: method(self._inner, *args, **kwargs))

    functools.update_wrapper(call, method)
    # Documentation tools would follow `__wrapped__`, and show the method as async.
    vars(call)["__signature__"] = inspect.signature(vars(call).pop("__wrapped__"))
    return call


def _serve(loop: asyncio.AbstractEventLoop, stopped: Future[None]) -> None:
    async def wait() -> None:
        await asyncio.wrap_future(stopped)

    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.run(wait())
