"""The files of a simulated machine, in the kernel's formats."""

import functools
import os
import re
import struct
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from pathlib import Path, PurePath

from kubeletkit.internal.model.cpuset import format_cpus
from kubeletkit.internal.model.hugepages import total_bytes
from kubeletkit.machine.hardware import DeviceGroup, Machine, PciDevice, Place, physical_memory
from kubeletkit.machine.sysfs import PCI_VIEW

# A path, with the file's content. A `PurePath` is a link's target, and None an empty folder.
_Entries = Iterator[tuple[str, object]]
_Cpus = frozenset[int]

_SYSTEM = "sys/devices/system"
_CACHES = ((1, "Data", 32), (1, "Instruction", 32), (2, "Unified", 1024), (3, "Unified", 32768))


def write(machine: Machine, tree: Path, proc: Path = Path("/proc")) -> None:
    """Fills `tree` with sys/ and proc/. What is not simulated, such as CPU flags, is `proc`'s."""
    make_folder = functools.cache(lambda path: os.makedirs(path, exist_ok=True))
    written: dict[bytes, str] = {}
    for name, content in _entries(machine, proc):
        path = f"{tree}/{name}"
        make_folder(os.path.dirname(path))
        data = content if isinstance(content, bytes) else f"{content}\n".encode()
        if content is None:
            make_folder(path)
        elif isinstance(content, PurePath):
            os.symlink(content, path)
        elif data in written:
            os.link(written[data], path)  # Most of some 40 files a CPU are alike.
        else:
            Path(written.setdefault(data, path)).write_bytes(data)
            os.chmod(path, 0o444)
    for folder, _, _ in os.walk(tree):
        os.chmod(folder, 0o755)  # Whatever the umask, a pod's user can look.


def _entries(machine: Machine, proc: Path) -> _Entries:
    yield from _cpus(machine, (proc / "cpuinfo").read_text())
    yield from _numa_nodes(machine)
    yield from _hugepages("sys/kernel/mm", machine.hugepages)
    # A machine with the host's memory keeps the host's figures, which are live.
    if machine.hugepages or machine.memory != physical_memory():
        yield "proc/meminfo", _meminfo(machine, (proc / "meminfo").read_text())
    if machine.devices:
        yield "sys/bus/pci/devices", PurePath(PurePath(PCI_VIEW).name, "bus/pci/devices")
        yield "sys/bus/pci/drivers", None
    for group in machine.devices:
        for member in group.members:
            yield from _pci_device(machine, group, member)


def _cpus(machine: Machine, cpuinfo: str) -> _Entries:
    for name in ("online", "possible", "present"):
        yield f"{_SYSTEM}/cpu/{name}", format_cpus(machine.cpus)
    yield from _within(f"{_SYSTEM}/cpu", offline="", isolated="", kernel_max=8191)
    cores = _grouped(machine, lambda place: place.core)
    sockets = _grouped(machine, lambda place: place.socket)
    caches = _grouped(machine, lambda place: (place.numa_node, place.cache))
    processors = []
    for cpu, place in machine.places.items():
        folder, node = f"{_SYSTEM}/cpu/cpu{cpu}", f"node{place.numa_node}"
        core, socket = cores[cpu], sockets[cpu]
        core_id = place.core - min(socket[1])
        yield f"sys/bus/cpu/devices/cpu{cpu}", PurePath(f"../../../devices/system/cpu/cpu{cpu}")
        yield f"{_SYSTEM}/node/{node}/cpu{cpu}", PurePath(f"../../cpu/cpu{cpu}")
        yield f"{folder}/{node}", PurePath(f"../../node/{node}")
        yield f"{folder}/online", 1
        topology = f"{folder}/topology"
        yield from _within(topology, core_id=core_id, physical_package_id=place.socket)
        for name, (_, cpus) in {
            "thread_siblings": core,
            "core_cpus": core,
            "core_siblings": socket,
            "package_cpus": socket,
        }.items():
            yield f"{topology}/{name}", _mask(cpus, len(machine.cpus))
            yield f"{topology}/{name}_list", _list(cpus)
        for index, (level, kind, kibibytes) in enumerate(_CACHES):
            number, cpus = caches[cpu] if level == 3 else core
            yield from _within(
                f"{folder}/cache/index{index}",
                id=number,
                level=level,
                type=kind,
                size=f"{kibibytes}K",
                coherency_line_size=64,
                shared_cpu_list=_list(cpus),
                shared_cpu_map=_mask(cpus, len(machine.cpus)),
            )
        changes = {
            "processor": cpu,
            "physical id": place.socket,
            "siblings": len(socket[1]),
            "core id": core_id,
            "cpu cores": len(socket[1]) // len(core[1]),
            "apicid": cpu,
            "initial apicid": cpu,
        }
        processors.append(_changed(cpuinfo.partition("\n\n")[0], changes, "{}\t: {}"))
    yield "proc/cpuinfo", "\n\n".join(processors) + "\n"


