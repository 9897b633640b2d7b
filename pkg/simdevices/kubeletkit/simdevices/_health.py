"""Which devices have been broken on purpose. A restart or a reboot mends none."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from kubeletkit.internal.store import Checkpoint, CorruptCheckpoint
from kubeletkit.simdevices._units import Unit

_log = logging.getLogger(__name__)


class Health:
    def __init__(self, units: Sequence[Unit], path: Path) -> None:
        self._units = units
        self._checkpoint = Checkpoint(path, kind="FailedDevices", version=1, sync=False)
        self._changed = asyncio.Event()
        try:
            saved = self._checkpoint.load_as(list[str]) or ()
        except CorruptCheckpoint as error:
            _log.warning(
                "%s; it is now %s, and all are healthy", error, self._checkpoint.set_aside()
            )
            saved = ()
        self.failed = frozenset(saved)

    def set(self, name: str, *, healthy: bool) -> None:
        """A whole device takes its partitions along. Raises `OSError`, having changed nothing."""
        names = {unit.name for unit in self._units if name in (unit.name, unit.card.name)}
        failed = self.failed - names if healthy else self.failed | names
        self._checkpoint.save(sorted(failed))
        self.failed = failed
        _log.info("%s is %s", name, "healthy" if healthy else "failed")
        self._changed.set()
        self._changed = asyncio.Event()

    async def follow(self) -> AsyncIterator[frozenset[str]]:
        """The names of the failed devices, now and at each change."""
        while True:
            changed = self._changed
            yield self.failed
            await changed.wait()
