"""The few system calls that Python 3.11 does not wrap, and processes held by descriptor."""

import asyncio
import concurrent.futures
import ctypes
import os
import signal
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self, TypeVar

from kubeletkit.node._runtime.security import CAPABILITIES, Privileges

T = TypeVar("T")

NAMESPACE_FLAGS = {"net": 0x40000000, "ipc": 0x08000000, "uts": 0x04000000, "pid": 0x20000000}
_MNT_DETACH = 2
_UMOUNT_NOFOLLOW = 8

_libc = ctypes.CDLL(None, use_errno=True)


def unshare(flags: int) -> None:
    _check(_libc.unshare(flags), "unshare")


def setns(descriptor: int) -> None:
    _check(_libc.setns(descriptor, 0), "setns")


def mount(kind: str, target: Path, options: str) -> None:
    name, no_flags = kind.encode(), ctypes.c_ulong(0)
    _check(_libc.mount(name, bytes(target), name, no_flags, os.fsencode(options)), "mount")


def unmount(target: Path) -> None:
    _check(_libc.umount2(bytes(target), _MNT_DETACH | _UMOUNT_NOFOLLOW), "umount")


def _check(result: int, call: str) -> None:
    if result != 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{call}: {os.strerror(number)}")


def in_own_thread(work: Callable[[], T]) -> T:
    """Run `work` in a thread that then ends, so that the namespaces it enters reach no other."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="namespaces").start()
    return future.result()


def own_privileges() -> Privileges:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    bits = int(status["CapEff"], 16) & int(status["CapBnd"], 16)
    capabilities = frozenset(name for bit, name in enumerate(CAPABILITIES) if bits >> bit & 1)
    ranges = [int(size) for size in Path("/proc/self/uid_map").read_text().split()[2::3]]
    may_lower = "SYS_RESOURCE" in capabilities and ranges == [2**32 - 1]
    lowest = -1000 if may_lower else int(Path("/proc/self/oom_score_adj").read_text())
    return Privileges(sum(ranges) == 1, capabilities, lowest)


class Process:
    """A process that is named by a descriptor, so that a reused PID is never signalled."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._descriptor = os.pidfd_open(pid)

    @classmethod
    def spawn(
        cls,
        argv: Sequence[str | Path],
        files: Mapping[int, int] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> Self:
        """Start a program in its own session, with `files` by number and /dev/null otherwise."""
        files = files or {}
        actions: list[tuple[object, ...]] = [
            (os.POSIX_SPAWN_DUP2, ours, theirs) for theirs, ours in files.items()
        ]
        for number in {0, 1, 2} - files.keys():
            actions.append((os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_RDWR, 0))
        pid = os.posix_spawnp(
            argv[0],
            tuple(argv),
            {"PATH": os.environ.get("PATH", os.defpath), **(env or {})},
            file_actions=actions,
            setsid=True,
            setsigmask=(),
            setsigdef=signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP},
        )
        return cls(pid)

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
        fields = Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b")")[2].split()
        return [self.pid, int(fields[19])]

    def signal(self, number: int) -> None:
        if self._descriptor >= 0:
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._descriptor, number)

    async def wait(self) -> int | None:
        """Wait for its end, in one task at a time. Only a child of ours has an exit code."""
        await readable(self._descriptor)
        return self.join()

    def join(self) -> int | None:
        """Block until a child of ours ends, and collect its exit code."""
        try:
            result = os.waitid(os.P_PIDFD, self._descriptor, os.WEXITED)
        except ChildProcessError:
            return None
        assert result is not None
        return result.si_status + (0 if result.si_code == os.CLD_EXITED else 128)

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1


def run(argv: Sequence[str | Path]) -> str | None:
    """Run a program to its end. Returns what it said if it failed."""
    with open(os.memfd_create("output"), "rb") as output:
        process = Process.spawn(argv, {1: output.fileno(), 2: output.fileno()})
        code = process.join()
        process.close()
        output.seek(0)
        said = output.read(4096).decode(errors="replace").strip()
    return (said or f"exit status {code}") if code else None


async def readable(descriptor: int) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)