def _grouped(machine: Machine, key: Callable[[Place], Hashable]) -> dict[int, tuple[int, _Cpus]]:
    """By CPU, the number and the CPUs of its group."""
    groups = defaultdict(list)
    for cpu, place in machine.places.items():
        groups[key(place)].append(cpu)
    return {cpu: group for group in enumerate(map(frozenset, groups.values())) for cpu in group[1]}


def _numa_nodes(machine: Machine) -> _Entries:
    for name in ("online", "possible", "has_cpu", "has_memory", "has_normal_memory"):
        yield f"{_SYSTEM}/node/{name}", format_cpus(machine.numa_nodes)
    for number, node in machine.numa.items():
        folder, cpus = f"{_SYSTEM}/node/node{number}", machine.cpus_on([number])
        huge = total_bytes(node.hugepages)
        sizes = {"MemTotal": node.memory, "MemFree": node.memory - huge, "MemUsed": huge}
        link = PurePath(f"../../../devices/system/node/node{number}")
        yield f"sys/bus/node/devices/node{number}", link
        yield from _within(
            folder,
            cpulist=_list(cpus),
            cpumap=_mask(cpus, len(machine.cpus)),
            distance=" ".join(map(str, node.distances)),
            meminfo="\n".join(f"Node {number} {k}: {v >> 10:15} kB" for k, v in sizes.items()),
        )
        yield from _hugepages(folder, node.hugepages)


def _hugepages(parent: str, pages: Mapping[int, int]) -> _Entries:
    yield f"{parent}/hugepages", None
    for size, count in pages.items():
        yield from _within(
            f"{parent}/hugepages/hugepages-{size >> 10}kB",
            nr_hugepages=count,
            free_hugepages=count,
            resv_hugepages=0,
            surplus_hugepages=0,
        )


def _meminfo(machine: Machine, real: str) -> str:
    huge = total_bytes(machine.hugepages)
    usual, free = min(machine.hugepages, default=2**21), machine.memory - huge
    sizes = {"MemTotal": machine.memory, "MemFree": free, "MemAvailable": free}
    sizes |= dict.fromkeys(("Buffers", "Cached", "SReclaimable", "Shmem"), 0)  # `free` adds them.
    sizes |= {"Hugepagesize": usual, "Hugetlb": huge}
    counts = dict.fromkeys(("HugePages_Total", "HugePages_Free"), machine.hugepages.get(usual, 0))
    kibibytes = {name: f"{size >> 10} kB" for name, size in sizes.items()}
    return _changed(real, {**kibibytes, **counts}, "{}: {:>15}")


def _pci_device(machine: Machine, group: DeviceGroup, device: PciDevice) -> _Entries:
    path, node = f"devices/{device.root}/{device.address}", device.numa_node
    cpus = machine.cpus if node is None else machine.cpus_on([node])
    yield f"{PCI_VIEW}/bus/pci/devices/{device.address}", PurePath("../../..", path)
    files = {
        "vendor": f"{group.vendor:#06x}",
        "device": f"{group.device:#06x}",
        "class": f"{group.device_class:#08x}",
        "subsystem_vendor": "0x0000",
        "subsystem_device": "0x0000",
        "revision": "0x00",
        "numa_node": -1 if node is None else node,
        "local_cpulist": _list(cpus),
        "local_cpus": _mask(cpus, len(machine.cpus)),
        "irq": 0,
        "resource": "\n".join([" ".join([f"{0:#018x}"] * 3)] * 7),
        # The header of its configuration space, where lspci and hwloc read the ids again.
        "config": struct.pack("<HH4xI52x", group.vendor, group.device, group.device_class << 8),
    }
    yield from _within(f"{PCI_VIEW}/{path}", **files)


def _within(folder: str, **files: object) -> _Entries:
    return ((f"{folder}/{name}", content) for name, content in files.items())


def _changed(text: str, changes: Mapping[str, object], line: str) -> str:
    """`text`, made of `name: value` lines, with other values for some names."""
    lines = {re.sub(r"\s*:.*", "", each): each for each in text.splitlines()}
    lines |= {name: line.format(name, value) for name, value in changes.items()}
    return "\n".join(lines.values())


@functools.lru_cache(maxsize=16)
def _list(cpus: _Cpus) -> str:
    return format_cpus(cpus)


@functools.lru_cache(maxsize=16)
def _mask(cpus: _Cpus, total: int) -> str:
    """A bit for each CPU, in hexadecimal words of 32 from the highest."""
    digits = f"{sum(1 << cpu for cpu in cpus):0{(total + 3) // 4}x}"
    return ",".join(digits[max(0, end - 8) : end] for end in range(len(digits), 0, -8)[::-1])
