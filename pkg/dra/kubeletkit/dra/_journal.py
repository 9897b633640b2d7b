"""What is on disk about each claim: a file a claim, so that no claim can harm another."""

import functools
import re
from dataclasses import dataclass, field
from pathlib import Path

from kubeletkit.core._errors import UsageError
from kubeletkit.core._model import Json
from kubeletkit.core._store import Checkpoint, CorruptCheckpoint, discard

_UID = re.compile(r"[A-Za-z0-9]([A-Za-z0-9-]{0,62}[A-Za-z0-9])?")


@dataclass(frozen=True)
class Entry:
    """A claim that the author's `prepare` has been called for.

    Attributes:
        claim: the ResourceClaim, which may be gone from the API by the time it is unprepared.
        state: the author's notes.
        boot: the boot in which `prepare` last succeeded. None means half done: `prepare` has not
            succeeded yet, or `unprepare` has begun.
        cdi_names: the CDI names of each of the claim's devices.
    """

    claim: Json
    state: Json = field(default_factory=dict)
    boot: str | None = None
    cdi_names: list[list[str]] = field(default_factory=list)


def check_uid(uid: str) -> None:
    """A UID comes from a peer, and becomes part of file names."""
    if not _UID.fullmatch(uid):
        raise UsageError(f"{uid[:80]!r} is not the UID of a ResourceClaim")


@functools.cache
def current_boot() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return "unknown"


class Journal:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def load(self, uid: str) -> Entry | None:
        checkpoint = self._checkpoint(uid)
        try:
            data = checkpoint.load()
            return None if data is None else Entry(**data)
        except (CorruptCheckpoint, TypeError) as error:
            cause = error if isinstance(error, CorruptCheckpoint) else checkpoint.corrupt(error)
            raise CorruptCheckpoint(
                f"{cause}. Undo by hand what was prepared for this claim, then remove the file"
            ) from None

    def save(self, uid: str, entry: Entry) -> None:
        self._checkpoint(uid).save(vars(entry))

    def remove(self, uid: str) -> None:
        discard(self._checkpoint(uid).path)

    def count(self) -> int:
        return sum(1 for _ in self._directory.glob("*.json"))

    def _checkpoint(self, uid: str) -> Checkpoint:
        check_uid(uid)
        return Checkpoint(self._directory / f"{uid}.json", kind="PreparedClaim", version=1)
