"""The executor behind `asyncio.to_thread` in a process that runs hooks.

The usual one is a small pool, which an `async def` hook would drain by leaving a stuck job in it
at each retry. Here a hook's jobs get threads of their own, and the hook's call knows of them.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

T = TypeVar("T")
P = ParamSpec("P")

adopter: ContextVar[Callable[[Future[Any]], bool] | None] = ContextVar("adopter", default=None)
"""Set in a hook's task. It is offered each job, and says whether that gets its own thread."""


class Executor(ThreadPoolExecutor):
    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        if not ((adopt := adopter.get()) and adopt(future)):
            return super().submit(fn, *args, **kwargs)
        return in_daemon_thread(lambda: fn(*args, **kwargs), future)


def in_daemon_thread(function: Callable[[], T], future: Future[T]) -> Future[T]:
    """Settle `future` from a new thread, for which Python does not wait at exit."""
    try:
        threading.Thread(target=settle, args=(future, function), daemon=True).start()
    except RuntimeError as error:  # The process may have no more threads.
        future.set_exception(error)
    return future


def settle(future: Future[T], function: Callable[[], T]) -> None:
    """Give `future` the outcome of `function`, unless it is cancelled already."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
