"""A plugin like the README's. With the argument `def`, its `allocate` is a plain function."""

import sys
from collections.abc import AsyncIterator, Sequence

from kubeletkit.deviceplugin import Allocation, Device, DevicePlugin


class Widgets(DevicePlugin):
    def __init__(self, resource: str = "example.com/widget", count: int = 2) -> None:
        self.resource = resource
        self._count = count

    async def devices(self) -> AsyncIterator[list[Device]]:
        yield [Device(f"w{n}") for n in range(self._count)]

    async def allocate(self, devices: Sequence[Device]) -> Allocation:
        return Allocation(env={"WIDGETS": ",".join(d.id for d in devices)})


class BlockingWidgets(Widgets):
    def allocate(self, devices: Sequence[Device]) -> Allocation:  # type: ignore[override]
        return Allocation(env={"WIDGETS": ",".join(d.id for d in devices)})


if __name__ == "__main__":
    (BlockingWidgets if sys.argv[1] == "def" else Widgets)().run()
