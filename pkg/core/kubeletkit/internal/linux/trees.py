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
        mount = _mount_id(folder)
        while pending or trail:
            if pending:
                name = pending.pop()
                with suppress(FileNotFoundError):
                    if not _remove_leaf(folder, name):
                        parent = os.fstat(folder)
                        folder = _step(folder, name, mount)
                        children = _children(folder)
                        trail.append((name, parent, pending))
                        pending = children
            else:
                name, parent, pending = trail.pop()
                folder = _step(folder, "..", mount)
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


def _remove_leaf(folder: int, name: str) -> bool:
    """Delete a file or an empty folder. False for a folder with something in it."""
    try:
        os.unlink(name, dir_fd=folder)
    except IsADirectoryError:
        try:
            os.rmdir(name, dir_fd=folder)
        except OSError as error:
            if error.errno == errno.ENOTEMPTY:
                return False
            raise
    return True


def _step(folder: int, name: str, mount: bytes) -> int:
    """Exchange a folder's descriptor for that of a neighbour on the same mount."""
    neighbour = _open(name, folder)
    try:
        # The device number would miss a bind mount from the same file system.
        if _mount_id(neighbour) != mount:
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
    with open(f"/proc/self/fdinfo/{descriptor}", "rb", buffering=0) as info:
        return info.read(4096).partition(b"mnt_id:")[2].split()[0]
