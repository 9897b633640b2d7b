"""Locks for the tasks of one driver instance, and between instances.

Those between instances are `flock`s, which the kernel frees if the holder dies.
"""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from weakref import WeakValueDictionary

from kubeletkit.internal.tasks import Backoff

_log = logging.getLogger(__name__)

_LONG_WAIT = 10.0


class Locks:
    """Locks by name, each backed by a file in `directory`.

    A file is removed on release unless `needed(name)`: a full disk may not let it be made again.
    """

    def __init__(self, directory: Path, needed: Callable[[str], bool] = lambda _: False) -> None:
        self._directory = directory
        self._needed = needed
        self._local: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def local(self, name: str) -> asyncio.Lock:
        """A lock for this process alone, granted in the order of asking."""
        return self._local.setdefault(name, asyncio.Lock())

    @contextlib.asynccontextmanager
    async def shared(self, name: str, *, wait: bool = True, who: str = "") -> AsyncIterator[None]:
        """Hold a lock against every instance. If `who` has to wait long for another, log that.

        Raises:
            BlockingIOError: the lock is taken, and `wait` is false.
        """
        path = self._directory / f"{name}.lock"
        local = self.local(path.name)
        if local.locked() and not wait:
            raise BlockingIOError
        self._directory.mkdir(mode=0o750, parents=True, exist_ok=True)
        async with local, _flock(path, os.O_RDWR | os.O_CREAT, wait, who):
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    if not self._needed(name):
                        path.unlink()

    def directory(self, who: str) -> contextlib.AbstractAsyncContextManager[None]:
        """Hold one more lock against every instance, for a moment. Call it inside `shared`."""
        return _flock(self._directory, os.O_RDONLY, True, who)


@contextlib.asynccontextmanager
async def _flock(path: Path, flags: int, wait: bool, who: str) -> AsyncIterator[None]:
    # A blocking flock would need a thread, and could not be cancelled.
    backoff, began, long = Backoff(0.005, 0.2), time.monotonic(), _LONG_WAIT
    while True:
        with _try_lock(path, flags) as locked:
            if locked:
                yield
                return
        if not wait:
            raise BlockingIOError
        if who and time.monotonic() - began > long:
            _log.warning("%s has waited %.0f s for another instance to free %s", who, long, path)
            long *= 2
        await backoff.sleep()


@contextlib.contextmanager
def _try_lock(path: Path, flags: int) -> Iterator[bool]:
    import fcntl  # Not on every platform that may import a driver's module.

    descriptor, locked = os.open(path, flags, 0o600), False
    try:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder may have removed this file between our open and our lock.
            locked = os.fstat(descriptor).st_nlink > 0
        yield locked
    finally:
        if locked:  # Closing is not enough: a child that a hook forked has the descriptor too.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
