"""The README's plugin. With the argument `def`, its `allocate` is a plain function."""

import sys
from collections.abc import AsyncIterator, Sequence

from kubeletkit.deviceplugin import Allocation, Device, DevicePlugin


class Widgets(DevicePlugin):
    resource = "example.com/widget"

    async def devices(self) -> AsyncIterator[list[Device]]:
        yield [Device("w0"), Device("w1", numa_nodes=[1])]

    async def allocate(self, devices: Sequence[Device]) -> Allocation:
        return Allocation(env={"WIDGETS": ",".join(d.id for d in devices)})


class BlockingWidgets(DevicePlugin):
    resource = Widgets.resource
    devices = Widgets.devices

    def allocate(self, devices: Sequence[Device]) -> Allocation:
        return Allocation(env={"WIDGETS": ",".join(d.id for d in devices)})


if __name__ == "__main__":
    (BlockingWidgets if sys.argv[1] == "def" else Widgets)().run()
