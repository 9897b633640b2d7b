"""Two DRA drivers in one process, NAME and nic.NAME, that use each feature of the library.

A scenario breaks a device by creating a file in /tmp: `DEVICE.unhealthy`, `DEVICE.tainted`, or
for a NIC `DEVICE.moved`. Each device sets a variable of its own name, such as CARD_0.
"""

import asyncio
import sys
from collections.abc import AsyncIterator
from pathlib import Path

from kubeletkit.dra import (
    AllocatedDevice,
    Capacity,
    Claim,
    Condition,
    ContainerEdits,
    CounterSet,
    Device,
    DeviceStatus,
    Driver,
    NetworkData,
    Taint,
    run,
)

ROOT = "resource.kubernetes.io/pcieRoot"
POLL_SECONDS = 0.25


def is_marked(device: str, mark: str) -> bool:
    return Path(f"/tmp/{device}.{mark}").exists()


def variable(device: AllocatedDevice, value: str) -> ContainerEdits:
    return ContainerEdits(env={device.name.upper().replace("-", "_"): value})


class Cards(Driver):
    network_pools = ("fabric",)

    def __init__(self, name: str) -> None:
        self.name = name

    async def devices(self) -> AsyncIterator[list[Device]]:
        board = CounterSet("board", {"memory": "80Gi"})
        policies = {
            "memory": Capacity("80Gi", step="10Gi", max="60Gi"),
            "percent": Capacity(100, values=[10, 25, 50], default=25),
        }
        # The scheduler of 1.34 checks a request's amounts against the first device of the slice.
        steady = [
            Device("sliced", attributes={"id": "sliced"}, shared=True, capacity=policies),
            Device(
                "whole",
                attributes={"id": "whole"},
                shared=True,
                capacity={"percent": Capacity(100, default=50)},
                consumes={board: {"memory": "80Gi"}},
            ),
            *(
                Device(name, attributes={"id": name}, consumes={board: {"memory": "40Gi"}})
                for name in ("half-0", "half-1")
            ),
        ]
        while True:
            yield [*steady, self._card(0), self._card(1)]
            await asyncio.sleep(POLL_SECONDS)

    def _card(self, n: int) -> Device:
        name = f"card-{n}"
        hot = Taint("example.com/hot", "95", effect="NoExecute")
        return Device(
            name,
            attributes={"id": name, ROOT: f"pci0000:0{n}", "lanes": [2 * n, 2 * n + 1]},
            healthy=not is_marked(name, "unhealthy"),
            taints=[hot] if is_marked(name, "tainted") else [],
        )

    async def prepare(self, claim: Claim) -> dict[AllocatedDevice, ContainerEdits]:
        return {device: variable(device, self._describe(device)) for device in claim.devices}

    def _describe(self, device: AllocatedDevice) -> str:
        """What the library has told the hook, for the scenario to read in the container."""
        facts = {"pool": device.pool, **device.consumed_capacity}
        if device.pool == "fabric":
            facts["speed"] = str(device.attributes["speed"])
        if device.status and device.status.data:
            facts |= device.status.data
        return " ".join(f"{key}={value}" for key, value in sorted(facts.items()))


class Nics(Driver):
    metadata_files = True

    def __init__(self, name: str) -> None:
        self.name = name

    async def devices(self) -> AsyncIterator[list[Device]]:
        # In the opposite order to the cards, so that a claim cannot match them by chance.
        yield [
            Device("nic-0", attributes={"id": "nic-0", ROOT: "pci0000:01"}),
            Device("nic-1", attributes={"id": "nic-1", ROOT: "pci0000:00"}),
        ]
        moved = DeviceStatus(
            conditions=[Condition("Ready", False, reason="Moved", message="it has a new address")],
            network=NetworkData("net1", ips=["198.51.100.9/24"]),
        )
        while True:
            if is_marked("nic-0", "moved"):
                self.set_status("nic-0", moved)
            await asyncio.sleep(POLL_SECONDS)

    async def prepare(
        self, claim: Claim
    ) -> dict[AllocatedDevice, tuple[ContainerEdits, DeviceStatus]]:
        status = DeviceStatus(
            conditions=[Condition("Ready", reason="LinkUp")],
            data={"mtu": 9000},
            network=NetworkData("net1", ips=["198.51.100.5/24"]),
        )
        return {device: (variable(device, "up"), status) for device in claim.devices}


if __name__ == "__main__":
    run(Cards(sys.argv[1]), Nics(f"nic.{sys.argv[1]}"))
