"""The machine's hardware: read from sysfs, or made up from a shape such as `2x4x2`."""

import os
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from kubeletkit.core import KubeletKitError, Quantity, UsageError
from kubeletkit.internal.model.cpuset import parse_cpus

MAX_SIMULATED_CPUS = 1024


@dataclass(frozen=True, slots=True)
class Place:
    """Where a CPU sits. A core goes by its lowest CPU, so core ids are unique across sockets.

    `cache` is the uncore cache as a kubelet counts it: the id of the last-level cache, or the
    socket's if there is none or it serves exactly one NUMA node.
    """

    numa_node: int
    socket: int
    core: int
    cache: int = 0


@dataclass(frozen=True)
class NumaNode:
    """What a NUMA node has beside its CPUs.

    Attributes:
        memory: in bytes, including its huge pages.
        hugepages: how many pages of each size in bytes. A size may be listed with none.
        distances: to each NUMA node, in the order of `Machine.numa_nodes`.
    """

    memory: int
    hugepages: Mapping[int, int]
    distances: tuple[int, ...]


@dataclass(frozen=True)
class PciDevice:
    """One simulated device, named like `gpu-0`, at an address like `0000:11:00.0`.

    `root` is its root complex, like `pci0000:10`. `numa_node` is None if it has no affinity.
    """

    name: str
    numa_node: int | None
    address: str
    root: str


@dataclass(frozen=True)
class Partition:
    """A way to split a device into `count` parts, each with this much of its capacity."""

    name: str
    count: int
    capacity: Mapping[str, Quantity]
    attributes: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class DeviceGroup:
    """Simulated devices of one kind.

    Attributes:
        resource: the extended resource that a device plugin serves them as.
        driver: the DRA driver that serves them. With neither, they are only in sysfs.
        vendor: with `device` and `device_class`, the PCI ids.
        attributes: like all that follows, only with a `driver`, and valid for a `dra.Device`.
    """

    name: str
    members: tuple[PciDevice, ...]
    resource: str | None = None
    driver: str | None = None
    vendor: int = 0
    device: int = 0
    device_class: int = 0
    attributes: Mapping[str, Any] = field(default_factory=dict)
    capacity: Mapping[str, Quantity] = field(default_factory=dict)
    shared: bool = False
    partitions: tuple[Partition, ...] = ()


@dataclass(frozen=True)
class Machine:
    """Hardware as the node accounts for it. `memory` is in bytes, and includes the huge pages.

    A simulated machine's CPUs, NUMA nodes and huge pages do not exist, so they must never reach a
    cgroup.
    """

    places: Mapping[int, Place]
    memory: int
    numa_nodes: tuple[int, ...]
    simulated: bool = False
    numa: Mapping[int, NumaNode] = field(default_factory=dict)
    devices: tuple[DeviceGroup, ...] = ()

    @cached_property
    def hugepages(self) -> Mapping[int, int]:
        """How many pages of each size all NUMA nodes have together."""
        total: Counter[int] = Counter()
        for node in self.numa.values():
            total.update(node.hugepages)
        return dict(total)

    @cached_property
    def cpus(self) -> frozenset[int]:
        return frozenset(self.places)

    @cached_property
    def threads_per_core(self) -> int:
        return len(self.places) // len({place.core for place in self.places.values()})

    def cpus_on(self, numa_nodes: Collection[int]) -> frozenset[int]:
        return frozenset(cpu for cpu, place in self.places.items() if place.numa_node in numa_nodes)

    def whole_cores(self, cpus: Collection[int]) -> frozenset[int]:
        """These CPUs and their siblings."""
        cores = {self.places[cpu].core for cpu in cpus}
        return frozenset(cpu for cpu, place in self.places.items() if place.core in cores)


