"""What one node remembers of its pulls. They are kept apart from loaded images, which win."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from kubeletkit.images.keyring import Credential
from kubeletkit.images.pull_socket import Pulled
from kubeletkit.images.store import canonical_name
from kubeletkit.internal.store import Checkpoint, CorruptCheckpoint


@dataclass(frozen=True)
class PullRecord:
    reference: str
    """`REPOSITORY@DIGEST`."""
    granted_to: tuple[str, ...]

    def admits(self, credentials: Iterable[Credential]) -> bool:
        """Whether a pod with these may use the image without asking the registry."""
        return not {"", *(each.fingerprint for each in credentials)}.isdisjoint(self.granted_to)


class PullRecords:
    """Those of the node whose images are in `directory`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory / "pulls"

    def get(self, name: str) -> PullRecord | None:
        with suppress(CorruptCheckpoint):  # The next pull writes it again.
            return self._file(name).load_as(PullRecord)
        return None

    def add(self, name: str, pulled: Pulled) -> None:
        """Notes it under the name that was asked for, and under its digest."""
        for each in (name, pulled.reference):
            before = self.get(each)
            earlier = before.granted_to if before and before.reference == pulled.reference else ()
            record = PullRecord(pulled.reference, tuple(sorted({pulled.granted_to, *earlier})))
            if record != before:
                self._file(each).save(asdict(record))

    def forget(self, name: str) -> None:
        self._file(name).path.unlink(missing_ok=True)

    def _file(self, name: str) -> Checkpoint:
        key = hashlib.sha256(canonical_name(name).encode()).hexdigest()
        return Checkpoint(self._directory / f"{key}.json", kind="PullRecord", version=1, sync=False)
