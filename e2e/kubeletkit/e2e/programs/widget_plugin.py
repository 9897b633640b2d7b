"""A plugin as an author would write it. SIGUSR1 breaks or mends its first device."""

import argparse
import asyncio
import os
import signal
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace

from kubeletkit.deviceplugin import Allocation, Device, DeviceNode, DevicePlugin


class Widgets(DevicePlugin):
    def __init__(self, resource: str, devices: Sequence[Device]) -> None:
        self.resource = resource
        self._first, *self._others = devices

    async def devices(self) -> AsyncIterator[Sequence[Device]]:
        flips: asyncio.Queue[None] = asyncio.Queue()
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, flips.put_nowait, None)
        broken = False
        while True:
            yield [replace(self._first, healthy=not broken), *self._others]
            await flips.get()
            broken = not broken

    async def allocate(self, devices: Sequence[Device]) -> Allocation:
        return Allocation(
            env={"SERVED_BY": os.environ["POD_NAME"], "WIDGETS": ",".join(d.id for d in devices)},
            device_nodes=[
                DeviceNode("/dev/null", container_path=f"/dev/widget-{d.id}") for d in devices
            ],
        )


def _device(word: str) -> Device:
    id, _, node = word.partition("@")
    return Device(id, numa_nodes=[int(node)] if node else ())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("resource")
    parser.add_argument("ids", nargs="*", metavar="ID[@NUMA_NODE]")
    parser.add_argument("--count", type=int, default=0, help="offer this many long IDs instead")
    parser.add_argument("--registration", choices=("direct", "watcher"), default="direct")
    args = parser.parse_args()
    ids = args.ids or [f"{number:063}" for number in range(args.count)]
    Widgets(args.resource, [_device(id) for id in ids]).run(registration=args.registration)
