"""One control group, whichever version the machine has. A hybrid machine counts as v1.

`limits` computes the values that a pod or container should get.
"""

import errno
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Self

from kubeletkit.core import KubeletKitError
from kubeletkit.internal.cgroups.limits import CPU_PERIOD, Limits, curved_weight
from kubeletkit.internal.model.cpuset import format_cpus, parse_cpus

_UNIFIED = ""  # /proc/PID/cgroup lists the v2 hierarchy with no controllers.
_V1_UNLIMITED = 1 << 62  # v1 shows no limit as the largest whole number of pages.
_PAGE_UNITS = (("GB", 30), ("MB", 20), ("KB", 10))
_PROC = Path("/proc")


class CgroupError(KubeletKitError):
    """A cgroup cannot be found, read or changed."""


@dataclass(frozen=True, slots=True)
class Reading:
    """What a cgroup's files hold. v1 has shares and v2 a weight; otherwise `None` is no limit."""

    cpu_shares: int | None
    cpu_weight: int | None
    cpu_quota: int | None
    cpu_period: int
    memory: int | None


@dataclass(frozen=True, slots=True)
class Cgroup:
    """A cgroup's directory in each hierarchy. It need not exist, and reading needs no rights."""

    directories: Mapping[str, Path]
    """By hierarchy, named as in /proc/PID/cgroup: "cpu,cpuacct", "name=systemd", or "" for v2."""

    @classmethod
    def of(cls, pid: int | str = "self", *, proc: Path = _PROC) -> Self:
        """The cgroup that a process is in, as the caller's mounts show it."""
        paths = _memberships(proc, pid)
        directories = {}
        for hierarchy, (root, mount) in _mounts(proc).items():
            path = paths[hierarchy]
            if not path.is_relative_to(root) or ".." in path.relative_to(root).parts:
                raise CgroupError(f"the cgroup {path} of process {pid} is not visible at {mount}")
            directories[hierarchy] = mount / path.relative_to(root)
        return cls(directories)

    @classmethod
    def at(cls, path: str, *, proc: Path = _PROC) -> Self:
        """The cgroup at `path` below each hierarchy's mount."""
        return cls({name: mount for name, (_, mount) in _mounts(proc).items()}).child(path)

    @property
    def version(self) -> int:
        """1 or 2, for cgroup v1 or v2."""
        return 2 if _UNIFIED in self.directories else 1

    def child(self, path: str) -> Self:
        """A descendant, such as "kubepods/burstable"."""
        if ".." in path.split("/"):
            raise CgroupError(f"the cgroup path {path!r} must not contain '..'")
        return type(self)({h: d / path.lstrip("/") for h, d in self.directories.items()})

    def only(self, *controllers: str) -> Self:
        """The same cgroup in just the v1 hierarchies that hold these controllers."""
        wanted = {*controllers, _UNIFIED}
        return type(self)({h: d for h, d in self.directories.items() if wanted & {*h.split(",")}})

    def directory(self, controller: str) -> Path:
        """Where a controller's files are."""
        for hierarchy, directory in self.directories.items():
            if hierarchy == _UNIFIED or controller in hierarchy.split(","):
                return directory
        raise CgroupError(f"the {controller} cgroup controller is not mounted")

    def has(self, controller: str) -> bool:
        """Whether the controller governs this cgroup."""
        if self.version == 2:
            return controller in self._read(controller, "cgroup.controllers").split()
        return bool(self.only(controller).directories)

    def exists(self) -> bool:
        """Whether it has been made, in any hierarchy."""
        return any(directory.is_dir() for directory in self.directories.values())

    def writable(self) -> bool:
        """Whether the caller may make children."""
        return all(os.access(directory, os.W_OK) for directory in self.directories.values())

    def create(self) -> None:
        """Make it, if need be, below a parent that exists. For v2, see `enable_controllers`."""
        for directory in self.directories.values():
            try:
                directory.mkdir(exist_ok=True)
            except OSError as error:
                raise CgroupError(f"cannot create cgroup {directory}: {error.strerror}") from error
        if self.version == 1 and self.has("cpuset"):
            # A new v1 cpuset is empty, and refuses processes.
            for file in ("cpuset.cpus", "cpuset.mems"):
                if not self._read("cpuset", file):
                    self._write("cpuset", file, self._read("cpuset", f"../{file}"))

    def enable_controllers(self) -> None:
        """On v2, hand every controller on to the children. It must hold no process itself."""
        if self.version == 2 and (names := self._read(_UNIFIED, "cgroup.controllers").split()):
            self._write(_UNIFIED, "cgroup.subtree_control", " ".join(f"+{n}" for n in names))

    def join(self, pid: int = 0) -> None:
        """Move a process in, by default the caller. The kernel can take milliseconds."""
        for directory in self.directories.values():
            _write(f"{directory}/cgroup.procs", str(pid))

    def apply(self, limits: Limits, weight: Callable[[int], int] = curved_weight) -> None:
        """Write the limits. v1 refuses a memory limit below usage; v2 kills to meet it."""
        quota, memory = limits.cpu_quota, limits.memory
        if self.version == 2:
            self._write("memory", "memory.max", "max" if memory is None else memory)
            self._write("cpu", "cpu.weight", weight(limits.cpu_shares))
            self._write("cpu", "cpu.max", f"{quota or 'max'} {CPU_PERIOD}")
        else:
            self._write("memory", "memory.limit_in_bytes", -1 if memory is None else memory)
            self._write("cpu", "cpu.shares", limits.cpu_shares)
            self._write("cpu", "cpu.cfs_quota_us", quota or -1)

    def lift_quota(self) -> None:
        """Let its processes use any amount of CPU time."""
        self._write("cpu", *(("cpu.max", "max") if self.version == 2 else ("cpu.cfs_quota_us", -1)))

    def kill_on_oom(self) -> None:
        """Make running out of memory end the cgroup's processes, as on a kubelet: no swapping."""
        settings = {"memory.oom.group": 1, "memory.swap.max": 0}
        for file, value in (settings if self.version == 2 else {"memory.swappiness": 0}).items():
            if (self.directory("memory") / file).exists():
                self._write("memory", file, value)

    def set_cpus(self, cpus: Collection[int]) -> None:
        """Confines its processes to `cpus`."""
        self._write("cpuset", "cpuset.cpus", format_cpus(frozenset(cpus)))

    def set_mems(self, numa_nodes: Collection[int]) -> None:
        """Confines its processes to the memory of `numa_nodes`."""
        self._write("cpuset", "cpuset.mems", format_cpus(frozenset(numa_nodes)))

    def limit_hugepages(self, limits: Mapping[int, int]) -> None:
        """Sets the most bytes of huge pages, by the bytes in a page."""
        suffix = "max" if self.version == 2 else "limit_in_bytes"
        for page, limit in limits.items():
            unit, shift = next(each for each in _PAGE_UNITS if page >> each[1])
            used, reserved = (f"hugetlb.{page >> shift}{unit}.{k}{suffix}" for k in ("", "rsvd."))
            self._write("hugetlb", used, limit)
            # From Linux 5.7. With it, asking for too much fails `mmap`, and not a later access.
            if (self.directory("hugetlb") / reserved).exists():
                self._write("hugetlb", reserved, limit)

    def cpus(self) -> frozenset[int]:
        """The CPUs that its processes may use."""
        file = "cpuset.cpus.effective" if self.version == 2 else "cpuset.cpus"
        return parse_cpus(self._read("cpuset", file))

    def read(self) -> Reading:
        """The CPU and memory settings that are in force."""
        if self.version == 2:
            quota, period = self._read("cpu", "cpu.max").split()
            return Reading(
                cpu_shares=None,
                cpu_weight=int(self._read("cpu", "cpu.weight")),
                cpu_quota=_limit(quota),
                cpu_period=int(period),
                memory=_limit(self._read("memory", "memory.max")),
            )
        return Reading(
            cpu_shares=int(self._read("cpu", "cpu.shares")),
            cpu_weight=None,
            cpu_quota=_limit(self._read("cpu", "cpu.cfs_quota_us")),
            cpu_period=int(self._read("cpu", "cpu.cfs_period_us")),
            memory=_limit(self._read("memory", "memory.limit_in_bytes")),
        )

    def memory_usage(self) -> int:
        """Bytes in use, descendants included."""
        file = "memory.current" if self.version == 2 else "memory.usage_in_bytes"
        return int(self._read("memory", file))

    def oom_kills(self) -> int:
        """How many of its processes the kernel has killed for want of memory."""
        file = "memory.events" if self.version == 2 else "memory.oom_control"
        counters = dict(line.split() for line in self._read("memory", file).splitlines())
        return int(counters.get("oom_kill", 0))

    def processes(self) -> set[int]:
        """The processes in it and in its descendants."""
        pids: set[int] = set()
        for path in _deepest_first(*self.directories.values()):
            with suppress(CgroupError):  # It was removed meanwhile.
                pids.update(map(int, _read(f"{path}/cgroup.procs").split()))
        return pids - {0}  # v2 lists a process of another PID namespace as 0.

    def remove(self) -> None:
        """Remove it and its descendants, if they exist. Raises while any holds a process."""
        for directory in self.directories.values():
            with suppress(OSError):  # Most have no children, and a walk reads dozens of names.
                directory.rmdir()
                continue
            for path in _deepest_first(directory):
                try:
                    os.rmdir(path)
                except OSError as error:
                    if error.errno != errno.ENOENT:
                        message = f"cannot remove cgroup {path}: {error.strerror}"
                        raise CgroupError(message) from error

    def _read(self, controller: str, file: str) -> str:
        return _read(f"{self.directory(controller)}/{file}")

    def _write(self, controller: str, file: str, value: int | str) -> None:
        _write(f"{self.directory(controller)}/{file}", str(value))


