"""Where each CPU is. The API does not say, but its clients run on the same machine."""

import contextlib
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from kubeletkit.internal.model.cpuset import format_cpus, parse_cpus
from kubeletkit.internal.store import Checkpoint


@dataclass(frozen=True, slots=True)
class Cpu:
    """CPUs with one `core` are siblings, and those with one `cache` share a level 3 cache.

    Both numbers are unique in the machine. None means that the machine does not tell.
    """

    id: int
    numa_node: int | None = None
    socket: int | None = None
    core: int | None = None
    cache: int | None = None


def numa_node_of_cpus(root: Path, sysfs: Path = Path("/sys")) -> dict[int, int]:
    """By CPU, for the kubelet whose root directory this is. Empty if the machine does not tell."""
    note = _nodes_note(root)
    nodes = (note.load() if _readable(note) else None) or {
        path.parent.name.removeprefix("node"): path.read_text()
        for path in sysfs.glob("devices/system/node/node[0-9]*/cpulist")
    }
    return {cpu: int(node) for node, cpus in nodes.items() for cpu in parse_cpus(cpus)}


def cpu_topology(root: Path, sysfs: Path = Path("/sys")) -> tuple[Cpu, ...]:
    """The online CPUs in order, for the kubelet whose root directory this is."""
    nodes = numa_node_of_cpus(root, sysfs)
    if _readable(_nodes_note(root)):
        noted = _topology_note(root).load_as(tuple[Cpu, ...])
        return noted or tuple(Cpu(cpu, nodes[cpu]) for cpu in sorted(nodes))
    folder = sysfs / "devices/system/cpu"
    return tuple(
        Cpu(
            cpu,
            nodes.get(cpu),
            socket=min(_numbers(folder / f"cpu{cpu}/topology/physical_package_id"), default=None),
            core=min(_numbers(folder / f"cpu{cpu}/topology/thread_siblings_list"), default=None),
            cache=min(_numbers(folder / f"cpu{cpu}/cache/index3/id"), default=None),
        )
        for cpu in sorted(_numbers(folder / "online") or nodes)
    )


def note_simulated_cpus(root: Path, by_numa_node: Mapping[int, Collection[int]]) -> None:
    """Tells clients that sysfs does not describe this node; or, given nothing, that it does."""
    _topology_note(root).path.unlink(missing_ok=True)
    if by_numa_node:
        _nodes_note(root).save({node: format_cpus(cpus) for node, cpus in by_numa_node.items()})
    else:
        _nodes_note(root).path.unlink(missing_ok=True)


def note_simulated_topology(root: Path, cpus: Collection[Cpu]) -> None:
    """`note_simulated_cpus`, with the cores and caches too."""
    nodes = {cpu.numa_node or 0 for cpu in cpus}
    note_simulated_cpus(root, {n: [cpu.id for cpu in cpus if cpu.numa_node == n] for n in nodes})
    if cpus:
        _topology_note(root).save([asdict(cpu) for cpu in sorted(cpus, key=lambda cpu: cpu.id)])


def _numbers(file: Path) -> frozenset[int]:
    """Empty where the kernel has no such file, or writes -1 for unknown."""
    with contextlib.suppress(OSError, ValueError):
        return parse_cpus(file.read_text())
    return frozenset()


def _readable(note: Checkpoint) -> bool:
    # The root may be closed to a caller who was given only the socket.
    with contextlib.suppress(PermissionError):
        return note.path.exists()
    return False


def _nodes_note(root: Path) -> Checkpoint:
    return Checkpoint(root / "simulated_cpus", kind="simulated-cpus", version=1)


def _topology_note(root: Path) -> Checkpoint:
    return Checkpoint(root / "simulated_topology", kind="simulated-topology", version=1, sync=False)
