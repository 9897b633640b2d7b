"""A device plugin that offers two imaginary widgets."""

import os
from collections.abc import AsyncIterator, Sequence

from kubeletkit.deviceplugin import Allocation, Device, DevicePlugin


class Widgets(DevicePlugin):
    resource = "example.com/widget"

    async def devices(self) -> AsyncIterator[list[Device]]:
        yield [Device("w0"), Device("w1", numa_nodes=[0])]

    async def allocate(self, devices: Sequence[Device]) -> Allocation:
        return Allocation(env={"WIDGETS": ",".join(device.id for device in devices)})


if __name__ == "__main__":
    Widgets().run(status_address=os.environ.get("STATUS_ADDRESS"))
