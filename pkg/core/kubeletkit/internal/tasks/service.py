"""What a plugin or driver needs to be a well-behaved process: it logs, and it stops when told."""

import asyncio
import contextlib
import contextvars
import logging
import os
import signal
import sys
import threading
import time
from contextlib import AbstractAsyncContextManager
from typing import Any

from kubeletkit.core import KubeletKitError, UsageError
from kubeletkit.internal.tasks import watchdog
from kubeletkit.internal.tasks.executor import Executor
from kubeletkit.internal.tasks.program import log_to_stderr, on_stop_signal, stop_signals

_log = logging.getLogger("kubeletkit")

_CLOSE_TIMEOUT = 5.0
_BLOCKED_TIMEOUT = 20.0

contains_exits = contextvars.ContextVar("contains_exits", default=False)
"""Whether `run` goes on after a SystemExit in a task that is started from here."""


def run(service: AbstractAsyncContextManager[object]) -> None:
    """Keep `service` entered until the process is told to stop, then leave it and return.

    Logs go to stderr unless logging is already set up. A KubeletKitError is logged as one
    sentence and ends the process with status 1, or 2 for a UsageError. A second signal ends
    the process at once, and nothing that is stuck holds it up for long. A SystemExit leaves
    `service` and is then raised, unless it comes from a task that `contains_exits` covers.
    """
    log_to_stderr()
    runner, status = asyncio.Runner(), 1
    runner.get_loop().set_default_executor(Executor())
    try:
        _hold(runner.get_loop(), service)
        status = 0
    except KubeletKitError as error:
        if isinstance(error.__cause__, SystemExit):  # From `lifespan`, with the author's status.
            raise error.__cause__ from None
        _log.error("%s", error)
        status = 2 if isinstance(error, UsageError) else 1
        raise SystemExit(status) from None
    finally:
        # Closing waits for tasks that ignore their cancellation, and for the executor's pool.
        reason = "a task or thread that a hook started is stuck"
        deadline = threading.Timer(_CLOSE_TIMEOUT, _exit, (status, reason, sys.exception()))
        deadline.start()
        try:
            runner.close()
        finally:
            deadline.cancel()


def _hold(loop: asyncio.AbstractEventLoop, service: AbstractAsyncContextManager[object]) -> None:
    async def stay() -> None:
        async with service:
            await asyncio.Event().wait()

    def stop(received: signal.Signals) -> None:
        _log.info("stopping on %s", received.name)
        task.cancel()

    # Unlike `stop`, this runs even while a hook blocks the loop.
    def signalled(*_: object) -> None:
        for number in stop_signals():
            signal.signal(number, signal.SIG_DFL)
        threading.Thread(target=exit_if_blocked, daemon=True).start()

    def exit_if_blocked() -> None:
        while not task.done():
            if not watchdog.ping(loop).wait(_BLOCKED_TIMEOUT):
                _exit(1, watchdog.blockage(loop))
            time.sleep(1)

    def start_task(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
        started = asyncio.Task(work, loop=loop, **options)
        if contains_exits.get():
            of_hooks.add(started)
            started.add_done_callback(of_hooks.discard)
        return started

    of_hooks: set[asyncio.Task[Any]] = set()
    asked: BaseException | None = None
    loop.set_task_factory(start_task)
    # Cancelling, unlike a flag, also interrupts a start-up that is stuck.
    task = loop.create_task(stay())
    on_stop_signal(loop, stop)
    for number in stop_signals():
        signal.signal(number, signalled)
    while not task.done():
        try:
            with contextlib.suppress(asyncio.CancelledError):
                loop.run_until_complete(task)
        except (SystemExit, KeyboardInterrupt) as error:
            # asyncio stops the loop when any task raises these, such as one that a hook started
            # with `gather`. Whoever awaits that task gets the error once the loop goes on.
            if any(t.done() and not t.cancelled() and t.exception() is error for t in of_hooks):
                _log.error("a hook's task raised %.200r, which does not stop the process", error)
            elif asked is None:
                asked = error
                task.cancel()
    if asked:
        raise asked
    if not task.cancelled():
        task.result()


def _exit(status: int, reason: str, error: BaseException | None = None) -> None:
    try:
        trace = None if isinstance(error, SystemExit) else error
        _log.error("exiting without waiting: %s", reason, exc_info=trace)
        sys.stdout.flush()
    finally:
        os._exit(status)
