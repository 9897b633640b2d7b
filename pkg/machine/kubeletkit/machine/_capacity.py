"""The node's capacity, and what is left of it for pods."""

from kubeletkit.core import Quantity, UsageError
from kubeletkit.machine._machine import Machine
from kubeletkit.node.config import KubeletConfig


def capacity(machine: Machine, config: KubeletConfig, storage: int = 0) -> dict[str, Quantity]:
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


def allocatable(machine: Machine, config: KubeletConfig, storage: int = 0) -> dict[str, Quantity]:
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
