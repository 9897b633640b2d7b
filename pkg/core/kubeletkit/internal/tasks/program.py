"""What all of our programs do alike: where they log, and which signals stop them."""

import asyncio
import contextlib
import logging
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")


def log_to_stderr(command: str | None = None) -> None:
    """Set up logging, unless that is done: timed lines, or for a `command` its warnings alone."""
    logging.basicConfig(
        level=logging.WARNING if command else logging.INFO,
        format=f"{command}: %(message)s" if command else "%(asctime)s %(levelname)s %(message)s",
    )


def stop_signals() -> set[signal.Signals]:
    """The signals that ask this process to stop. Under `nohup`, a hangup is not one."""
    names = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")  # Windows lacks the last two.
    return {
        number
        for number in signal.Signals
        if number.name in names
        and (number.name != "SIGHUP" or signal.getsignal(number) is not signal.SIG_IGN)
    }


def on_stop_signal(
    loop: asyncio.AbstractEventLoop, stop: Callable[[signal.Signals], object], ctrl_c: bool = True
) -> None:
    """Have `loop` call `stop` at the first stop signal. Ctrl-C is left alone unless `ctrl_c`."""
    stopping = False

    def once(number: signal.Signals) -> None:
        nonlocal stopping
        # A closing terminal hangs up twice, which must not cut the clean-up short.
        if not stopping:
            stopping = True
            stop(number)

    for number in stop_signals():
        if ctrl_c or number != signal.SIGINT:
            loop.add_signal_handler(number, once, number)


async def until_signalled() -> None:
    """Wait for a stop signal."""
    received = asyncio.Event()
    on_stop_signal(asyncio.get_running_loop(), lambda _: received.set())
    await received.wait()


def run_until_terminated(main: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, but any stop signal lets `main` clean up as Ctrl-C does, then exits."""
    received: list[int] = []

    async def guarded() -> T:
        task = asyncio.current_task()
        assert task

        def stop(number: int) -> None:
            received.append(number)
            task.cancel()

        on_stop_signal(task.get_loop(), stop, ctrl_c=False)
        return await main

    try:
        return asyncio.run(guarded())
    except asyncio.CancelledError:
        if received:
            raise SystemExit(128 + received[0]) from None
        raise


@contextlib.contextmanager
def exit_on_stop_signal() -> Iterator[None]:
    """For blocking code: a stop signal unwinds the stack as Ctrl-C does, unless it is ignored."""

    def leave(number: int, _: object) -> NoReturn:
        raise SystemExit(128 + number)

    may_handle = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as stack:
        for number in stop_signals():
            if may_handle and signal.getsignal(number) is signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, leave))
        yield
