"""Keeps a resource's grants over restarts of the plugin, the kubelet and the machine."""

import contextlib
import fcntl
import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from kubeletkit.deviceplugin.host._grants import Grant, split_id
from kubeletkit.deviceplugin.host.scan import Unit
from kubeletkit.internal.convert import Via
from kubeletkit.internal.store import Checkpoint, CorruptCheckpoint

_log = logging.getLogger(__package__)


class Allocations:
    """Use it only while `locked`, and `load` first: in a rollout, two plugins share the file."""

    def __init__(self, directory: Path, resource: str) -> None:
        self.grants: dict[str, Grant] = {}
        """By device ID, oldest first."""
        self._first_seen: dict[str, Grant] = {}
        self._directory = directory
        # The dot keeps the kubelet's plugin watcher from looking for sockets in it.
        path = directory / ".kubeletkit" / resource / "allocations"
        self._checkpoint = Checkpoint(path, kind="host-allocations", version=1)

    def reachable(self) -> bool:
        """False until a kubelet has made its directory, which is not ours to make."""
        return self._directory.is_dir()

    @contextlib.contextmanager
    def locked(self) -> Iterator[Self]:
        folder = self._checkpoint.path.parent
        folder.mkdir(mode=0o750, parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield self
        finally:
            os.close(descriptor)

    def load(self, units: Sequence[Unit]) -> None:
        """With no file yet, pods that hold devices already are taken to hold these `units`."""
        try:
            if (data := self._checkpoint.load_as(_Saved)) is None:
                self._save({}, {unit.name: Grant(unit.files) for unit in units})
            else:
                self.grants, self._first_seen = data.grants, data.first_seen
        except CorruptCheckpoint as error:
            if isinstance(error.__cause__, OSError):
                raise  # It is unreadable, which does not mean corrupt.
            kept = self._checkpoint.set_aside()
            _log.error("%s; it is kept as %s, and its containers cannot restart", error, kept)
            self._save({}, {})

    def find(self, id_: str) -> Grant | None:
        return self.grants.get(id_) or self._first_seen.get(split_id(id_)[0])

    def add(self, grants: Mapping[str, Grant]) -> None:
        older = {id_: grant for id_, grant in self.grants.items() if id_ not in grants}
        self._save({**older, **grants}, self._first_seen)

    def amend(self, grants: Mapping[str, Grant]) -> None:
        if (amended := {**self.grants, **grants}) != self.grants:
            self._save(amended, self._first_seen)

    def _save(self, grants: dict[str, Grant], first_seen: dict[str, Grant]) -> None:
        self._checkpoint.save({"grants": _encode(grants), "firstSeen": _encode(first_seen)})
        self.grants, self._first_seen = grants, first_seen


def _encode(grants: Mapping[str, Grant]) -> dict[str, Any]:
    """A device can have thousands of shares, so each grant is written once and then numbered."""
    numbers: defaultdict[Grant, int] = defaultdict(lambda: len(numbers))
    ids = {id_: numbers[grant] for id_, grant in grants.items()}
    return {"ids": ids, "values": [asdict(grant) for grant in numbers]}


@dataclass(frozen=True)
class _Numbered:
    ids: dict[str, int]
    values: list[Grant]

    def grants(self) -> dict[str, Grant]:
        if not set(self.ids.values()) <= set(range(len(self.values))):
            raise ValueError("an ID has no grant")
        return {id_: self.values[number] for id_, number in self.ids.items()}


@dataclass(frozen=True)
class _Saved:
    grants: Annotated[dict[str, Grant], Via(_Numbered, _Numbered.grants)]
    first_seen: Annotated[dict[str, Grant], Via(_Numbered, _Numbered.grants)]
