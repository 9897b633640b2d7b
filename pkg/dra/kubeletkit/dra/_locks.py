"""Locks for the tasks of one driver instance, and between instances."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from pathlib import Path
from weakref import WeakValueDictionary

from kubeletkit.core._tasks import Backoff


class Locks:
    """Locks by name, each backed by a file in `directory` that exists while it is held."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._local: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def local(self, name: str) -> asyncio.Lock:
        """A lock for this process alone, granted in the order of asking."""
        return self._local.setdefault(name, asyncio.Lock())

    @contextlib.asynccontextmanager
    async def shared(self, name: str) -> AsyncIterator[None]:
        """Hold a lock against every instance. The kernel frees it if the holder dies."""
        path = self._directory / f"{name}.lock"
        async with self.local(path.name):
            # A blocking flock would need a thread, and could not be cancelled.
            backoff = Backoff(0.005, 0.2)
            while (descriptor := _try_lock(path)) is None:
                await backoff.sleep()
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    path.unlink()
                os.close(descriptor)


def _try_lock(path: Path) -> int | None:
    import fcntl  # Not on every platform that may import a driver's module.

    path.parent.mkdir(mode=0o750, parents=True, exist_ok=True)
    with contextlib.ExitStack() as cleanup, contextlib.suppress(BlockingIOError):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        cleanup.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The last holder may have removed this file between our open and our lock.
        if os.fstat(descriptor).st_nlink:
            cleanup.pop_all()
            return descriptor
    return None
