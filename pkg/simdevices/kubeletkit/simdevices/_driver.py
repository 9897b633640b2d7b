"""Simulated devices for claims."""

from collections.abc import AsyncIterator, Sequence

from kubeletkit.dra import AllocatedDevice, Claim, ContainerEdits, CounterSet, Device, Driver
from kubeletkit.simdevices._health import Health
from kubeletkit.simdevices._units import Unit


class SimulatedDriver(Driver[dict[str, object]]):
    config = dict  # A claim that was written for the real driver may bring that one's parameters.

    def __init__(self, name: str, units: Sequence[Unit], health: Health) -> None:
        self.name = name
        self.units = [unit for unit in units if unit.group.driver == name]
        self._health = health

    async def devices(self) -> AsyncIterator[list[Device]]:
        async for failed in self._health.follow():
            yield [_device(unit, healthy=unit.name not in failed) for unit in self.units]

    async def prepare(self, claim: Claim) -> dict[AllocatedDevice, ContainerEdits]:
        return {device: ContainerEdits(env=device.data.env) for device in claim.devices}


def _device(unit: Unit, *, healthy: bool) -> Device:
    group, card, part = unit.group, unit.card, unit.partition
    place = {"pciBusID": card.address, "pcieRoot": card.root, "numaNode": card.numa_node}
    capacity = (part or group).capacity
    return Device(
        unit.name,
        attributes={
            "partition": part.name if part else "",
            **{f"resource.kubernetes.io/{k}": v for k, v in place.items() if v is not None},
            **group.attributes,
            **(part.attributes if part else {}),
        },
        capacity=capacity,
        consumes={CounterSet(card.name, group.capacity): capacity} if group.partitions else {},
        shared=group.shared,
        healthy=healthy,
        message="" if healthy else "a simulated failure",
        data=unit,
    )
