"""DRA for a make-believe accelerator machine: eight GPUs, a NIC for each pair, and a fabric.

Run `driver.py` on each node, and `driver.py fabric` anywhere in the cluster.
To break a card, create a file with its name, such as `gpu-0`, in the folder `FAULTS`.
"""

import asyncio
import logging
import os
import sys
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from kubeletkit import dra
from kubeletkit.core import KubeletPaths
from kubeletkit.dra import Claim, Condition, ContainerEdits, Device, DeviceNode, DeviceStatus

log = logging.getLogger("accelerator")

FAULTS = KubeletPaths().plugins / "gpu.example.com" / "faults"
FAULTY = dra.Taint("gpu.example.com/faulty", effect="NoExecute")
CARDS = range(8)
PAIRS = range(4)


def place(pair: int) -> dict[str, str]:
    """Where two cards and their NIC sit. For real ones, call `dra.pci_attributes(address)`."""
    return {"resource.kubernetes.io/pcieRoot": f"pci0000:{pair}0"}


def is_faulty(card: int) -> bool:
    return (FAULTS / f"gpu-{card}").exists()


def readiness(card: int) -> DeviceStatus:
    works = not is_faulty(card)
    return DeviceStatus(conditions=[Condition("Ready", works, reason="Up" if works else "Faulty")])


def offers(card: int) -> Iterator[Device]:
    """A card is used whole, by claims that take turns, or as two halves. Never both at once."""
    name = f"gpu-{card}"
    memory = dra.CounterSet(name, {"memory": "80Gi"})
    taints = [FAULTY] if is_faulty(card) else []
    yield Device(
        name,
        attributes={"type": "gpu", "card": card, **place(card // 2)},
        consumes={memory: {"memory": "80Gi"}},
        shared=True,
        capacity={"percent": dra.Capacity(100, values=[25, 50, 100], default=100)},
        taints=taints,
        data=card,
    )
    for half in "ab":
        yield Device(
            f"{name}{half}",
            attributes={"type": "half", "card": card, **place(card // 2)},
            consumes={memory: {"memory": "40Gi"}},
            taints=taints,
            data=card,
        )


@dataclass(frozen=True)
class Settings:
    """What a claim or its DeviceClass may set in `opaque.parameters`."""

    time_slice: Literal["short", "long"] = "short"


class Gpus(dra.Driver[Settings]):
    name = "gpu.example.com"
    config = Settings
    network_pools = ("fabric",)

    async def devices(self) -> AsyncIterator[list[Device]]:
        # Repeating a list or a status costs no request.
        while True:
            devices = [device for card in CARDS for device in offers(card)]
            yield devices
            for device in devices:
                self.set_status(device.name, readiness(device.data))
            await asyncio.sleep(1)

    def prepare(self, claim: Claim[Settings]) -> dict[dra.AllocatedDevice[Settings], Any]:
        return {d: self.channel(d) if d.pool == "fabric" else self.gpu(d) for d in claim.devices}

    def gpu(self, device: dra.AllocatedDevice[Settings]) -> tuple[ContainerEdits, DeviceStatus]:
        variable = device.name.upper().replace("-", "_")
        percent = device.consumed_capacity.get("percent", 100)
        edits = ContainerEdits(
            env={variable: f"{percent}% in {device.config.time_slice} slices"},
            device_nodes=[DeviceNode(f"/dev/{device.name}", host_path="/dev/zero")],
        )
        return edits, readiness(device.data)

    def channel(self, device: dra.AllocatedDevice[Settings]) -> ContainerEdits:
        assert device.status  # `Fabric.attach` wrote it before any pod of the claim was bound.
        assert device.status.data
        return ContainerEdits(env={"FABRIC_DOMAIN": device.status.data["domain"]})


class Nics(dra.Driver):
    name = "nic.example.com"
    metadata_files = True  # A container finds its address in a file.

    def devices(self) -> list[Device]:
        return [Device(f"nic-{pair}", attributes=place(pair), data=pair) for pair in PAIRS]

    def prepare(self, claim: Claim) -> dict[dra.AllocatedDevice, Any]:
        return {nic: self.link(nic.name, nic.data) for nic in claim.devices}

    def link(self, name: str, pair: int) -> tuple[ContainerEdits, DeviceStatus]:
        edits = ContainerEdits(device_nodes=[DeviceNode(f"/dev/{name}", host_path="/dev/zero")])
        network = dra.NetworkData(f"ib{pair}", ips=[f"198.51.100.{pair + 1}/24"])
        return edits, DeviceStatus(conditions=[Condition("Ready", reason="Up")], network=network)


class Fabric(dra.NetworkPool):
    """Channels that every node reaches. The pods that share a claim are in one domain."""

    driver = "gpu.example.com"
    name = "fabric"

    def devices(self) -> list[Device]:
        return [Device(f"channel-{n}", attributes={"type": "channel"}) for n in range(4)]

    def attach(self, claim: Claim) -> dict[dra.AllocatedDevice, DeviceStatus]:
        # Noted before it is made, so that `detach` finds it after a crash.
        domain = claim.state["domain"] = f"{claim.namespace}.{claim.name}"
        log.info("opening the domain %s", domain)
        return dict.fromkeys(claim.devices, DeviceStatus(data={"domain": domain}))

    def detach(self, claim: Claim) -> None:
        if domain := claim.state.get("domain"):
            log.info("closing the domain %s", domain)


if __name__ == "__main__":
    providers = [Fabric()] if sys.argv[1:] == ["fabric"] else [Gpus(), Nics()]
    dra.run(*providers, status_address=os.environ.get("STATUS_ADDRESS"))
