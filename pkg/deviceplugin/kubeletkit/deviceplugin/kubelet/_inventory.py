"""One resource's devices, indexed so that serving a pod never walks the whole list."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from kubeletkit.deviceplugin.protocol import HEALTHY
from kubeletkit.proto.deviceplugin.v1beta1 import api_pb2

Place: TypeAlias = tuple[int, ...] | None
"""A device's NUMA nodes. None, for no topology, differs from a topology with no nodes."""


class Counts(NamedTuple):
    """What the node reports for a resource. Devices in use are not subtracted."""

    capacity: int
    allocatable: int


@dataclass(frozen=True)
class DeviceRecord:
    """A device as the pod resources API shows it."""

    resource: str
    id: str
    numa_nodes: Place


class Listed(NamedTuple):
    healthy: bool
    place: Place


def _place(device: api_pb2.Device) -> Place:
    return tuple(node.ID for node in device.topology.nodes) if device.HasField("topology") else None


class Inventory:
    """The latest list of a resource, and which of its devices are free."""

    def __init__(self, devices: Iterable[api_pb2.Device] = (), in_use: Container[str] = ()) -> None:
        self.listed = {d.ID: Listed(d.health == HEALTHY, _place(d)) for d in devices}
        self.healthy = {id_ for id_, device in self.listed.items() if device.healthy}
        self.sizes = Counter(device.place for device in self.listed.values())
        self.free: defaultdict[Place, dict[str, None]] = defaultdict(dict)
        self.give_back(id_ for id_ in self.listed if id_ not in in_use)

    @property
    def counts(self) -> Counts:
        return Counts(len(self.listed), len(self.healthy))

    @property
    def has_topology(self) -> bool:
        return any(place is not None for place in self.sizes)

    def place(self, id_: str) -> Place:
        return self.listed[id_].place if id_ in self.listed else None

    def shows_healthy(self, id_: str) -> bool:
        """The health in a pod's status, where a device that is no longer listed is healthy."""
        return id_ not in self.listed or self.listed[id_].healthy

    def take(self, ids: Iterable[str]) -> None:
        for id_ in ids:
            self.free[self.place(id_)].pop(id_, None)

    def give_back(self, ids: Iterable[str]) -> None:
        for id_ in ids:
            if id_ in self.healthy:
                self.free[self.place(id_)][id_] = None

    def withdraw(self) -> None:
        """No plugin is left: nothing can be allocated, though the list stands."""
        self.healthy.clear()
        self.free.clear()
