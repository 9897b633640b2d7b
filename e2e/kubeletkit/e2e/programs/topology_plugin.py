"""Plugins that report NUMA topology as two well-known ones do, with no need for their hardware.

python -m kubeletkit.e2e.programs.topology_plugin sriov|kubevirt
"""

import sys
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from kubeletkit.deviceplugin import Allocation, Device, DevicePlugin


@dataclass(frozen=True)
class Offer:
    """`devices` has each ID's NUMA node, or None for no topology."""

    name: str
    resource: str
    devices: dict[str, int | None]


SRIOV = Offer(
    "sriov",
    "e2e.example.com/sriov",
    {"0000:3b:02.0": 0, "0000:3b:02.1": 0, "0000:af:02.0": 1, "0000:af:02.1": 1},
)
KUBEVIRT = Offer("kubevirt", "e2e.example.com/kvm", {f"kvm{n}": None for n in range(4)})


class TopologyPlugin(DevicePlugin):
    def __init__(self, offer: Offer) -> None:
        self.resource = offer.resource
        self._offer = offer

    async def devices(self) -> AsyncIterator[list[Device]]:
        yield [
            Device(id, numa_nodes=() if node is None else [node])
            for id, node in self._offer.devices.items()
        ]

    async def allocate(self, devices: Sequence[Device]) -> Allocation:
        return Allocation(env={"DEVICES": " ".join(device.id for device in devices)})


if __name__ == "__main__":
    TopologyPlugin({offer.name: offer for offer in (SRIOV, KUBEVIRT)}[sys.argv[1]]).run()
