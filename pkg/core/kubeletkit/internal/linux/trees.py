"""Deleting a tree that containers have written to. Linux only."""

import errno
import os
from contextlib import suppress
from pathlib import Path


def remove_tree(path: Path) -> None:
    """Delete a file or folder, if it exists, following no link and crossing no mount.

    It holds one folder open at a time, so any depth will do. Raises `OSError`, whose `filename`
    is the entry that could not be deleted.
    """
    try:
        folder = _open(path.parent)
    except FileNotFoundError:
        return
    name, pending = path.name, [path.name]
    # For each folder entered: its name, its parent, and its siblings that are still to go.
    trail: list[tuple[str, os.stat_result, list[str]]] = []
    try:
        while pending or trail:
            if pending:
                name = pending.pop()
                with suppress(FileNotFoundError):
                    try:
                        os.unlink(name, dir_fd=folder)
                    except IsADirectoryError:
                        parent = os.fstat(folder)
                        folder = _step(folder, name)
                        children = _children(folder)
                        trail.append((name, parent, pending))
                        pending = children
            else:
                name, parent, pending = trail.pop()
                folder = _step(folder, "..")
                if not os.path.samestat(os.fstat(folder), parent):
                    raise OSError(errno.ESTALE, "it was moved meanwhile")
                with suppress(FileNotFoundError):
                    os.rmdir(name, dir_fd=folder)
    except OSError as error:
        where = os.path.join(path.parent, *(entered for entered, _, _ in trail), name)
        busy = error.errno == errno.EBUSY
        cause = "something is mounted there; unmount it and try again" if busy else error.strerror
        raise OSError(error.errno, cause, where) from None
    finally:
        os.close(folder)


def _open(path: Path | str, parent: int | None = None) -> int:
    return os.open(path, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)


def _step(folder: int, name: str) -> int:
    """Exchange a folder's descriptor for that of a neighbour on the same mount."""
    neighbour = _open(name, folder)
    try:
        # The device number would miss a bind mount from the same file system.
        if _mount_id(neighbour) != _mount_id(folder):
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
    except BaseException:
        os.close(neighbour)
        raise
    os.close(folder)
    return neighbour


def _children(folder: int) -> list[str]:
    path = f"/proc/self/fd/{folder}"
    with suppress(FileNotFoundError):
        os.chmod(path, 0o700)  # Containers leave read-only folders.
        return os.listdir(path)
    return []


def _mount_id(descriptor: int) -> bytes:
    with open(f"/proc/self/fdinfo/{descriptor}", "rb") as info:
        return next(line for line in info if line.startswith(b"mnt_id:"))
