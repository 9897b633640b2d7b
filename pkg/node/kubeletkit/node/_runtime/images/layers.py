"""Applies an image's layer to a root. No entry, link or whiteout reaches outside that root."""

import os
import posixpath
import shutil
import tarfile
from contextlib import suppress
from pathlib import Path
from typing import IO

from kubeletkit.node._runtime.confined import resolve_within
from kubeletkit.node._runtime.images.tar import ArchiveError, Tar

MAX_DEPTH = 128
_WHITEOUT = ".wh."
_OPAQUE = ".wh..wh..opq"


def apply_layer(layer: Tar, root: Path) -> None:
    written: set[Path] = set()  # A whiteout hides only what lower layers hold.
    for member, content in layer.members():
        path = _locate(root, member.name)
        if path == root:
            continue
        if path.name == _OPAQUE:
            _hide_children(path.parent, written)
        elif path.name.startswith(_WHITEOUT):
            hidden = path.name.removeprefix(_WHITEOUT)
            if hidden in ("", ".", ".."):
                raise ArchiveError(f"{member.name!r} is not a valid whiteout")
            if path.parent / hidden not in written:
                _remove(path.parent / hidden)
        elif not member.isdev():  # A container gets its devices from the node.
            _make_parents(path, root, written)
            _write(member, content, path, root)
            written.add(path)


def _locate(root: Path, name: str) -> Path:
    """Follow links as the container would, but for the last, which the entry replaces."""
    if ".." in name.split("/"):
        raise ArchiveError(f"{name[:200]!r} leads outside the image")
    parent, base = posixpath.split(posixpath.normpath("/" + name))
    if parent.count("/") <= MAX_DEPTH:
        path = resolve_within(root, parent) / base
        if len(path.parts) - len(root.parts) <= MAX_DEPTH:
            return path
    raise ArchiveError(f"{name[:200]!r} is more than {MAX_DEPTH} directories deep")


def _make_parents(path: Path, root: Path, written: set[Path]) -> None:
    for parent in reversed(path.parents[: len(path.parts) - len(root.parts) - 1]):
        if parent not in written or not parent.is_dir():
            with suppress(FileExistsError):
                parent.mkdir()
                parent.chmod(0o755)
            written.add(parent)


def _write(member: tarfile.TarInfo, content: IO[bytes] | None, path: Path, root: Path) -> None:
    if not (member.isdir() and _is_directory(path)):
        _remove(path)
    if member.islnk():
        os.link(_locate(root, member.linkname), path, follow_symlinks=False)
        return
    if member.issym():
        path.symlink_to(member.linkname)
    elif member.isdir():
        path.mkdir(exist_ok=True)
    elif content is not None:
        with path.open("xb") as file:
            shutil.copyfileobj(content, file, 1 << 16)
    else:
        raise ArchiveError(f"{member.name!r} is of an unknown type")
    with suppress(OSError, OverflowError):  # Only root can give files away.
        os.chown(path, member.uid, member.gid, follow_symlinks=False)
    if not member.issym():
        # Whoever unpacks it must be able to add to it, and to delete it.
        path.chmod(member.mode & 0o7777 | (0o700 if member.isdir() else 0))
        with suppress(OverflowError, ValueError):
            os.utime(path, (member.mtime, member.mtime))


def _hide_children(directory: Path, written: set[Path]) -> None:
    for child in list(directory.iterdir()) if _is_directory(directory) else ():
        if child in written:
            _hide_children(child, written)
        else:
            _remove(child)


def _remove(path: Path) -> None:
    if _is_directory(path):
        shutil.rmtree(path)
    else:
        with suppress(FileNotFoundError, NotADirectoryError):
            path.unlink()


def _is_directory(path: Path) -> bool:
    return not path.is_symlink() and path.is_dir()
