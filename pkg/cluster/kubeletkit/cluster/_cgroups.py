"""The cgroups that hold the nodes, always below the caller's own.

On cgroup v1 a node has one new child in each hierarchy. On v2 a cgroup with processes cannot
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
from kubeletkit.internal.cgroups import Cgroup, CgroupError

ROOT = Path("/sys/fs/cgroup")

_OURS = re.compile(r"kubeletkit-[0-9a-f]{16}(-\d+)?")
# The leaf's name goes on to list the controllers that were switched on, and must go off again.
_LEAF = "kubeletkit-callers"
_V2 = ""
_WANTED = {"cpu", "memory", "cpuset", "hugetlb", "io", "pids"}
_EXIT_TIMEOUT = 30.0


def choose() -> dict[str, str]:
    """Names a new cgroup in each hierarchy. Returns none where limits could not be enforced."""
    try:
        own = Cgroup.of()
        if own.version == 2 and own.directory("cpu").name.startswith(_LEAF):
            own = Cgroup({_V2: own.directory("cpu").parent})
        if not (own.writable() and own.has("cpu") and own.has("memory")):
            return {}
    except CgroupError:
        return {}
    chosen = own.child(f"kubeletkit-{os.urandom(8).hex()}")
    return {hierarchy: str(path) for hierarchy, path in chosen.directories.items()}


def as_cgroup(cgroups: Mapping[str, str]) -> Cgroup:
    return Cgroup({hierarchy: Path(path) for hierarchy, path in cgroups.items()})


def create(cgroups: Mapping[str, str]) -> None:
    if _V2 not in cgroups:
        as_cgroup(cgroups).create()
        return
    path = Path(cgroups[_V2])
    with _locked(path.parent):
        _share_controllers(path.parent)
        path.mkdir()


def join(cgroup: Cgroup) -> None:
    """Moves this process, which must have one thread."""
    # On v1, moving a thread skips a global lock that costs milliseconds in each hierarchy.
    for path in cgroup.directories.values():
        (path / ("tasks" if cgroup.version == 1 else "cgroup.procs")).write_text("0")


def node_root() -> Cgroup:
    """The node's cgroup, for a process in its sandbox."""
    if (ROOT / "cgroup.controllers").exists():
        return Cgroup({_V2: ROOT})
    return Cgroup({path.name: path for path in ROOT.iterdir() if not path.is_symlink()})


def enter_leaf() -> None:
    """On v2, moves this process from the root into a leaf, so that pods can have limits."""
    root = Cgroup({_V2: ROOT})
    root.child("node").create()
    join(root.child("node"))
    root.enable_controllers()


def remove(cgroups: Mapping[str, str]) -> None:
    """Removes what `create` made and all below it, once the processes there have ended."""
    for hierarchy, name in cgroups.items():
        path = Path(name)
        if not (_OURS.fullmatch(path.name) and path.resolve().is_relative_to(ROOT)):
            raise ClusterError(f"{name!r} is not a cluster's cgroup, so it is left alone")
        for folder, _, _ in os.walk(path, topdown=False):
            _remove_when_empty(Path(folder))
        if hierarchy == _V2 and path.parent.exists():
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
