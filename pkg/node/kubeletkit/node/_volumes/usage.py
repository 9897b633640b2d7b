"""The `sizeLimit` of an emptyDir on disk. As on a kubelet, only an eviction enforces it."""

import asyncio
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from kubeletkit.core import Quantity, Rejection

PERIOD_SECONDS = 10.0


async def wait_for_excess(limits: Mapping[Path, Quantity]) -> Rejection:
    """Return once a volume, whose directory has its name, holds more than its limit."""
    while True:
        await asyncio.sleep(PERIOD_SECONDS)
        for path, limit in limits.items():
            if await asyncio.to_thread(disk_usage, path) > limit.value:
                why = f'Usage of EmptyDir volume "{path.name}" exceeds the limit "{limit}". '
                return Rejection("Evicted", why)


def disk_usage(path: Path) -> int:
    """Bytes as `du -x` counts them: blocks in use, once a file, and on this file system only."""
    blocks, pending = {}, [os.fspath(path)]
    while pending:
        # The containers go on writing and deleting meanwhile.
        with suppress(OSError), os.scandir(pending.pop()) as entries:
            device = path.stat().st_dev
            for entry in entries:
                with suppress(OSError):
                    if (found := entry.stat(follow_symlinks=False)).st_dev == device:
                        blocks[found.st_ino] = found.st_blocks
                        pending += [entry.path] * entry.is_dir(follow_symlinks=False)
    return 512 * sum(blocks.values())
