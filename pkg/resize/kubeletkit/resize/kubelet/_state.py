"""What each pod was allocated and what its cgroups were last given, kept over restarts.

A pod has one file for both, so the two never disagree after a crash, and the cost of a save does
not grow with the number of pods.
"""

import logging
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from kubeletkit.internal.cgroups.limits import Limits
from kubeletkit.internal.convert import convert
from kubeletkit.internal.store import Checkpoint, CorruptCheckpoint
from kubeletkit.resize._sizes import SIDES, Sizes, amounts, effective

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Record:
    allocated: Sizes
    actuated: Sizes
    """With the limits that each container inherited from the pod, as `effective` gives them."""
    pod_cgroup: Limits
    """The values of the pod's cgroup; while `in_progress`, an upper bound on them."""
    in_progress: bool = False
    """Set before the first write of a resize and cleared after the last."""


class AllocationState:
    """The records by pod UID. A record reaches the disk before it can be read back."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._directory = directory
        self.records: dict[str, Record] = {}
        for path in directory.glob("*.json"):
            uid = unquote(path.stem)
            try:
                self.records[uid] = _decode(self._checkpoint(uid).load())
            except (CorruptCheckpoint, AttributeError, TypeError, ValueError) as error:
                logger.warning("Pod %s will be admitted afresh: %s", uid, error)
                self._checkpoint(uid).set_aside()

    def get(self, uid: str) -> Record | None:
        return self.records.get(uid)

    def put(self, uid: str, record: Record) -> None:
        if record != self.records.get(uid):
            self._checkpoint(uid).save(asdict(record))
            self.records[uid] = record

    def remove(self, uid: str) -> None:
        try:
            self._checkpoint(uid).path.unlink(missing_ok=True)
        except OSError as error:  # `Resizer.retain` tries again at the node's next start.
            logger.warning("Cannot delete the allocation of pod %s: %s", uid, error)
        self.records.pop(uid, None)

    def _checkpoint(self, uid: str) -> Checkpoint:
        path = self._directory / f"{quote(uid, safe='')}.json"
        return Checkpoint(path, kind="PodAllocation", version=1)


def _decode(data: Any) -> Record:
    record = convert(Record, data)
    for block in (*record.allocated.values(), *record.actuated.values()):
        for side in SIDES:
            amounts(block, side)  # A bad amount must fail here, not in the middle of a resize.
    # A record may leave the inherited limits implicit.
    return replace(record, actuated=effective(record.actuated))
