"""The cgroups that hold a node, always below the caller's own.

On cgroup v1 that is one new child in each hierarchy. On v2 a cgroup that holds processes cannot
give controllers to its children. So the first cluster moves the processes of the caller's cgroup
into a leaf inside it, where the same limits bind them, and the last cluster moves them back.
"""

import contextlib
import errno
import fcntl
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from kubeletkit.cluster._errors import ClusterError
from kubeletkit.cluster._namespaces import Mount
from kubeletkit.core._cgroups import Cgroup

ROOT = Path("/sys/fs/cgroup")

_OURS = re.compile(r"kubeletkit-[0-9a-f]{16}")
# The leaf's name goes on to list the controllers that were switched on, and must go off again.
_LEAF = "kubeletkit-callers"
_NEEDED = {"cpu", "memory"}
_WANTED = {*_NEEDED, "cpuset", "hugetlb", "io", "pids"}
_EXIT_TIMEOUT = 30.0


def own_cgroups(membership: str, mounts: Iterable[Mount]) -> dict[Path, Path]:
    """Returns a process's cgroup by mount point, from the text of its /proc/PID/cgroup.

    The v2 hierarchy of a hybrid machine has no controllers, and is left out.
    """
    visible = {mount.point: mount for mount in mounts}
    found = {}
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        for mount in visible.values():
            if controllers:
                serves = mount.type == "cgroup" and mount.point.parent == ROOT
                serves = serves and set(controllers.split(",")) <= set(mount.options)
            else:
                serves = mount.type == "cgroup2" and mount.point == ROOT
            if serves and Path(path).is_relative_to(mount.root) and "/.." not in path:
                found[mount.point] = mount.point / Path(path).relative_to(mount.root)
    return found


def choose(own: Mapping[Path, Path]) -> dict[str, str]:
    """Names a new cgroup in each hierarchy. Returns none where limits could not be enforced."""
    parents = {
        point: path.parent if path.name.startswith(_LEAF) else path for point, path in own.items()
    }
    if not all(os.access(path, os.W_OK) for path in parents.values()):
        return {}
    if ROOT in parents and not _words(parents[ROOT] / "cgroup.controllers") >= _NEEDED:
        return {}
    name = f"kubeletkit-{os.urandom(8).hex()}"
    return {str(point): str(path / name) for point, path in parents.items()}


def as_cgroup(cgroups: Mapping[str, str]) -> Cgroup | None:
    return (
        Cgroup({Path(point).name: Path(path) for point, path in cgroups.items()})
        if cgroups
        else None
    )


def create(cgroups: Mapping[str, str]) -> None:
    for point, name in cgroups.items():
        path = Path(name)
        if Path(point) == ROOT:
            with _locked(path.parent):
                _share_controllers(path.parent)
                path.mkdir()
            continue
        path.mkdir()
        for file in ("cpuset.cpus", "cpuset.mems"):  # A new v1 cpuset admits no process.
            if (path / file).exists():
                (path / file).write_text((path.parent / file).read_text())


def join(cgroups: Iterable[Path | str]) -> None:
    """Moves this process, which must have one thread."""
    for path in map(Path, cgroups):
        # On v1, moving a thread skips a global lock that costs milliseconds in each hierarchy.
        (path / ("tasks" if (path / "tasks").exists() else "cgroup.procs")).write_text("0")


def step_aside(root: Path) -> None:
    """Moves this process into a leaf of the v2 cgroup `root`, so that pods can have limits."""
    (root / "node").mkdir()
    join([root / "node"])
    _switch(root, "+", _words(root / "cgroup.controllers"))


def remove(cgroups: Mapping[str, str]) -> None:
    """Removes what `create` made and all below it, once the processes there have ended."""
    for point, name in cgroups.items():
        path = Path(name)
        if not (_OURS.fullmatch(path.name) and path.resolve().is_relative_to(ROOT)):
            raise ClusterError(f"{name!r} is not a cluster's cgroup, so it is left alone")
        for folder, _, _ in os.walk(path, topdown=False):
            _remove_when_empty(Path(folder))
        if Path(point) == ROOT and path.parent.exists():
            with _locked(path.parent):
                _restore(path.parent)


def thaw(cgroups: Mapping[str, str]) -> None:
    """Thaws v1 cgroups, where a frozen process cannot even be killed. Runtimes freeze briefly."""
    for name in cgroups.values():
        if _OURS.fullmatch(Path(name).name) and Path(name, "freezer.state").exists():
            for folder, _, _ in os.walk(name):
                with contextlib.suppress(OSError):
                    Path(folder, "freezer.state").write_text("THAWED")


def _share_controllers(parent: Path) -> None:
    available = _words(parent / "cgroup.controllers") & _WANTED
    missing = available - _words(parent / "cgroup.subtree_control")
    if not missing:
        return
    leaf = parent / ".".join([_LEAF, *sorted(missing)])
    leaf.mkdir(exist_ok=True)
    if (parent / "cgroup.type").exists():  # Only the machine's root has none, and may hold both.
        _move_all(parent, leaf)
    _switch(parent, "+", missing)


def _restore(parent: Path) -> None:
    if any(_OURS.fullmatch(child.name) for child in parent.iterdir()):
        return
    for leaf in parent.glob(f"{_LEAF}.*"):
        # This fails only if something else has come to rely on the controllers.
        with contextlib.suppress(OSError):
            _switch(parent, "-", leaf.name.split(".")[1:])
            _move_all(leaf, parent)
            leaf.rmdir()


def _move_all(source: Path, target: Path) -> None:
    for _ in range(100):  # A process may fork before its turn.
        for pid in (pids := _words(source / "cgroup.procs")):
            with contextlib.suppress(ProcessLookupError):
                (target / "cgroup.procs").write_text(pid)
        if not pids:
            return


def _remove_when_empty(path: Path) -> None:
    deadline = time.monotonic() + _EXIT_TIMEOUT
    while True:
        try:
            return path.rmdir()
        except FileNotFoundError:
            return None
        except OSError as error:
            if error.errno != errno.EBUSY or time.monotonic() > deadline:
                raise ClusterError(f"cannot remove the cgroup {path}: {error.strerror}") from None
        time.sleep(0.01)  # v1 has no event for the end of a cgroup's last process.


def _switch(path: Path, sign: str, controllers: Iterable[str]) -> None:
    (path / "cgroup.subtree_control").write_text(" ".join(sign + name for name in controllers))


def _words(path: Path) -> set[str]:
    return set(path.read_text().split())


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
