"""Reads the CRI logs that conmon writes: `TIME STREAM F|P TEXT`, where P is part of a line."""

import os
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple, Self

MAX_LOG_BYTES = 10 << 20
"""Past this, conmon starts a new file, and a reader that comes later sees only that."""
_CHUNK = 256 << 10
_ENTRY = re.compile(rb"^\d{4}-\S+ std(?:out|err) ([FP]) .*\n", re.MULTILINE)


class Entry(NamedTuple):
    at: datetime
    text: bytes
    """With its newline, if it ends a line."""


def parse(line: bytes) -> Entry | None:
    """One line of the file, without its newline. None if it is not in the format."""
    try:
        stamp, _stream, tag, text = line.split(b" ", 3)
        at = datetime.fromisoformat(stamp.decode()).astimezone(UTC)
    except (ValueError, OverflowError):
        return None
    return Entry(at, text if tag == b"P" else text + b"\n")


class LogReader:
    """Reads a log that may still grow, and moves on to the new file when conmon starts one."""

    def __init__(
        self,
        path: Path,
        *,
        tail: int | None = None,
        since: datetime | None = None,
        timestamps: bool = False,
    ) -> None:
        self._path = path
        self._since = since
        self._timestamps = timestamps
        self._partial = b""
        self._mid_line = False
        self._file = path.open("rb")
        if tail is not None:
            self._file.seek(self._start_of_last(tail))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def read(self) -> bytes | None:
        """The next output, which filters may leave empty; None if there is no more for now."""
        # Asked first, since the old file can grow until the moment it is replaced.
        replaced = self._replaced()
        chunk = self._file.read(_CHUNK)
        if not chunk:
            if not replaced:
                return None
            self._file.close()
            self._file, self._partial = self._path.open("rb"), b""
        *lines, rest = (self._partial + chunk).split(b"\n")
        self._partial = rest[-_CHUNK:]
        return b"".join(self._format(entry) for entry in map(parse, lines) if entry)

    def _format(self, entry: Entry) -> bytes:
        if self._since and entry.at < self._since:
            return b""
        stamped = self._timestamps and not self._mid_line
        self._mid_line = not entry.text.endswith(b"\n")
        if stamped:
            return entry.at.strftime("%Y-%m-%dT%H:%M:%S.%f000Z ").encode() + entry.text
        return entry.text

    def _replaced(self) -> bool:
        try:
            return self._path.stat().st_ino != os.fstat(self._file.fileno()).st_ino
        except FileNotFoundError:
            return False

    def _start_of_last(self, lines: int) -> int:
        """A long line is stored in several entries, and counts once."""
        end = self._file.seek(0, os.SEEK_END)
        is_last = True
        while end > 0:
            start = self._file.seek(max(end - _CHUNK, 0))
            block = self._file.read(end - start)
            # The block's first entry may be cut, so the next block ends with it.
            first = block.find(b"\n", 0, -1) + 1 if start else 0
            for entry in reversed(list(_ENTRY.finditer(block, first))):
                if entry[1] == b"F" or is_last:
                    if lines == 0:
                        return start + entry.end()
                    lines -= 1
                is_last = False
            end = start + first
        return 0
