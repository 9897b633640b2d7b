"""The machine's CPUs and memory: read from sysfs, or made up from a shape such as `2x4x2`."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kubeletkit.core import KubeletKitError, UsageError
from kubeletkit.internal.model.cpuset import parse_cpus

MAX_SIMULATED_CPUS = 1024


@dataclass(frozen=True, slots=True)
class Place:
    """Where a CPU sits. A core goes by its lowest CPU, so core ids are unique across sockets."""

    numa_node: int
    socket: int
    core: int


@dataclass(frozen=True)
class Machine:
    """Hardware as the node accounts for it. `memory` is in bytes.

    The CPUs of a simulated machine do not exist, so its CPU sets must never reach a cgroup.
    """

    places: Mapping[int, Place]
    memory: int
    numa_nodes: tuple[int, ...]
    simulated: bool = False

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
            places[cpu] = Place(
                numa_node=numa_node_of.get(cpu, min(nodes)),
                socket=max(0, int((topology / "physical_package_id").read_text())),  # -1: unknown
                core=min(parse_cpus((topology / "thread_siblings_list").read_text())),
            )
    except (OSError, ValueError) as error:
        raise KubeletKitError(
            f"cannot read the CPU topology from {system}: {error}. "
            "Mount sysfs, or simulate the hardware with --machine, such as --machine 1x4x2"
        ) from error
    return Machine(places, _physical_memory(), tuple(sorted(nodes)))


def simulate(shape: str) -> Machine:
    """A machine of SOCKETSxCORESxTHREADS, with one NUMA node a socket and this machine's memory.

    CPUs are numbered as Linux does on x86: the first thread of every core, then the second.
    """
    match = re.fullmatch(r"([1-9][0-9]{0,5})x([1-9][0-9]{0,5})x([1-9][0-9]{0,5})", shape.lower())
    if not match:
        raise UsageError(
            f"{shape[:60]!r} is not a machine; write SOCKETSxCORESxTHREADS, such as 2x4x2"
        )
    sockets, cores_per_socket, threads = map(int, match.groups())
    cores = sockets * cores_per_socket
    if cores * threads > MAX_SIMULATED_CPUS:
        raise UsageError(
            f"the machine {shape} has {cores * threads} CPUs; the limit is {MAX_SIMULATED_CPUS}"
        )
    places = {}
    for cpu in range(cores * threads):
        core = cpu % cores
        socket = core // cores_per_socket
        places[cpu] = Place(numa_node=socket, socket=socket, core=core)
    return Machine(places, _physical_memory(), tuple(range(sockets)), simulated=True)


def _physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
