"""Reads a tar file from a stranger: front to back, and within limits."""

import gzip
import hashlib
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from io import BufferedReader
from typing import IO, cast

from kubeletkit.core import UsageError

CHUNK = 1 << 20
"""Also the limit on an entry's headers, which `tarfile` would keep whole at any size they claim."""

_UNREAD_FORMATS = {b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zX": "xz", b"BZh9": "bzip2"}


class ArchiveError(UsageError):
    """An image archive is damaged, unsafe or too large."""


@dataclass(slots=True)
class Budget:
    """How much may be unpacked."""

    max_bytes: int
    max_entries: int
    _bytes: int = 0
    _entries: int = 0

    def expect(self, size: int) -> None:
        if self._bytes + size > self.max_bytes:
            raise ArchiveError(f"it unpacks to more than {self.max_bytes:,} bytes")

    def spend(self, size: int, entries: int = 0) -> None:
        self.expect(size)
        self._bytes += size
        self._entries += entries
        if self._entries > self.max_entries:
            raise ArchiveError(f"it has more than {self.max_entries:,} files")


class Tar:
    """A tar stream, gzipped or not."""

    def __init__(self, file: BufferedReader, budget: Budget) -> None:
        magic = file.peek(4)[:4]
        if magic in _UNREAD_FORMATS:
            raise ArchiveError(f"it uses {_UNREAD_FORMATS[magic]}; save it with gzip or plain")
        self._file = file
        self._source = gzip.GzipFile(fileobj=file) if magic[:2] == b"\x1f\x8b" else file
        self._budget = budget
        self._position = 0
        self._header_bytes: int | None = 0  # None while an entry's content is read.
        self._hash = hashlib.sha256()

    def members(self) -> Iterator[tuple[tarfile.TarInfo, IO[bytes] | None]]:
        """Each entry, with its content if it is a regular file."""
        with tarfile.TarFile(fileobj=cast(IO[bytes], self)) as tar:
            while (member := tar.next()) is not None:
                tar.members.clear()  # type: ignore[attr-defined]
                if member.size < 0:
                    raise ArchiveError(f"{member.name!r} has a negative size")
                self._budget.expect(member.size)
                # The holes of a sparse file are written, though never read.
                self._budget.spend(member.size * member.issparse(), entries=1)
                self._header_bytes = None
                yield member, tar.extractfile(member) if member.isreg() else None
                self._header_bytes = 0

    def names(self) -> list[str]:
        """Looks ahead at every entry's name, spending no budget. Call it before `members`."""
        start = self._file.tell()
        names = [member.name for member, _ in Tar(self._file, replace(self._budget)).members()]
        self._file.seek(start)
        return names

    def digest(self) -> str:
        """Of all the uncompressed bytes, which this reads to their end."""
        while self._take(CHUNK):
            pass
        return f"sha256:{self._hash.hexdigest()}"

    def read(self, size: int) -> bytes:
        if self._header_bytes is not None:  # Newer Pythons read a long header in pieces.
            self._header_bytes += size
        if not 0 <= size <= CHUNK or (self._header_bytes or 0) > CHUNK:
            raise ArchiveError(f"a header is larger than {CHUNK >> 20} MiB")
        return self._take(size)

    def _take(self, size: int) -> bytes:
        data = self._source.read(size)
        self._budget.spend(len(data))
        self._position += len(data)
        self._hash.update(data)
        return data

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if position < self._position:
            raise ArchiveError("its entries overlap")
        while self._position < position and self._take(min(position - self._position, CHUNK)):
            pass
