"""Applies an image's layer to a root. No entry, link or whiteout reaches outside that root."""

import os
import posixpath
import re
import shutil
import tarfile
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import IO

from kubeletkit.images.confined import resolve_within
from kubeletkit.images.tar import ArchiveError, Tar

MAX_DEPTH = 128
_WHITEOUT = ".wh."
_OPAQUE = ".wh..wh..opq"
_IN_WHITEOUT = re.compile(r".*?/\.wh\.[^/]*(?=/)")


def apply_layer(layer: Tar, root: Path) -> None:
    """Whiteouts hide only what lower layers hold, so they go first, wherever they stand."""
    names = {_normalized(name) for name in layer.names()}
    whiteouts = [name for name in names if posixpath.basename(name).startswith(_WHITEOUT)]
    for name in sorted(whiteouts, key=lambda name: (name.count("/"), name)):
        _white_out(name, names, root)
    for member, content in layer.members():
        name = _normalized(member.name)
        if name != "/" and not posixpath.basename(name).startswith(_WHITEOUT):
            path = _locate(root, name)
            _make_parents(path, root)
            _write(member, content, path, root)
    # AUFS keeps the targets of hard links in a directory with such a name, which no image may have.
    for name in {match[0] for name in names if (match := _IN_WHITEOUT.match(name))}:
        _remove(_locate(root, name))


def _white_out(name: str, names: set[str], root: Path) -> None:
    path = _locate(root, name)
    for parent in map(str, PurePosixPath(name).parents):
        if parent in names and _locate(root, parent).is_symlink():
            return  # The layer replaces this link, so what it leads to is not meant.
    hidden = path.name.removeprefix(_WHITEOUT)
    if hidden in ("", ".", ".."):
        raise ArchiveError(f"{name[:200]!r} is not a valid whiteout")
    if path.name != _OPAQUE:
        _remove(path.parent / hidden)
    elif _is_directory(path.parent):
        for child in list(path.parent.iterdir()):
            _remove(child)


def _normalized(name: str) -> str:
    if ".." in name.split("/"):
        raise ArchiveError(f"{name[:200]!r} leads outside the image")
    return posixpath.normpath("/" + name.lstrip("/"))


def _locate(root: Path, name: str) -> Path:
    """Follow links as the container would, but for the last, which the entry replaces."""
    parent, base = posixpath.split(_normalized(name))
    if parent.count("/") <= MAX_DEPTH:
        path = resolve_within(root, parent) / base
        if len(path.parts) - len(root.parts) <= MAX_DEPTH:
            return path
    raise ArchiveError(f"{name[:200]!r} is more than {MAX_DEPTH} directories deep")


def _make_parents(path: Path, root: Path) -> None:
    if not path.parent.is_dir():
        for parent in reversed(path.parents[: len(path.parts) - len(root.parts) - 1]):
            with suppress(FileExistsError):
                parent.mkdir()
                parent.chmod(0o755)


def _write(member: tarfile.TarInfo, content: IO[bytes] | None, path: Path, root: Path) -> None:
    if not (member.isdir() and _is_directory(path)):
        _remove(path)
    if member.isdev():  # A container gets its devices from the node.
        return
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


def _remove(path: Path) -> None:
    if _is_directory(path):
        shutil.rmtree(path)
    else:
        with suppress(FileNotFoundError, NotADirectoryError):
            path.unlink()


def _is_directory(path: Path) -> bool:
    return not path.is_symlink() and path.is_dir()
