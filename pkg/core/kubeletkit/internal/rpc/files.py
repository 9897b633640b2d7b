"""File events from directories that may not exist yet, and may be removed and made again."""

import contextlib
import enum
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from kubeletkit.core import KubeletKitError

if TYPE_CHECKING:
    from asyncinotify import Watch

_LIMITS = {errno.EMFILE: "max_user_instances", errno.ENOSPC: "max_user_watches"}


class Change(enum.Enum):
    CREATED = enum.auto()
    REMOVED = enum.auto()
    CLOSED = enum.auto()
    """A file that was open for writing was closed, perhaps by the death of its holder."""
    UNKNOWN = enum.auto()
    """Events may have been missed, or a directory came or went: look at everything again."""


class FileEvent(NamedTuple):
    change: Change
    path: Path


class DirectoryWatch:
    """An endless async iterator over what happens in a directory, with `with` around it.

    Enter first and look at the directory second; then nothing is missed. `depth` includes that
    many levels of subdirectories, apart from hidden ones. `closes` asks for CLOSED events.
    """

    def __init__(self, directory: Path, *, depth: int = 0, closes: bool = False) -> None:
        self._directory = directory.absolute()
        self._depth = depth
        self._closes = closes
        self._watches: dict[int, Watch] = {}

    def __enter__(self) -> Self:
        from asyncinotify import Inotify  # Importing it fails on anything but Linux.

        with self._explained():
            self._inotify = Inotify()
        try:
            self._arm()
        except BaseException:
            self._inotify.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._inotify.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> FileEvent:
        from asyncinotify import Mask

        while True:
            event = await self._inotify.get()
            path = event.path
            if event.mask & (Mask.Q_OVERFLOW | Mask.UNMOUNT):
                break
            if path is None or event.name is None:
                continue
            if self._directory.is_relative_to(path):
                break
            if not path.is_relative_to(self._directory):
                continue
            if self._depth and Mask.ISDIR in event.mask:
                break
            if Mask.CLOSE_WRITE in event.mask:
                return FileEvent(Change.CLOSED, path)
            created = event.mask & (Mask.CREATE | Mask.MOVED_TO)
            return FileEvent(Change.CREATED if created else Change.REMOVED, path)
        self._arm()
        return FileEvent(Change.UNKNOWN, self._directory)

    def files(self) -> Iterator[Path]:
        """List what is in the watched directories now, other than directories."""
        for directory, names in self._walk():
            yield from (directory / name for name in names)

    def _walk(self) -> Iterator[tuple[Path, list[str]]]:
        for directory, children, names in os.walk(self._directory):
            deeper = len(Path(directory).relative_to(self._directory).parts) < self._depth
            children[:] = [child for child in children if deeper and not child.startswith(".")]
            yield Path(directory), names

    def _wanted(self) -> set[Path]:
        # A bound socket pins its directory, which then never reports its own removal. The
        # parent does report it.
        nearest = next(p for p in (self._directory, *self._directory.parents) if os.path.isdir(p))
        return {nearest, nearest.parent, *(directory for directory, _ in self._walk())}

    def _arm(self) -> None:
        from asyncinotify import Mask

        entries = Mask.CREATE | Mask.DELETE | Mask.MOVE | Mask.ONLYDIR
        watches: dict[int, Watch] = {}
        armed: set[Path] = set()
        # A directory made while we were adding watches raised no event, so go round again.
        while (wanted := self._wanted()) != armed:
            for path in wanted:
                inside = path.is_relative_to(self._directory)
                mask = entries | Mask.CLOSE_WRITE if inside and self._closes else entries
                gone = contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError)
                with self._explained(), gone:
                    watch = self._inotify.add_watch(path, mask)
                    watch.path = path
                    watches[watch.wd] = watch
            armed = wanted
        for descriptor in self._watches.keys() - watches.keys():
            with contextlib.suppress(OSError):  # The kernel drops a removed directory's watch.
                self._inotify.rm_watch(self._watches[descriptor])
        self._watches = watches

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            limit = _LIMITS.get(error.errno or 0)
            fix = f"; raise the sysctl fs.inotify.{limit}" if limit else ""
            raise KubeletKitError(f"cannot watch {self._directory}: {error}{fix}") from error
