"""Processes, held by descriptor (a pidfd) so that a reused PID is never signalled."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from kubeletkit.internal import linux


class Process:
    """Any process, a child or not. It needs no event loop, and its holder must `close` it."""

    def __init__(self, pid: int, pidfd: int | None = None) -> None:
        self.pid = pid
        self._descriptor = linux.pidfd_open(pid) if pidfd is None else pidfd

    @classmethod
    def spawn(
        cls,
        argv: Sequence[str | Path],
        files: Mapping[int, int] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> Self:
        """Start a program in its own session, with `files` by number and /dev/null otherwise."""
        path = {"PATH": os.environ.get("PATH", os.defpath)}
        return cls(linux.spawn(argv, {**path, **(env or {})}, files or {}))

    @classmethod
    def find(cls, identity: Sequence[int]) -> Self | None:
        """The process that had this `identity`, unless it has ended."""
        try:
            process = cls(identity[0])
        except OSError:
            return None
        with suppress(OSError):
            if process.identity() == list(identity):
                return process
        process.close()
        return None

    def identity(self) -> list[int]:
        """Its PID and start time, which together name it until the next boot."""
        return [self.pid, stat_field(self.pid, 22)]

    def signal(self, number: int) -> None:
        if self._descriptor >= 0:
            linux.send_signal(self._descriptor, number)

    async def wait(self) -> int | None:
        """Wait for its end, in one task at a time. Only a child of ours has an exit code."""
        await linux.readable(self._descriptor)
        return self.join()

    def join(self) -> int | None:
        """Block until a child of ours ends, and collect its exit code."""
        return linux.reap(self._descriptor)

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1


class Supervised(Process):
    """A process that the running event loop reaps and closes as soon as it ends."""

    def __init__(self, pid: int, pidfd: int | None = None) -> None:
        super().__init__(pid, pidfd)
        self._child: subprocess.Popen[bytes] | None = None
        self._exited = asyncio.Event()
        asyncio.get_running_loop().add_reader(self._descriptor, self._on_exit)

    @classmethod
    def start(
        cls,
        command: Sequence[str],
        *,
        log: Path,
        directory: Path,
        inherit: Sequence[int],
        env: Mapping[str, str] | None = None,
        namespace: int | None = None,
    ) -> Self:
        """Start a child that the kernel kills when this process ends, however it ends."""
        parent = os.getpid()

        def prepare() -> None:
            if namespace is not None:
                linux.setns(namespace)
            linux.die_with_parent(parent)

        with open(log, "ab") as output:
            child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=directory,
                env=env,
                pass_fds=inherit,
                preexec_fn=prepare,
            )
        process = cls(child.pid)
        process._child = child
        return process

    @classmethod
    def from_pidfd(cls, pidfd: int) -> Self:
        """Take over a descriptor, which may come from another PID namespace."""
        info = Path(f"/proc/self/fdinfo/{pidfd}").read_text()
        return cls(int(info.partition("\nPid:")[2].split()[0]), pidfd)

    @classmethod
    def serving(cls, connection: socket.socket) -> Self:
        """The process that listens at the other end of a unix connection."""
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        return cls(int.from_bytes(credentials[:4], sys.byteorder))

    @property
    def running(self) -> bool:
        return not self._exited.is_set()

    async def wait(self) -> None:
        """Wait for its end, in any number of tasks."""
        await self._exited.wait()

    async def stop(self, grace: float) -> None:
        """Send SIGTERM, and SIGKILL after `grace` seconds. Returns once the process has gone."""
        if grace:
            self.signal(signal.SIGTERM)
            with suppress(TimeoutError):
                await asyncio.wait_for(self.wait(), grace)
        self.signal(signal.SIGKILL)
        await self.wait()

    def _on_exit(self) -> None:
        asyncio.get_running_loop().remove_reader(self._descriptor)
        if self._child:
            self._child.wait()
        else:
            self.join()
        self.close()
        self._exited.set()


def stat_field(pid: int, number: int) -> int:
    """A field of /proc/PID/stat, numbered as in proc(5). The second, a name, may hold spaces."""
    return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[number - 3])


def run(argv: Sequence[str | Path]) -> str | None:
    """Run a program to its end. Returns what it said if it failed."""
    with open(linux.memfd_create("output"), "rb") as output:
        process = Process.spawn(argv, {1: output.fileno(), 2: output.fileno()})
        code = process.join()
        process.close()
        output.seek(0)
        said = output.read(4096).decode(errors="replace").strip()
    return (said or f"exit status {code}") if code else None
