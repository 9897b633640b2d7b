"""The DRA driver of the scenarios. SIGUSR1 flips the health of its first device.

A container gets /dev/NAME for each device, `user_KEY` for each configured key, and variables that
say which request, instance and call of `prepare` each device came from.
"""

import argparse
import asyncio
import os
import signal
from collections.abc import AsyncIterator
from dataclasses import asdict, dataclass

from kubeletkit.dra import AllocatedDevice, Claim, ContainerEdits, Device, DeviceNode, Driver
from kubeletkit.internal.tasks import Signal


@dataclass(frozen=True)
class Settings:
    a: str = ""
    b: str = ""


class Sample(Driver[Settings]):
    config = Settings

    def __init__(self, name: str, count: int, instance: str = "") -> None:
        self.name = name
        self.flip = Signal()
        self._count = count
        self._instance = instance

    async def devices(self) -> AsyncIterator[list[Device]]:
        healthy = True
        while True:
            first = Device("dev-0", healthy=healthy, message="" if healthy else "overheated")
            yield [first, *(Device(f"dev-{n}") for n in range(1, self._count))]
            await self.flip.wait()
            healthy = not healthy

    async def prepare(
        self, claim: Claim[Settings]
    ) -> dict[AllocatedDevice[Settings], ContainerEdits]:
        claim.state["calls"] = claim.state.get("calls", 0) + 1
        return {
            device: ContainerEdits(
                env={
                    **{f"user_{key}": text for key, text in asdict(device.config).items() if text},
                    device.name.upper().replace("-", "_"): device.request,
                    "PREPARED_BY": self._instance,
                    "PREPARE_CALLS": str(claim.state["calls"]),
                },
                device_nodes=[DeviceNode(f"/dev/{device.name}", host_path="/dev/zero")],
            )
            for device in claim.devices
        }


class _Signalled(Sample):
    async def lifespan(self) -> AsyncIterator[None]:
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, self.flip.set)
        yield


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("count", type=int)
    args = parser.parse_args()
    _Signalled(args.name, args.count, os.environ.get("POD_NAME", "")).run()
