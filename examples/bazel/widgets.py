"""A device plugin that offers two widgets, and tells a container which ones it got."""

from collections.abc import Sequence

from kubeletkit.deviceplugin import Allocation, Device, DevicePlugin


class Widgets(DevicePlugin):
    resource = "example.com/widget"

    async def devices(self) -> list[Device]:
        return [Device("w0"), Device("w1")]

    async def allocate(self, devices: Sequence[Device]) -> Allocation:
        return Allocation(env={"WIDGETS": ",".join(device.id for device in devices)})


if __name__ == "__main__":
    Widgets().run()
