"""The namespaces that a pod's containers share.

There is no pause container. The node holds each namespace by a descriptor, and after a restart
finds it again through a running container. Only a shared PID namespace needs a process.
"""

import concurrent.futures
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from kubeletkit.internal import linux
from kubeletkit.internal.linux import Namespace
from kubeletkit.internal.linux.networks import NetworkNamespace
from kubeletkit.internal.linux.processes import Process
from kubeletkit.internal.model import Json
from kubeletkit.internal.store import Checkpoint
from kubeletkit.internal.tasks.executor import in_daemon_thread

T = TypeVar("T")

_OCI_NAMES = {"net": "network", "ipc": "ipc", "uts": "uts"}
_FLAGS = {"net": Namespace.NETWORK, "ipc": Namespace.IPC, "uts": Namespace.UTS}
# Ignoring SIGCHLD makes the kernel reap the orphans that the first process inherits.
_REAPER = "import signal as s\ns.signal(s.SIGCHLD, s.SIG_IGN)\nwhile True: s.pause()"


class Namespaces:
    """One pod's namespaces. `directory` is its own, and is emptied by a reboot."""

    def __init__(self, directory: Path) -> None:
        self._record = Checkpoint(
            directory / "reaper.json", kind="PodReaper", version=1, sync=False
        )
        self._descriptors: dict[str, int] = {}
        self._reaper: Process | None = None
        self._host_pid = False

    def open(self, pod: Json, hostname: str, member: int | None, network: Path | None) -> None:
        """Make them, or take those of the running process `member`. Blocks.

        `network` is a namespace to join, in place of the machine's or a new one with only loopback.
        """
        spec = pod["spec"]
        kinds = ["net", "uts"] if network or not spec.get("hostNetwork") else []
        kinds += ["ipc"] * (not spec.get("hostIPC"))
        self._host_pid = bool(spec.get("hostPID"))
        self.release()
        if member is not None:
            with suppress(FileNotFoundError):  # It has just ended.
                self._hold(str(member), kinds)
        if len(self._descriptors) < len(kinds):
            self.release()
            _in_own_thread(lambda: self._create(kinds, hostname, network))
        if spec.get("shareProcessNamespace"):
            self._reaper = self._find_reaper() or _in_own_thread(_start_reaper)
            self._record.save(self._reaper.identity())

    def for_spec(self) -> dict[str, str | None]:
        paths: dict[str, str | None] = {
            _OCI_NAMES[kind]: f"/proc/{os.getpid()}/fd/{descriptor}"
            for kind, descriptor in self._descriptors.items()
        }
        if not self._host_pid:
            paths["pid"] = f"/proc/{self._reaper.pid}/ns/pid" if self._reaper else None
        return paths

    def listen(self, port: int) -> socket.socket:
        """A socket that listens on the loopback of a pod with its own network. Blocks."""
        network = NetworkNamespace(self._descriptors["net"])
        return network.call(lambda: socket.create_server(("127.0.0.1", port)))

    def release(self) -> None:
        """Let go. The namespaces last for as long as a process is in them."""
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])
        if self._reaper:
            self._reaper.close()
            self._reaper = None

    async def destroy(self) -> None:
        self.release()
        if reaper := self._find_reaper():
            reaper.signal(signal.SIGKILL)
            try:
                await reaper.wait()
            finally:
                reaper.close()

    def _create(self, kinds: list[str], hostname: str, network: Path | None) -> None:
        linux.unshare(sum(_FLAGS[kind] for kind in kinds if not (kind == "net" and network)))
        if network:
            with network.open("rb") as namespace:
                linux.setns(namespace.fileno())
        if "net" in kinds:
            socket.sethostname(hostname)
            linux.bring_up_loopback()
        self._hold("thread-self", kinds)

    def _hold(self, process: str, kinds: list[str]) -> None:
        for kind in kinds:
            self._descriptors[kind] = os.open(f"/proc/{process}/ns/{kind}", os.O_RDONLY)

    def _find_reaper(self) -> Process | None:
        identity = self._record.load()
        return Process.find(identity) if identity else None


def _in_own_thread(work: Callable[[], T]) -> T:
    """Run `work` in a thread that then ends, so that the namespaces it enters reach no other."""
    return in_daemon_thread(work, concurrent.futures.Future[T]()).result()


def _start_reaper() -> Process:
    linux.unshare(Namespace.PID)
    return Process.spawn([sys.executable, "-I", "-S", "-c", _REAPER])
