"""Scans a resource's files again whenever they may have changed."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from kubeletkit.deviceplugin.host._config import HostResource
from kubeletkit.deviceplugin.host.scan import Unit, is_glob
from kubeletkit.internal.rpc.files import DirectoryWatch
from kubeletkit.internal.tasks import Signal, Tasks

_log = logging.getLogger(__package__)

T = TypeVar("T")

# Neither sysfs nor the target of a symbolic link raises an event in a watched directory.
RESCAN_PERIOD = 10.0


@dataclass(frozen=True)
class Found(Generic[T]):
    units: Sequence[Unit]
    offer: Callable[[], T] = field(compare=False)
    """Makes the list of devices."""
    detail: object = None
    """Whatever else the list depends on."""


class Rescanner:
    """`title` is what the log calls the resource."""

    def __init__(self, resource: HostResource, root: Path, title: str) -> None:
        self._directories = _directories(resource, root)
        self._title = title
        self._changed = Signal()

    @contextlib.asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        async def notice(watch: DirectoryWatch) -> None:
            async for _ in watch:
                self._changed.set()

        with contextlib.ExitStack() as stack:
            async with Tasks() as tasks:
                for directory, depth in self._directories:
                    tasks.spawn(notice(stack.enter_context(DirectoryWatch(directory, depth=depth))))
                yield

    async def offers(self, scan: Callable[[], Found[T]]) -> AsyncGenerator[T, None]:
        """The first scan's offer, and that of each which differs from the one before."""
        known = None
        while True:
            if (found := await asyncio.to_thread(scan)) != known:
                if not found.units:
                    _log.warning("%s: nothing matches at the moment", self._title)
                known = found
                yield await asyncio.to_thread(found.offer)
            await self._changed.wait(RESCAN_PERIOD)


def _directories(resource: HostResource, root: Path) -> set[tuple[Path, int]]:
    """Where a change can alter the scan: each directory, and how many levels below it."""
    found = {(root / "dev/bus/usb", 1)} if resource.usb else set()
    if any(match.files for match in resource.usb):
        found |= {(root / "dev", 0), (root / "dev/input", 0)}
    members = [member.path for group in resource.groups for member in group.members]
    for pattern in (*resource.paths, *members):
        parents = Path(pattern).parents or [Path(pattern)]
        found.add(next((p, depth) for depth, p in enumerate(parents) if not is_glob(str(p))))
    return found
