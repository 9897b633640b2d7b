"""Files that survive a crash: whole or not at all, versioned, and checked on reading."""

import contextlib
import itertools
import json
import os
import zlib
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, TypeVar

from kubeletkit.core import KubeletKitError
from kubeletkit.internal.convert import InvalidValue, convert

T = TypeVar("T")

MAX_CHECKPOINT_BYTES = 64 * 2**20
_MAX_HEADER_BYTES = 1024


class CorruptCheckpoint(KubeletKitError):
    """A checkpoint exists but cannot be trusted. The file is left as it was."""


def write_atomic(path: Path, data: bytes | str, *, mode: int = 0o600, sync: bool = True) -> None:
    """Replace `path` so that readers see the old content or the new, never a part.

    With `sync`, that also holds over a power cut. Raises `OSError`, leaving the old content.
    """
    draft = path.with_name(_draft_name(path, os.urandom(6).hex()))
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            os.fchmod(file.fileno(), mode)
            file.write(data.encode() if isinstance(data, str) else data)
            if sync:
                file.flush()
                os.fdatasync(file.fileno())
        draft.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def discard(path: Path) -> None:
    """Remove `path` if it exists, and the drafts of it that a killed writer left behind."""
    for draft in path.parent.glob(_draft_name(path, "*")):
        draft.unlink(missing_ok=True)
    path.unlink(missing_ok=True)


def _draft_name(path: Path, unique: str) -> str:
    # The leading dot and the suffix keep it from plugin watchers and CDI readers.
    return f".{zlib.crc32(os.fsencode(path.name)):08x}-{unique}.tmp"


@dataclass(frozen=True)
class Checkpoint:
    """JSON data on disk, as two lines: `{"kind", "version", "crc32"}`, and the data itself."""

    path: Path
    _: KW_ONLY
    kind: str
    version: int
    sync: bool = True
    """False for data that only has to outlive the process, and not a power cut."""

    def load(self) -> Any:
        """The saved data, or None if nothing was saved. Raises `CorruptCheckpoint`."""
        try:
            with self.path.open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                if size > MAX_CHECKPOINT_BYTES:
                    raise self.corrupt(f"it is larger than {MAX_CHECKPOINT_BYTES >> 20} MiB")
                header = json.loads(file.readline(_MAX_HEADER_BYTES))
                body = file.read().rstrip()
            self._check(header, body)
            return json.loads(body)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise self.corrupt(error.strerror) from error
        except (ValueError, RecursionError) as error:
            raise self.corrupt("it is not valid JSON") from error

    def load_as(self, kind: type[T]) -> T | None:
        """Like `load`, with the data checked and converted to a `kind`."""
        try:
            return None if (data := self.load()) is None else convert(kind, data)
        except InvalidValue as error:
            raise self.corrupt(f"its content is malformed ({error})") from error

    def save(self, data: object) -> None:
        """Replace the saved data. Raises `OSError`, leaving what was saved before."""
        self.save_encoded(json.dumps(data, separators=(",", ":")))

    def save_encoded(self, text: str) -> None:
        """Like `save`, for a caller that keeps its data as JSON text, on one line."""
        body = text.encode()
        header = json.dumps({"kind": self.kind, "version": self.version, "crc32": zlib.crc32(body)})
        self.path.parent.mkdir(mode=0o750, parents=True, exist_ok=True)
        write_atomic(self.path, b"%s\n%s\n" % (header.encode(), body), sync=self.sync)

    def set_aside(self) -> Path:
        """Move the file to an unused name beside it, for a person to inspect."""
        names = (self.path.with_name(f"{self.path.name}.corrupt-{n}") for n in itertools.count(1))
        return self.path.rename(next(name for name in names if not name.exists()))

    def corrupt(self, cause: object) -> CorruptCheckpoint:
        """The error to raise when the loaded data makes no sense."""
        return CorruptCheckpoint(f"checkpoint {self.path} cannot be read: {cause}")

    def _check(self, header: object, body: bytes) -> None:
        if not isinstance(header, dict) or header.get("kind") != self.kind:
            raise self.corrupt(f"it is not a {self.kind} checkpoint")
        if header.get("version") != self.version:
            raise self.corrupt(
                f"it has version {header.get('version')!r}, and this release reads {self.version}"
            )
        if header.get("crc32") != zlib.crc32(body):
            raise self.corrupt("its checksum does not match")
