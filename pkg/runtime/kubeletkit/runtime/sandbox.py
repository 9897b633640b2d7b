"""What the runtime holds for one pod."""

import asyncio
import logging
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from kubeletkit.internal.cgroups import Cgroup
from kubeletkit.internal.linux.trees import remove_tree
from kubeletkit.internal.store import CorruptCheckpoint
from kubeletkit.runtime import rootfs
from kubeletkit.runtime.bundles import Live
from kubeletkit.runtime.namespaces import Namespaces
from kubeletkit.runtime.records import Files, Record

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Run:
    """One run of a container."""

    record: Record
    files: Files
    live: Live | None = None
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once the record holds the outcome and the cgroup is gone."""
    watcher: asyncio.Task[None] | None = None


class Sandbox:
    def __init__(self, uid: str, on_disk: Path, in_memory: Path) -> None:
        self.uid = uid
        self.on_disk = on_disk
        self.in_memory = in_memory
        self.hosts = on_disk / "etc-hosts"
        self.resolv_conf = on_disk / "resolv.conf"
        self.shm = in_memory / "shm"
        self.runs: dict[str, list[Run]] = {}
        """By container name, oldest first."""
        self.lock = asyncio.Lock()
        self.namespaces = Namespaces(in_memory)
        self.cgroup: Cgroup | None = None
        self.hostname = ""
        self.listener: socket.socket | None = None
        self.relay: asyncio.Task[None] | None = None
        self.ready = False

    def files(self, name: str, attempt: int) -> Files:
        return Files(self.on_disk / "containers" / name / str(attempt))

    def all_runs(self) -> list[Run]:
        return [run for runs in self.runs.values() for run in runs]

    def running(self, name: str) -> Run | None:
        return next((r for r in self.runs.get(name, ()) if r.record.container.running), None)

    def cgroup_of(self, run: Run) -> Cgroup | None:
        return self.cgroup.child(run.record.container.id) if self.cgroup else None

    def load(self) -> None:
        """Read the records that the node left before it restarted."""
        for directory in self.on_disk.glob("containers/*/*"):
            files = Files(directory)
            try:
                record = files.load()
            except CorruptCheckpoint as error:
                aside = files.checkpoint.set_aside()
                aside = aside.rename(self.on_disk / f"{directory.parent.name}-{aside.name}")
                log.error("%s; it is now %s, and the container starts afresh", error, aside)
                record = None
            if record is None:
                discard(files)
            else:
                self.runs.setdefault(record.container.name, []).append(Run(record, files))
        for runs in self.runs.values():
            runs.sort(key=lambda run: run.record.container.attempt)

    def remove_files(self) -> None:
        for directory in self.on_disk.glob("containers/*/*"):
            rootfs.remove(Files(directory).rootfs)
        remove_tree(self.on_disk)

    def release(self) -> None:
        """Close what only this process holds, once the relay has ended."""
        if self.listener:
            self.listener.close()
        self.namespaces.release()
        self.listener = self.relay = None
        self.ready = False


def discard(files: Files) -> None:
    rootfs.remove(files.rootfs)
    with suppress(OSError):
        remove_tree(files.directory)
