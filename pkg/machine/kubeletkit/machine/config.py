"""How the machine is to be shared out, and so what is left of its capacity for pods."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction

from kubeletkit.core import Quantity, UsageError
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
    topology_manager_policy: str = "none"
    topology_manager_scope: str = "container"

    def reserved(self, resource: str) -> Quantity:
        """What is kept from pods. A list of reserved CPUs overrides any amount of CPU."""
        if resource == "cpu" and self.reserved_system_cpus:
            return Quantity(len(self.reserved_system_cpus))
        zero = Quantity(0)
        return self.kube_reserved.get(resource, zero) + self.system_reserved.get(resource, zero)


def capacity(machine: Machine, config: ResourceConfig, storage: int = 0) -> dict[str, Quantity]:
    """CPU, memory and pods; and ephemeral storage, if its size in bytes is given."""
    cpus = len(machine.cpus)
    found = {
        "cpu": Quantity(cpus),
        "memory": Quantity.from_bytes(machine.memory),
        "pods": Quantity(min(config.max_pods, config.pods_per_core * cpus or config.max_pods)),
    }
    if storage:
        found["ephemeral-storage"] = Quantity.from_bytes(storage)
    return found


def allocatable(machine: Machine, config: ResourceConfig, storage: int = 0) -> dict[str, Quantity]:
    """Capacity less reservations. Raises UsageError if more is reserved than there is."""
    eviction = config.eviction_memory
    if not isinstance(eviction, Quantity):
        eviction = Quantity.from_bytes(int(machine.memory * eviction))
    left = {}
    for resource, total in capacity(machine, config, storage).items():
        reserved = config.reserved(resource) + (eviction if resource == "memory" else Quantity(0))
        if total < reserved:
            raise UsageError(
                f'invalid Node Allocatable configuration. Resource "{resource}" has a reservation '
                f"of {reserved} but capacity of {total}. Expected capacity >= reservation"
            )
        left[resource] = total - reserved
    return left
