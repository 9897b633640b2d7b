"""What the node keeps over its own restarts but not over a reboot."""

import uuid
from datetime import UTC, datetime
from pathlib import Path

from kubeletkit.internal.store import write_atomic


class Boot:
    """One boot of the node, kept in `directory`, which a reboot empties."""

    def __init__(self, directory: Path) -> None:
        self._marks = directory / "replaced"
        self._marks.mkdir(mode=0o700, parents=True, exist_ok=True)
        record = directory / "boot"
        if not record.exists():
            write_atomic(record, f"{uuid.uuid4()} {datetime.now(UTC).isoformat()}", sync=False)
        self.id, began = record.read_text().split()
        self.began = datetime.fromisoformat(began)
        self.replaced = frozenset(mark.name for mark in self._marks.iterdir())
        """The runs that were stopped only to be started again, whatever their exit code."""

    def mark_replaced(self, container_id: str) -> None:
        """Call it before the stop, or a node killed in between would think the run complete."""
        (self._marks / container_id).touch()
        self.replaced |= {container_id}

    def unmark(self, container_id: str) -> None:
        if container_id in self.replaced:
            (self._marks / container_id).unlink(missing_ok=True)
            self.replaced -= {container_id}
