"""Notices a blocked event loop, from another thread, since the loop itself cannot tell."""

import asyncio
import contextlib
import logging
import sys
import threading
import traceback
from collections.abc import Iterator

_log = logging.getLogger("kubeletkit")

BLOCKED = 5.0
"""The seconds without a turn after which a loop counts as blocked."""

_watched: set[asyncio.AbstractEventLoop] = set()


def ping(loop: asyncio.AbstractEventLoop) -> threading.Event:
    """An event that is set once `loop` takes its next turn, or at once if it is closed."""
    answered = threading.Event()
    try:
        loop.call_soon_threadsafe(answered.set)
    except RuntimeError:
        answered.set()
    return answered


def blockage(loop: asyncio.AbstractEventLoop) -> str:
    """Says what holds a blocked loop. A hook's task is named after the hook."""
    task = asyncio.current_task(loop)
    return "the event loop is blocked" + (f" by {task.get_name()}" if task else "")


@contextlib.contextmanager
def watch_loop() -> Iterator[None]:
    """Log where the running loop is whenever it is blocked, unless it is watched already."""
    loop, thread, done = asyncio.get_running_loop(), threading.get_ident(), threading.Event()
    if loop in _watched:
        yield
        return

    def watch() -> None:
        while not done.wait(BLOCKED / 2):
            answered = ping(loop)
            if answered.wait(BLOCKED) or not loop.is_running():
                continue
            if frame := sys._current_frames().get(thread):
                _log.error(
                    "%s; a hook that blocks must be a plain def, not an async def\n%s",
                    blockage(loop),
                    "".join(traceback.format_stack(frame, limit=5)).rstrip(),
                )
                answered.wait()

    threading.Thread(target=watch, name="watchdog", daemon=True).start()
    _watched.add(loop)
    try:
        yield
    finally:
        _watched.remove(loop)
        done.set()
