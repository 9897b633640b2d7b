"""One container's life under conmon and crun. These block.

conmon is the container's parent: it writes the log and the exit code, whether or not the node is
alive. A start has three steps, and the node may be killed between any two:

1. `create` leaves the container's process waiting.
2. The caller writes its record. With no record, `abandon` sweeps the container away.
3. `start` lets it run, and does nothing the second time.
"""

import json
import os
import select
import shutil
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kubeletkit.core import KubeletKitError
from kubeletkit.internal.linux import processes
from kubeletkit.internal.linux.processes import Process
from kubeletkit.internal.model import Json
from kubeletkit.internal.store import Checkpoint, CorruptCheckpoint
from kubeletkit.runtime import closes_input
from kubeletkit.runtime.logs import MAX_LOG_BYTES
from kubeletkit.runtime.records import Files

_CREATE_SECONDS = 120
_SYNC_DESCRIPTOR = 3


class RuntimeRefusal(KubeletKitError):
    """crun could not create or start the container."""


@dataclass(frozen=True, slots=True)
class Live:
    monitor: Process | None
    init: Process | None
    """The container's first process. Either is None if it had ended when it was looked for."""

    def close(self) -> None:
        for process in filter(None, (self.monitor, self.init)):
            process.close()


class Bundle:
    """A container's directory in memory, named by its ID, which a reboot removes."""

    def __init__(self, directory: Path, programs: Path) -> None:
        self.directory = directory
        self.programs = programs
        self.id = directory.name
        state = directory / "crun"
        self.crun = [str(programs / "crun"), f"--root={state}", "--cgroup-manager=disabled"]
        record = directory / "processes.json"
        self._processes = Checkpoint(record, kind="Processes", version=1, sync=False)

    def spec(self) -> Json:
        return dict(json.loads((self.directory / "config.json").read_bytes()))

    def create(
        self, spec: Json, files: Files, container: Json, meanwhile: Callable[[], None]
    ) -> Live:
        """Calls `meanwhile` while crun works."""
        self.directory.mkdir(parents=True)
        (self.directory / "config.json").write_text(json.dumps(spec, ensure_ascii=False), "utf-8")
        argv = self._conmon(files)
        argv += ["--terminal"] * spec["process"]["terminal"]
        if container.get("stdin"):
            argv += ["--stdin"] if closes_input(container) else ["--stdin", "--leave-stdin-open"]
        ours, theirs = os.pipe()
        with open(ours, "rb") as pipe, (self.directory / "conmon.log").open("w+") as said:
            try:
                env = {"_OCI_SYNCPIPE": str(_SYNC_DESCRIPTOR), "TMPDIR": str(self.directory.parent)}
                monitor = Process.spawn(argv, {2: said.fileno(), _SYNC_DESCRIPTOR: theirs}, env)
            finally:
                os.close(theirs)
            meanwhile()
            poll = select.poll()
            poll.register(pipe, select.POLLIN)
            line = pipe.readline() if poll.poll(_CREATE_SECONDS * 1000) else None
            try:
                init = Process(_created_pid(line, said.name))
                self._processes.save([monitor.identity(), init.identity()])
            except BaseException:
                self.abandon()
                monitor.join()
                monitor.close()
                raise
        return Live(monitor, init)

    def start(self) -> None:
        fifo = self.directory / "crun" / self.id / "exec.fifo"
        if not fifo.exists():
            return
        if "poststart" in self.spec()["hooks"]:
            if failure := processes.run([*self.crun, "start", self.id]):
                raise RuntimeRefusal(f"OCI runtime start failed: {failure}")
            return
        # But for those hooks, this is all that `crun start` does, and loading crun takes 8 ms.
        try:
            with open(os.open(fifo, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as waiting:
                waiting.write(b"\0")
        except OSError as error:
            raise RuntimeRefusal("OCI runtime start failed: the container has ended") from error
        fifo.unlink()

    def find(self) -> Live:
        """The processes that the node created before it restarted."""
        try:
            identities = self._processes.load()
        except CorruptCheckpoint:
            self.abandon()
            identities = None
        return Live(*map(Process.find, identities)) if identities else Live(None, None)

    def abandon(self) -> None:
        """Kill a container that never started, however far its creation got."""
        # conmon, crun and the waiting process all have crun's root among their arguments.
        marker = os.fsencode(self.crun[1]) + b"\0"
        for entry in filter(str.isdecimal, os.listdir("/proc")):
            with suppress(OSError):
                process = Process(int(entry))
                try:
                    if marker in Path("/proc", entry, "cmdline").read_bytes():
                        process.signal(signal.SIGKILL)
                finally:
                    process.close()

    def remove(self) -> None:
        # With no cgroup of crun's, all that its `delete` adds is running these hooks.
        with suppress(OSError, ValueError):
            if "poststop" in self.spec()["hooks"]:
                processes.run([*self.crun, "delete", "--force", self.id])
        shutil.rmtree(self.directory, ignore_errors=True)

    def _conmon(self, files: Files) -> list[str]:
        crun, *options = self.crun
        return [
            str(self.programs / "conmon"),
            "--api-version=1",
            "--sync",
            f"--cid={self.id}",
            f"--cuuid={self.id}",
            f"--bundle={self.directory}",
            f"--container-pidfile={self.directory / 'pid'}",
            "--full-attach",
            f"--persist-dir={files.directory}",
            f"--log-path=k8s-file:{files.log}",
            f"--log-size-max={MAX_LOG_BYTES}",
            "--no-sync-log",
            "--no-new-keyring",
            f"--runtime={crun}",
            *(f"--runtime-arg={option}" for option in options),
        ]


def _created_pid(line: bytes | None, conmon_log: str) -> int:
    if line is None:
        raise RuntimeRefusal(f"OCI runtime create failed: no answer in {_CREATE_SECONDS} s")
    try:
        answer = json.loads(line.decode(errors="replace"), strict=False)
    except ValueError:
        answer = {}
    if answer.get("data", -1) <= 0:
        cause = answer.get("message") or Path(conmon_log).read_text(errors="replace")
        raise RuntimeRefusal(f"OCI runtime create failed: {cause.strip()}")
    return int(answer["data"])
