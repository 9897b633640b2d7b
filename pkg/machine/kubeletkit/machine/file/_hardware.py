"""Reads a machine file's CPUs and memory.

An amount is given either once, for the NUMA nodes to share evenly, or as a list with one for each.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from kubeletkit.core import Quantity
from kubeletkit.internal.documents import Fields
from kubeletkit.machine import hardware
from kubeletkit.machine.file._devices import read_devices
from kubeletkit.machine.file._values import blaming, count
from kubeletkit.machine.hardware import MAX_SIMULATED_CPUS, Machine, NumaNode

T = TypeVar("T")

_KEYS = (
    *("version", "sockets", "coresPerSocket", "threadsPerCore", "numaNodes", "distances"),
    *("caches", "memory", "hugepages", "devices"),
)
_MAX_NUMA_NODES = 64
_MAX_MEMORY = Quantity("64Ti")
_MIN_MEMORY = Quantity("128Mi")
_PAGE_SIZES = [2**power for power in range(16, 35)]


def read_machine(fields: Fields) -> Machine:
    if (version := fields.get("version", int)) != 1:
        raise fields.error("version", f"this release reads version 1, not {version}")
    fields.only(_KEYS)
    sockets = count(fields, "sockets", _MAX_NUMA_NODES, 1)
    cores = count(fields, "coresPerSocket", MAX_SIMULATED_CPUS)
    threads = count(fields, "threadsPerCore", 8, 1)
    if (cpus := sockets * cores * threads) > MAX_SIMULATED_CPUS:
        raise fields.error(
            "coresPerSocket",
            f"{sockets}x{cores}x{threads} makes {cpus} CPUs; the limit is {MAX_SIMULATED_CPUS}",
        )
    nodes = _divisions(fields, "numaNodes", _MAX_NUMA_NODES, sockets, "sockets", sockets * cores)
    caches = _divisions(fields, "caches", MAX_SIMULATED_CPUS, nodes, "NUMA nodes", sockets * cores)
    memory = _memory(fields, nodes)
    pages = _hugepages(fields, memory)
    distances = _distances(fields, nodes) or hardware.usual_distances(sockets, nodes // sockets)
    numa = list(map(NumaNode, memory, pages, distances))
    machine = hardware.assemble(
        numa, sockets=sockets, cores=cores, threads=threads, caches=caches // nodes
    )
    return replace(machine, devices=read_devices(fields, machine.numa_nodes))


def _divisions(fields: Fields, key: str, most: int, wholes: int, name: str, cores: int) -> int:
    """Into how many equal parts the cores fall, each within one of the `wholes`."""
    parts = count(fields, key, most, wholes)
    if parts % wholes:
        raise fields.error(key, f"{wholes} {name} cannot share {parts} evenly")
    if cores % parts:
        raise fields.error(key, f"{parts} cannot share the machine's {cores} cores evenly")
    return parts


def _for_each_node(fields: Fields, key: str, values: Sequence[T], nodes: int) -> Sequence[T]:
    if len(values) != nodes:
        raise fields.error(
            key, f"lists {len(values)}, and needs one for each of {nodes} NUMA nodes"
        )
    return values


def _memory(fields: Fields, nodes: int) -> list[int]:
    if "memory" not in fields:
        return hardware.split_memory(hardware.physical_memory(), nodes)
    given = fields.get("memory", list[Quantity])
    if sum(given, Quantity(0)) > _MAX_MEMORY:
        raise fields.error("memory", f"is more than the limit of {_MAX_MEMORY}")
    sizes = [amount.value >> 12 << 12 for amount in given]  # A kernel counts whole pages.
    if not isinstance(fields.raw["memory"], list):
        sizes = hardware.split_memory(sizes[0], nodes)
    if min(_for_each_node(fields, "memory", sizes, nodes)) < _MIN_MEMORY.value:
        raise fields.error("memory", f"each NUMA node needs at least {_MIN_MEMORY}")
    return sizes


def _hugepages(fields: Fields, memory: Sequence[int]) -> list[dict[int, int]]:
    section, nodes = fields.section("hugepages"), len(memory)
    pages: list[dict[int, int]] = [{} for _ in memory]
    for key in section:
        with blaming(section, key):
            size = Quantity(key).value
        if size not in _PAGE_SIZES:
            raise section.error(key, "a page size is a power of two, such as 2Mi or 1Gi")
        if size in pages[0]:
            raise section.error(key, "this size is given twice")
        counts = section.get(key, list[int])
        if min(counts, default=0) < 0:
            raise section.error(key, "must not be negative")
        if not isinstance(section.raw[key], list):
            counts = [len(range(node, counts[0], nodes)) for node in range(nodes)]
        for node, number in enumerate(_for_each_node(section, key, counts, nodes)):
            pages[node][size] = number
            taken = sum(each * many for each, many in pages[node].items())
            if taken and memory[node] - taken < _MIN_MEMORY.value:
                raise section.error(
                    key,
                    f"huge pages take {taken >> 20}Mi of NUMA node {node}'s memory of "
                    f"{memory[node] >> 20}Mi, and must leave {_MIN_MEMORY}",
                )
    return pages


def _distances(fields: Fields, nodes: int) -> Sequence[tuple[int, ...]]:
    if "distances" not in fields:
        return ()
    rows = fields.get("distances", list[tuple[int, ...]])
    for source, row in enumerate(_for_each_node(fields, "distances", rows, nodes)):
        key = f"distances[{source}]"
        for target, distance in enumerate(_for_each_node(fields, key, row, nodes)):
            # The kernel discards a table that breaks these rules of ACPI's.
            if source == target and distance != 10:
                raise fields.error(f"{key}[{target}]", "a node's distance to itself is 10")
            if source != target and not 10 < distance < 255:
                raise fields.error(f"{key}[{target}]", f"must be from 11 to 254, not {distance}")
    return rows
