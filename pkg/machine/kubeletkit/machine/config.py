"""How the machine is to be shared out, and so what is left of its capacity for pods."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction

from kubeletkit.core import Quantity, UsageError
from kubeletkit.internal.model.hugepages import resource_name, total_bytes
from kubeletkit.machine.hardware import Machine


@dataclass(frozen=True, kw_only=True)
class ResourceConfig:
    """With the kubelet's defaults. `eviction_memory` is an amount, or a share of the capacity."""

    max_pods: int = 110
    pods_per_core: int = 0
    kube_reserved: Mapping[str, Quantity] = field(default_factory=dict)
    system_reserved: Mapping[str, Quantity] = field(default_factory=dict)
    eviction_memory: Quantity | Fraction = field(default_factory=lambda: Quantity("100Mi"))

    cpu_manager_policy: str = "none"
    reserved_system_cpus: frozenset[int] = frozenset()
    full_pcpus_only: bool = False
    strict_cpu_reservation: bool = False
    distribute_cpus_across_numa: bool = False
    distribute_cpus_across_cores: bool = False
    prefer_align_cpus_by_uncorecache: bool = False
    align_by_socket: bool = False

    memory_manager_policy: str = "None"
    reserved_memory: Mapping[tuple[int, str], Quantity] = field(default_factory=dict)
    """By NUMA node and type."""

    topology_manager_policy: str = "none"
    topology_manager_scope: str = "container"
    prefer_closest_numa_nodes: bool = False
    max_allowable_numa_nodes: int = 8

    def reserved(self, resource: str) -> Quantity:
        """What is kept from pods. A list of reserved CPUs overrides any amount of CPU."""
        if resource == "cpu" and self.reserved_system_cpus:
            return Quantity(len(self.reserved_system_cpus))
        zero = Quantity(0)
        return self.kube_reserved.get(resource, zero) + self.system_reserved.get(resource, zero)


def capacity(machine: Machine, config: ResourceConfig, storage: int = 0) -> dict[str, Quantity]:
    """CPU, memory, pods and huge pages; and ephemeral storage, if its size in bytes is given."""
    cpus = len(machine.cpus)
    found = {
        "cpu": Quantity(cpus),
        "memory": Quantity.from_bytes(machine.memory),
        "pods": Quantity(min(config.max_pods, config.pods_per_core * cpus or config.max_pods)),
    }
    for size, count in machine.hugepages.items():
        found[resource_name(size)] = Quantity.from_bytes(size * count)
    if storage:
        found["ephemeral-storage"] = Quantity.from_bytes(storage)
    return found


def held_back(machine: Machine, config: ResourceConfig, resource: str) -> Quantity:
    """The reservations, and for memory also the eviction threshold."""
    eviction = config.eviction_memory if resource == "memory" else Quantity(0)
    if not isinstance(eviction, Quantity):
        eviction = Quantity.from_bytes(int(machine.memory * eviction))
    return config.reserved(resource) + eviction


def allocatable(machine: Machine, config: ResourceConfig, storage: int = 0) -> dict[str, Quantity]:
    """Capacity less reservations. Raises UsageError if more is reserved than there is."""
    left = {}
    for resource, total in capacity(machine, config, storage).items():
        reserved = held_back(machine, config, resource)
        if total < reserved:
            raise UsageError(
                f'invalid Node Allocatable configuration. Resource "{resource}" has a reservation '
                f"of {reserved} but capacity of {total}. Expected capacity >= reservation"
            )
        left[resource] = total - reserved
    huge = Quantity(total_bytes(machine.hugepages))
    left["memory"] = max(left["memory"] - huge, Quantity(0))
    return left
