"""A simulated machine as programs find it, in /sys and /proc.

`tree.write` lays the made-up files out in an ordinary folder. `show` mounts that over the kernel's
files, in a private mount namespace and read-only, so the host never changes. A container has a
sysfs of its own, so its runtime repeats the mounts that `shown` lists.
"""

from pathlib import Path

from kubeletkit.internal.linux.namespaces import bind, cover, detach

PCI_VIEW = "sys/bus/pci/.sys"
"""Holds the PCI devices. A container's own /sys/devices cannot be given new folders."""

_PARTS = (
    *("sys/devices/system/cpu", "sys/devices/system/node", "sys/kernel/mm/hugepages"),
    *("sys/bus/cpu/devices", "sys/bus/node/devices", "sys/bus/pci", "proc/cpuinfo", "proc/meminfo"),
)
_DEVICES = Path("/sys/devices")
_RECORD = Path("/run/kubeletkit/simulated-paths")


def show(tree: Path | None) -> None:
    """Shows this tree in place of any other, or with None the real machine.

    The caller has a mount namespace and a /run of its own.
    """
    for path in reversed(_mounted()):
        detach(path)
    _RECORD.parent.mkdir(exist_ok=True)
    with _RECORD.open("w") as record:
        if tree is None:
            return
        if roots := list((tree / PCI_VIEW).glob("devices/*")):
            cover(_DEVICES, list(_DEVICES.iterdir()))  # No folder can be made in sysfs itself.
            print(_DEVICES, file=record)
            for root in roots:
                bind(root, _DEVICES / root.name, read_only=True)
        for point in mount_points(tree):
            bind(tree / point.relative_to("/"), point, read_only=True)
            print(point, file=record)


def shown() -> list[Path]:
    """The made-up paths, for a container to have too. There are none on the real machine."""
    return [path for path in _mounted() if path != _DEVICES]


def mount_points(tree: Path, root: Path = Path("/")) -> list[Path]:
    """Where a kernel lacks a folder, as one without NUMA does, its parent is covered."""
    points = set()
    for part in filter(lambda part: (tree / part).exists(), _PARTS):
        point = next(path for path in (root / part, *(root / part).parents) if path.exists())
        # The lists in /sys/bus/cpu and /sys/bus/node are not worth hiding every other bus for.
        if point == root / part or not part.endswith("/devices"):
            points.add(point)
    return sorted(point for point in points if points.isdisjoint(point.parents))


def _mounted() -> list[Path]:
    try:
        return list(map(Path, _RECORD.read_text().split()))
    except OSError:
        return []
