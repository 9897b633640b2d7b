"""Simulated devices as an extended resource."""

from collections.abc import AsyncIterator, Sequence

from kubeletkit.deviceplugin import Allocation, Device, DevicePlugin
from kubeletkit.simdevices._health import Health
from kubeletkit.simdevices._units import Unit, variable


class SimulatedPlugin(DevicePlugin):
    def __init__(self, resource: str, units: Sequence[Unit], health: Health) -> None:
        self.resource = resource
        self.units = [unit for unit in units if unit.group.resource == resource]
        self._health = health

    async def devices(self) -> AsyncIterator[list[Device]]:
        async for failed in self._health.follow():
            yield [_device(unit, healthy=unit.name not in failed) for unit in self.units]

    async def prefer(
        self, available: Sequence[Device], required: Sequence[Device], count: int
    ) -> list[Device]:
        """The machine's order. Left alone, a kubelet chooses differently at each run."""
        order = {unit.name: position for position, unit in enumerate(self.units)}
        return sorted(available, key=lambda device: order[device.id])

    async def allocate(self, devices: Sequence[Device]) -> Allocation:
        units: list[Unit] = [device.data for device in devices]
        env = {name: value for unit in units for name, value in unit.env.items()}
        # The SR-IOV device plugin's variable, which DPDK programs read.
        env[variable("PCIDEVICE", self.resource)] = ",".join(sorted(env.values()))
        return Allocation(env=env)


def _device(unit: Unit, *, healthy: bool) -> Device:
    numa_nodes = [] if unit.card.numa_node is None else [unit.card.numa_node]
    return Device(unit.name, healthy=healthy, numa_nodes=numa_nodes, data=unit)
