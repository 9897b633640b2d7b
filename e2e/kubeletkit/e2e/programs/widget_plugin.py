"""A plugin as an author would write it. SIGUSR1 breaks or mends its first device."""

import argparse
import asyncio
import os
import signal
from collections.abc import AsyncIterator, Sequence

from kubeletkit.deviceplugin import Allocation, Device, DeviceNode, DevicePlugin


class Widgets(DevicePlugin):
    def __init__(self, resource: str, ids: Sequence[str]) -> None:
        self.resource = resource
        self._ids = ids

    async def devices(self) -> AsyncIterator[Sequence[Device]]:
        flips: asyncio.Queue[None] = asyncio.Queue()
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, flips.put_nowait, None)
        broken = False
        while True:
            yield [Device(id, healthy=not (broken and id == self._ids[0])) for id in self._ids]
            await flips.get()
            broken = not broken

    async def allocate(self, devices: Sequence[Device]) -> Allocation:
        return Allocation(
            env={"SERVED_BY": os.environ["POD_NAME"], "WIDGETS": ",".join(d.id for d in devices)},
            device_nodes=[
                DeviceNode("/dev/null", container_path=f"/dev/widget-{d.id}") for d in devices
            ],
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("resource")
    parser.add_argument("ids", nargs="*")
    parser.add_argument("--count", type=int, default=0, help="offer this many long IDs instead")
    parser.add_argument("--registration", choices=("direct", "watcher"), default="direct")
    args = parser.parse_args()
    ids = args.ids or [f"{number:063}" for number in range(args.count)]
    Widgets(args.resource, ids).run(registration=args.registration)
