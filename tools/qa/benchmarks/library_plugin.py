"""The README's plugin."""

from collections.abc import AsyncIterator, Sequence

from kubeletkit.deviceplugin import Allocation, Device, DevicePlugin


class Widgets(DevicePlugin):
    resource = "example.com/widget"

    async def devices(self) -> AsyncIterator[list[Device]]:
        yield [Device("w0"), Device("w1", numa_nodes=[1])]

    async def allocate(self, devices: Sequence[Device]) -> Allocation:
        return Allocation(env={"WIDGETS": ",".join(d.id for d in devices)})


if __name__ == "__main__":
    Widgets().run()