def discover(sysfs: Path = Path("/sys"), usable: Collection[int] | None = None) -> Machine:
    """This machine, less the CPUs that are not `usable`: by default, those the caller may not use.

    A node that was started inside a cpuset could not pin a container outside it.
    """
    system = sysfs / "devices/system"
    try:
        online = parse_cpus((system / "cpu/online").read_text())
        # A kernel built without NUMA has no such folders, and counts as one node.
        nodes = {
            int(folder.name.removeprefix("node")): parse_cpus((folder / "cpulist").read_text())
            for folder in system.glob("node/node[0-9]*")
        } or {0: online}
        numa_node_of = {cpu: node for node, cpus in nodes.items() for cpu in cpus}
        places = {}
        for cpu in sorted(online.intersection(usable or os.sched_getaffinity(0))):
            topology = system / f"cpu/cpu{cpu}/topology"
            node = numa_node_of.get(cpu, min(nodes))
            socket = max(0, int((topology / "physical_package_id").read_text()))  # -1: unknown
            core = min(parse_cpus((topology / "thread_siblings_list").read_text()))
            cache = _uncore_cache(topology.parent, len(nodes[node]))
            places[cpu] = Place(node, socket, core, socket if cache is None else cache)
        numa = {node: _numa_node(sysfs, node) for node in sorted(nodes)}
    except (OSError, ValueError) as error:
        raise KubeletKitError(
            f"cannot read the CPU topology from {system}: {error}. "
            "Mount sysfs, or simulate the hardware with --machine, such as --machine 1x4x2"
        ) from error
    return Machine(places, physical_memory(), tuple(numa), numa=numa)


def _uncore_cache(cpu: Path, cpus_on_node: int) -> int | None:
    for file in sorted(cpu.glob("cache/index*/id")):
        level, shared = (file.with_name(name).read_text() for name in ("level", "shared_cpu_list"))
        if int(level) > 2 and len(parse_cpus(shared)) != cpus_on_node:
            return int(file.read_text())
    return None


def _numa_node(sysfs: Path, node: int) -> NumaNode:
    folder = sysfs / f"devices/system/node/node{node}"
    if not (folder / "meminfo").exists():
        return NumaNode(physical_memory(), _hugepages(sysfs / "kernel/mm"), (10,))
    kibibytes = (folder / "meminfo").read_text().partition("MemTotal:")[2].partition("kB")[0]
    distances = tuple(map(int, (folder / "distance").read_text().split()))
    return NumaNode(int(kibibytes) * 1024, _hugepages(folder), distances)


def _hugepages(folder: Path) -> dict[int, int]:
    return {
        int(file.parent.name.removeprefix("hugepages-")[:-2]) * 1024: int(file.read_text())
        for file in folder.glob("hugepages/hugepages-*kB/nr_hugepages")
    }


def simulate(shape: str) -> Machine:
    """A machine of SOCKETSxCORESxTHREADS, with one NUMA node a socket and this machine's memory."""
    match = re.fullmatch(r"([1-9][0-9]{0,5})x([1-9][0-9]{0,5})x([1-9][0-9]{0,5})", shape.lower())
    if not match:
        raise UsageError(
            f"{shape[:60]!r} is not a machine; write SOCKETSxCORESxTHREADS, such as 2x4x2"
        )
    sockets, cores, threads = map(int, match.groups())
    if (cpus := sockets * cores * threads) > MAX_SIMULATED_CPUS:
        raise UsageError(f"the machine {shape} has {cpus} CPUs; the limit is {MAX_SIMULATED_CPUS}")
    distances = usual_distances(sockets, 1)
    memory = split_memory(physical_memory(), sockets)
    nodes = [NumaNode(size, {}, row) for size, row in zip(memory, distances, strict=True)]
    return assemble(nodes, sockets=sockets, cores=cores, threads=threads)


def assemble(
    nodes: Sequence[NumaNode], *, sockets: int, cores: int, threads: int, caches: int = 1
) -> Machine:
    """A simulated machine with `cores` in each socket, and `caches` in each NUMA node.

    CPUs are numbered as Linux does on x86: the first thread of every core, then the second.
    """
    all_cores = sockets * cores
    places = {}
    for cpu in range(all_cores * threads):
        core = cpu % all_cores
        socket = core // cores
        cache = socket if caches == 1 else core * len(nodes) * caches // all_cores
        places[cpu] = Place(core * len(nodes) // all_cores, socket, core, cache)
    numa = dict(enumerate(nodes))
    memory = sum(node.memory for node in nodes)
    return Machine(places, memory, tuple(numa), simulated=True, numa=numa)


def usual_distances(sockets: int, nodes_per_socket: int) -> list[tuple[int, ...]]:
    """10 to itself, 12 within a socket, and 21 to another."""
    nodes = range(sockets * nodes_per_socket)
    return [
        tuple(
            10 if a == b else 12 if a // nodes_per_socket == b // nodes_per_socket else 21
            for b in nodes
        )
        for a in nodes
    ]


def split_memory(total: int, nodes: int) -> list[int]:
    """Equal shares in whole mebibytes. The first takes what is left over."""
    share = total // nodes >> 20 << 20
    return [total - share * (nodes - 1), *[share] * (nodes - 1)]


def physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
