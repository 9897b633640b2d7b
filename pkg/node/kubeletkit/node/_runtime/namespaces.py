"""The namespaces that a pod's containers share, and the pod's way to the API server.

There is no pause container. The node holds each namespace by a descriptor, and after a restart
finds it again through a running container. Only a shared PID namespace needs a process.
"""

import asyncio
import fcntl
import os
import signal
import socket
import struct
import sys
from contextlib import suppress
from pathlib import Path

from kubeletkit.core._model import Json
from kubeletkit.core._store import Checkpoint
from kubeletkit.core._tasks import Tasks
from kubeletkit.node._runtime import linux

_OCI_NAMES = {"net": "network", "ipc": "ipc", "uts": "uts"}
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1
# Ignoring SIGCHLD makes the kernel reap the orphans that the first process inherits.
_REAPER = "import signal as s\ns.signal(s.SIGCHLD, s.SIG_IGN)\nwhile True: s.pause()"


class Namespaces:
    """One pod's namespaces. `directory` is its own, and is emptied by a reboot."""

    def __init__(self, directory: Path) -> None:
        self._record = Checkpoint(
            directory / "reaper.json", kind="PodReaper", version=1, sync=False
        )
        self._descriptors: dict[str, int] = {}
        self._reaper: linux.Process | None = None
        self._host_pid = False

    def open(self, pod: Json, hostname: str, member: int | None) -> None:
        """Make them, or take those of the running process `member`. Blocks."""
        spec = pod["spec"]
        kinds = ["net", "uts"] * (not spec.get("hostNetwork")) + ["ipc"] * (not spec.get("hostIPC"))
        self._host_pid = bool(spec.get("hostPID"))
        self.release()
        if member is not None:
            with suppress(FileNotFoundError):  # It has just ended.
                self._hold(str(member), kinds)
        if len(self._descriptors) < len(kinds):
            self.release()
            linux.in_own_thread(lambda: self._create(kinds, hostname))
        if spec.get("shareProcessNamespace"):
            self._reaper = self._find_reaper() or linux.in_own_thread(_start_reaper)
            self._record.save(self._reaper.identity())

    def for_spec(self) -> dict[str, str | None]:
        paths: dict[str, str | None] = {
            _OCI_NAMES[kind]: f"/proc/{os.getpid()}/fd/{descriptor}"
            for kind, descriptor in self._descriptors.items()
        }
        if not self._host_pid:
            paths["pid"] = f"/proc/{self._reaper.pid}/ns/pid" if self._reaper else None
        return paths

    def listen(self, port: int) -> socket.socket | None:
        """A socket that listens on the pod's own loopback, if it has one. Blocks."""
        if "net" not in self._descriptors:
            return None

        def inside() -> socket.socket:
            linux.setns(self._descriptors["net"])
            return socket.create_server(("127.0.0.1", port))

        return linux.in_own_thread(inside)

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

    def _create(self, kinds: list[str], hostname: str) -> None:
        linux.unshare(sum(linux.NAMESPACE_FLAGS[kind] for kind in kinds))
        if "net" in kinds:
            socket.sethostname(hostname)
            with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
                fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        self._hold("thread-self", kinds)

    def _hold(self, process: str, kinds: list[str]) -> None:
        for kind in kinds:
            self._descriptors[kind] = os.open(f"/proc/{process}/ns/{kind}", os.O_RDONLY)

    def _find_reaper(self) -> linux.Process | None:
        identity = self._record.load()
        return linux.Process.find(identity) if identity else None


def _start_reaper() -> linux.Process:
    linux.unshare(linux.NAMESPACE_FLAGS["pid"])
    return linux.Process.spawn([sys.executable, "-I", "-S", "-c", _REAPER])


async def relay(listener: socket.socket, host: str, port: int) -> None:
    """Carry each connection to `listener` on to an address outside the pod, until cancelled."""
    loop = asyncio.get_running_loop()
    listener.setblocking(False)
    async with Tasks() as tasks:
        while True:
            try:
                inside, _ = await loop.sock_accept(listener)
            except OSError:  # Out of descriptors, for now.
                await asyncio.sleep(0.1)
            else:
                tasks.spawn(_carry(inside, host, port))


async def _carry(inside: socket.socket, host: str, port: int) -> None:
    loop = asyncio.get_running_loop()

    async def copy(source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := await loop.sock_recv(source, 65536):
                await loop.sock_sendall(sink, data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with inside, suppress(OSError), socket.socket(family) as outside:
        outside.setblocking(False)
        await loop.sock_connect(outside, (host, port))
        async with Tasks() as tasks:
            tasks.spawn(copy(inside, outside))
            await copy(outside, inside)
