"""Processes, held by descriptor so that a reused process id can never be signalled."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from kubeletkit.internal import linux

# Nothing else is inherited: proxies, KUBECONFIG or ETCD_* would redirect a component.
_INHERITED = ("HOME", "LANG", "LC_", "LD_LIBRARY_PATH", "PATH", "PYTHON", "RUNFILES_", "TZ")


def environment() -> dict[str, str]:
    """Returns the variables for a child. With them it imports what this process can."""
    inherited = {name: text for name, text in os.environ.items() if name.startswith(_INHERITED)}
    return inherited | {
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(map(os.path.abspath, sys.path))),
        "PYTHONUNBUFFERED": "1",
    }


class Process:
    """Owns a pidfd. The process need not be a child."""

    def __init__(self, pidfd: int, child: subprocess.Popen[bytes] | None = None) -> None:
        self._pidfd = pidfd
        self._child = child
        self._loop = asyncio.get_running_loop()
        self._exited = asyncio.Event()
        info = Path(f"/proc/self/fdinfo/{pidfd}").read_text()
        self.pid = int(info.partition("\nPid:")[2].split()[0])
        self._loop.add_reader(pidfd, self._on_exit)

    @classmethod
    def spawn(
        cls, command: Sequence[str], *, log: Path, directory: Path, inherit: Sequence[int]
    ) -> Self:
        """Starts a child that the kernel kills when this process ends, however it ends."""
        parent = os.getpid()
        with open(log, "ab") as output:
            child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=directory,
                pass_fds=inherit,
                preexec_fn=lambda: linux.die_with_parent(parent),
            )
        return cls(linux.pidfd_open(child.pid), child)

    @classmethod
    def serving(cls, connection: socket.socket) -> Self:
        """Returns the process that listens at the other end of a unix connection."""
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        return cls(linux.pidfd_open(int.from_bytes(credentials[:4], sys.byteorder)))

    @property
    def running(self) -> bool:
        return not self._exited.is_set()

    async def wait(self) -> None:
        await self._exited.wait()

    async def stop(self, grace: float) -> None:
        """Sends SIGTERM, and SIGKILL after `grace` seconds. Returns once the process has gone."""
        if grace:
            self._signal(signal.SIGTERM)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.wait(), grace)
        self._signal(signal.SIGKILL)
        await self.wait()

    def _signal(self, number: signal.Signals) -> None:
        if self.running:
            linux.send_signal(self._pidfd, number)

    def _on_exit(self) -> None:
        self._loop.remove_reader(self._pidfd)
        if self._child:
            self._child.wait()
        else:
            linux.reap(self._pidfd)
        os.close(self._pidfd)
        self._exited.set()


def last_lines(log: Path, since: int = 0, count: int = 8) -> str:
    """Returns the end of a log, from byte `since` on, as indented lines that are safe to print."""
    try:
        with open(log, "rb") as file:
            file.seek(max(since, file.seek(0, os.SEEK_END) - 16384))
            lines = file.read().decode(errors="replace").splitlines()
    except OSError:
        return ""
    return "".join(
        "\n  " + "".join(c if c.isprintable() else " " for c in line[:600])
        for line in lines[-count:]
    )