def _deepest_first(*directories: Path) -> Iterator[str]:
    return (path for each in directories for path, _, _ in os.walk(each, topdown=False))


def _read(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode().strip()
    except OSError as error:
        raise CgroupError(f"cannot read {path}: {error.strerror}") from error


def _write(path: str, value: str) -> None:
    try:
        with open(os.open(path, os.O_WRONLY | os.O_TRUNC), "wb", buffering=0) as file:
            file.write(value.encode())
    except OSError as error:
        raise CgroupError(f"cannot write {value!r} to {path}: {error.strerror}") from error


def _limit(text: str) -> int | None:
    return None if text in ("max", "-1") or int(text) >= _V1_UNLIMITED else int(text)


def _memberships(proc: Path, pid: int | str) -> dict[str, PurePosixPath]:
    try:
        lines = (proc / str(pid) / "cgroup").read_text().splitlines()
    except OSError as error:
        raise CgroupError(f"cannot read the cgroup of process {pid}: {error.strerror}") from error
    return {name: PurePosixPath(path) for _, name, path in (line.split(":", 2) for line in lines)}


def _mounts(proc: Path) -> dict[str, tuple[PurePosixPath, Path]]:
    """For each hierarchy, the cgroup that is mounted and where. A later mount hides an earlier."""
    hierarchies = _memberships(proc, "self")
    found: dict[str, tuple[PurePosixPath, Path]] = {}
    for line in (proc / "self/mountinfo").read_text(errors="surrogateescape").splitlines():
        mount, _, filesystem = line.partition(" - ")
        root, point = map(_unescape, mount.split(" ")[3:5])
        kind, _, options = filesystem.split(" ")[:3]
        found = {h: m for h, m in found.items() if point == "/" or not m[1].is_relative_to(point)}
        for hierarchy in hierarchies:
            v1 = kind == "cgroup" and {*hierarchy.split(",")} <= {*options.split(",")}
            if (kind == "cgroup2" and hierarchy == _UNIFIED) or v1:
                usual = point.startswith("/sys/fs/cgroup")
                if usual or hierarchy not in found:
                    found[hierarchy] = PurePosixPath(root), Path(point)
    if any("memory" in hierarchy.split(",") for hierarchy in found):
        found.pop(_UNIFIED, None)
    elif _UNIFIED in found:
        found = {_UNIFIED: found[_UNIFIED]}
    if not found:
        raise CgroupError("no cgroup hierarchy is mounted")
    return found


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
