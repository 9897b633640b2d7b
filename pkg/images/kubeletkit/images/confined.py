"""Paths inside a tree whose symlinks were made by someone else."""

import errno
import os
from pathlib import Path

_MAX_LINK_HOPS = 40


def resolve_within(root: Path, path: str) -> Path:
    """Resolve `path` as if `root` were `/`. The result is below `root` and passes no symlink."""
    base = os.fspath(root)
    parts: list[str] = []
    pending, hops = path.split("/")[::-1], 0
    while pending:
        part = pending.pop()
        if part == "..":
            del parts[-1:]
        elif part not in ("", "."):
            step = "/".join([base, *parts, part])
            if not os.path.islink(step):
                parts.append(part)
                continue
            if (hops := hops + 1) > _MAX_LINK_HOPS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
            target = os.readlink(step)
            pending += target.split("/")[::-1]
            if target.startswith("/"):
                parts.clear()
    return root.joinpath(*parts)
