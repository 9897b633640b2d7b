"""One node's holdings as the rows of a table, or as JSON."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from kubeletkit.core import Quantity
from kubeletkit.internal.model import Json
from kubeletkit.internal.model.cpuset import format_cpus
from kubeletkit.podresources import Container, Pod, Resources
from kubeletkit.podresources.report import plain

NONE = "-"
LIST_COLUMNS = "namespace", "pod", "container", "resource", "numa", "assigned"
FREE_COLUMNS = "numa", "resource", "free", "allocatable", "free-ids"
NOTHING_HELD = "No pod holds a device, an exclusive CPU, pinned memory or a claim."

Row = tuple[object, ...]


def pod_rows(pod: Pod, cpu_nodes: Mapping[int, int]) -> Iterator[Row]:
    for container in (Container("(pod)", cpus=pod.cpus, memory=pod.memory), *pod.containers):
        holder = pod.namespace, pod.name, container.name
        for (numa, resource), share in sorted(_shares(container, cpu_nodes).items()):
            yield *holder, resource, numa_cell(numa), share.ids or share.amount
        for claim in container.claims:
            ids = ",".join(dict.fromkeys(device.id for device in claim.devices))
            yield *holder, f"claim:{claim.name}", NONE, ids or NONE


def free_rows(whole: Resources, free: Resources, cpu_nodes: Mapping[int, int]) -> Iterator[Row]:
    left = _shares(free, cpu_nodes)
    for (numa, resource), share in sorted(_shares(whole, cpu_nodes).items()):
        part = left.get((numa, resource), _Share(0, None))
        yield numa_cell(numa), resource, part.amount, share.amount, part.ids or NONE


def numa_cell(numa: Iterable[int]) -> str:
    return ",".join(map(str, numa)) or NONE


def held_json(held: Pod | Container | Resources, cpu_nodes: Mapping[int, int]) -> Json:
    """With `cpuNumaNodes` beside each `cpus`."""
    data: Json = plain(held) | {"cpuNumaNodes": cpus_json(held.cpus, cpu_nodes)}
    if isinstance(held, Pod):
        data["containers"] = [held_json(container, cpu_nodes) for container in held.containers]
    return data


def cpus_json(cpus: Iterable[int], cpu_nodes: Mapping[int, int]) -> Json:
    return {str(cpu): cpu_nodes.get(cpu) for cpu in sorted(cpus)}


class _Share(NamedTuple):
    """How much of one resource lies on one set of NUMA nodes."""

    amount: int | Quantity
    ids: str | None


def _shares(
    held: Container | Resources, cpu_nodes: Mapping[int, int]
) -> dict[tuple[tuple[int, ...], str], _Share]:
    cpus: dict[tuple[int, ...], list[int]] = {}
    for cpu in held.cpus:
        cpus.setdefault((cpu_nodes[cpu],) if cpu in cpu_nodes else (), []).append(cpu)
    devices: dict[tuple[tuple[int, ...], str], list[str]] = {}
    for device in held.devices:
        devices.setdefault((device.numa_nodes, device.resource), []).append(device.id)
    sizes: Counter[tuple[tuple[int, ...], str]] = Counter()
    for block in held.memory:
        sizes[block.numa_nodes, block.type] += block.size
    return (
        {(numa, "cpu"): _Share(len(ids), format_cpus(ids)) for numa, ids in cpus.items()}
        | {key: _Share(len(ids), ",".join(ids)) for key, ids in devices.items()}
        | {key: _Share(Quantity.from_bytes(size), None) for key, size in sizes.items()}
    )
