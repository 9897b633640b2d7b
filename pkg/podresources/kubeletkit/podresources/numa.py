"""Which NUMA node each CPU is on. The API does not say, but its clients run on the same machine."""

from collections.abc import Mapping
from pathlib import Path

from kubeletkit.internal.model.cpuset import format_cpus, parse_cpus
from kubeletkit.internal.store import Checkpoint


def numa_node_of_cpus(root: Path, sysfs: Path = Path("/sys")) -> dict[int, int]:
    """By CPU, for the kubelet whose root directory this is. Empty if the machine does not tell."""
    note = _note(root)
    try:
        # The root may be closed to a caller who was given only the socket.
        simulated = note.load() if note.path.exists() else None
    except PermissionError:
        simulated = None
    nodes = simulated or {
        path.parent.name.removeprefix("node"): path.read_text()
        for path in sysfs.glob("devices/system/node/node[0-9]*/cpulist")
    }
    return {cpu: int(node) for node, cpus in nodes.items() for cpu in parse_cpus(cpus)}


def note_simulated_cpus(root: Path, by_numa_node: Mapping[int, frozenset[int]]) -> None:
    """Tells clients that sysfs does not describe this node; or, given nothing, that it does."""
    if by_numa_node:
        _note(root).save({node: format_cpus(cpus) for node, cpus in by_numa_node.items()})
    else:
        _note(root).path.unlink(missing_ok=True)


def _note(root: Path) -> Checkpoint:
    return Checkpoint(root / "simulated_cpus", kind="simulated-cpus", version=1)
