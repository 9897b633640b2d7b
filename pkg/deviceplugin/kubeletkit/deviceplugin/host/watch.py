"""Tells when a resource's files may have changed."""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

from kubeletkit.deviceplugin.host._config import HostResource
from kubeletkit.deviceplugin.host.scan import is_glob
from kubeletkit.internal.rpc.files import DirectoryWatch
from kubeletkit.internal.tasks import Signal, Tasks

# Neither sysfs nor the target of a symbolic link raises an event in a watched directory.
RESCAN_PERIOD = 10.0


@contextlib.asynccontextmanager
async def watching(resource: HostResource, root: Path, changed: Signal) -> AsyncIterator[None]:
    async def notice(watch: DirectoryWatch) -> None:
        async for _ in watch:
            changed.set()

    with contextlib.ExitStack() as stack:
        async with Tasks() as tasks:
            for directory, depth in _directories(resource, root):
                tasks.spawn(notice(stack.enter_context(DirectoryWatch(directory, depth=depth))))
            yield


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
