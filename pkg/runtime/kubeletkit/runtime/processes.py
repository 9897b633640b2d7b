"""The processes that the runtime starts and finds again, and what it may grant them."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from kubeletkit.internal import linux
from kubeletkit.runtime.security import CAPABILITIES, Privileges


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
        self._descriptor = linux.pidfd_open(pid)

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
        fields = Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b")")[2].split()
        return [self.pid, int(fields[19])]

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


def run(argv: Sequence[str | Path]) -> str | None:
    """Run a program to its end. Returns what it said if it failed."""
    with open(linux.memfd_create("output"), "rb") as output:
        process = Process.spawn(argv, {1: output.fileno(), 2: output.fileno()})
        code = process.join()
        process.close()
        output.seek(0)
        said = output.read(4096).decode(errors="replace").strip()
    return (said or f"exit status {code}") if code else None
