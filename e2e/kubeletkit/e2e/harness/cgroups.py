"""Finds a pod's cgroup from outside, under either cgroup driver and below any root."""

import os
from collections import deque
from pathlib import Path

from kubeletkit.internal.cgroups import Cgroup

_DEPTH = 10


def find(root: Cgroup, pod_uid: str, container_id: str | None = None) -> Cgroup | None:
    """The cgroup of a pod, or of one of its containers."""
    # The systemd driver spells the UID with underscores, in a slice.
    endings = (f"pod{pod_uid}", f"pod{pod_uid.replace('-', '_')}.slice")
    top = root.directory("memory")
    queue = deque([Path()])
    while queue:
        path = queue.popleft()
        children = _children(top / path)
        if path.name.endswith(endings):
            if container_id is None:
                return _below(root, path)
            # CRI-O puts its monitor in a sibling that has the container's ID too.
            named = [child for child in children if container_id in child and "conmon" not in child]
            return _below(root, path / named[0]) if named else None
        if len(path.parts) < _DEPTH:
            queue += (path / child for child in children)
    return None


def _below(root: Cgroup, path: Path) -> Cgroup:
    """`path` below the root of the memory hierarchy, and its counterpart in the others.

    On v1, a node in a container can sit at a different depth in each hierarchy.
    """
    found = {}
    for hierarchy, top in root.only("cpu", "cpuset", "memory").directories.items():
        direct = top / path
        found[hierarchy] = direct if direct.is_dir() else next(top.rglob(path.name), direct)
    return Cgroup(found)


def _children(directory: Path) -> list[str]:
    try:
        with os.scandir(directory) as entries:
            return [entry.name for entry in entries if entry.is_dir()]
    except OSError:  # Other pods come and go while we look.
        return []
