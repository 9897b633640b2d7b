"""What the kubelet reports, as frozen values in a stable order."""

from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True, order=True)
class Device:
    """A device plugin's device. `numa_nodes` is empty if the plugin reports none."""

    resource: str
    id: str
    numa_nodes: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True, order=True)
class Memory:
    """A block from the static memory manager: `size` bytes of `memory` or `hugepages-<size>`."""

    type: str
    size: int
    numa_nodes: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class ClaimDevice:
    """A device that a DRA driver has prepared. `share_id` tells the shares of one device apart."""

    driver: str
    pool: str
    device: str
    share_id: str | None = None
    cdi_devices: tuple[str, ...] = ()

    @property
    def id(self) -> str:
        """`driver/pool/device`, which is unique in the cluster."""
        return f"{self.driver}/{self.pool}/{self.device}"


@dataclass(frozen=True, slots=True)
class Claim:
    """A ResourceClaim with all its prepared devices, whichever requests the container uses."""

    name: str
    namespace: str
    devices: tuple[ClaimDevice, ...] = ()


@dataclass(frozen=True, slots=True)
class Container:
    """A sidecar or app container. `cpus` are its exclusive ones: none on the shared pool."""

    name: str
    devices: tuple[Device, ...] = ()
    cpus: frozenset[int] = frozenset()
    memory: tuple[Memory, ...] = ()
    claims: tuple[Claim, ...] = ()


@dataclass(frozen=True, slots=True)
class Pod:
    """A pod and what was allocated to it, which may be before it runs.

    `cpus` and `memory` are set only by a pod-level allocation, and then include its containers'.
    """

    name: str
    namespace: str
    containers: tuple[Container, ...] = ()
    cpus: frozenset[int] = frozenset()
    memory: tuple[Memory, ...] = ()


@dataclass(frozen=True, slots=True)
class Resources:
    """What a node can hand out for exclusive use. DRA devices are in ResourceSlices instead."""

    devices: tuple[Device, ...] = ()
    cpus: frozenset[int] = frozenset()
    memory: tuple[Memory, ...] = ()

    def without(self, pods: Sequence[Pod]) -> "Resources":
        """What is left beside these pods."""
        containers = [container for pod in pods for container in pod.containers]
        held = {(device.resource, device.id) for c in containers for device in c.devices}
        blocks = [
            block
            for pod in pods
            for block in pod.memory or [block for c in pod.containers for block in c.memory]
        ]
        return Resources(
            tuple(device for device in self.devices if (device.resource, device.id) not in held),
            self.cpus.difference(*(pod.cpus for pod in pods), *(c.cpus for c in containers)),
            _memory_left(self.memory, blocks),
        )


def _memory_left(pools: Sequence[Memory], blocks: Sequence[Memory]) -> tuple[Memory, ...]:
    # The API does not say how a block is split over its nodes. The kubelet fills them in order.
    left = list(pools)
    for block in sorted(blocks, key=lambda block: len(block.numa_nodes)):
        owed = block.size
        for index, pool in enumerate(left):
            if pool.type == block.type and set(pool.numa_nodes) <= set(block.numa_nodes):
                taken = min(owed, pool.size)
                left[index] = replace(pool, size=pool.size - taken)
                owed -= taken
    return tuple(left)
