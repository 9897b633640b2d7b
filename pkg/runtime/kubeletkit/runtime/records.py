"""What is kept on disk about one run of a container, and how its outcome is read from there."""

import os
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from kubeletkit.internal.store import Checkpoint
from kubeletkit.runtime import Container, logs

_MAX_MESSAGE_BYTES = 4096
_MESSAGE_FROM_LOG_LINES = 80
_MESSAGE_FROM_LOG_BYTES = 2048
_KILLED = 128 + 9


@dataclass(frozen=True, slots=True)
class Record:
    container: Container
    stop_signal: int = 15
    message_from_log: bool = False

    def changed(self, **changes: Any) -> "Record":
        return replace(self, container=replace(self.container, **changes))


class Files:
    """The directory of one run, which outlasts a reboot."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.log = directory / "log"
        self.termination_log = directory / "termination-log"
        self.rootfs = directory / "rootfs"
        record = directory / "record.json"
        self.checkpoint = Checkpoint(record, kind="Container", version=1, sync=False)

    def save(self, record: Record) -> None:
        data = _fields(record) | {"container": _fields(record.container)}
        del data["container"]["log_path"]
        for key in ("started_at", "finished_at"):
            data["container"][key] = (at := data["container"][key]) and at.isoformat()
        self.checkpoint.save(data)

    def load(self) -> Record | None:
        """None if the run never got as far as starting. Raises `CorruptCheckpoint`."""
        record = self.checkpoint.load_as(Record)
        return record and record.changed(log_path=str(self.log))

    def outcome(self, record: Record, *, oom_killed: bool) -> Record:
        """The record of a run that has ended. conmon leaves the exit code, unless it was killed."""
        exit_file = self.directory / "exit"
        try:
            code = int(exit_file.read_text())
            finished = datetime.fromtimestamp(exit_file.stat().st_mtime, UTC)
            reason = "Completed" if code == 0 else "Error"
        except (OSError, ValueError):
            code, finished, reason = 255, datetime.now(UTC), "Unknown"
        return record.changed(
            exit_code=code,
            # File times come from a coarser clock.
            finished_at=max(finished, record.container.started_at),
            reason="OOMKilled" if oom_killed and code == _KILLED else reason,
            message=self._message(from_log=record.message_from_log and code != 0),
        )

    def _message(self, *, from_log: bool) -> str:
        message = b""
        with suppress(OSError), self.termination_log.open("rb") as file:
            file.seek(max(os.fstat(file.fileno()).st_size - _MAX_MESSAGE_BYTES, 0))
            message = file.read(_MAX_MESSAGE_BYTES)
        if from_log and not message:
            with suppress(OSError), logs.LogReader(self.log, tail=_MESSAGE_FROM_LOG_LINES) as log:
                while (chunk := log.read()) is not None:
                    message = (message + chunk)[-_MESSAGE_FROM_LOG_BYTES:]
        return message.decode(errors="replace")


def _fields(value: Record | Container) -> dict[str, Any]:
    """Unlike `asdict`, it copies nothing."""
    return {field.name: getattr(value, field.name) for field in fields(value)}
