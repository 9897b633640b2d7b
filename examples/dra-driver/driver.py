"""A DRA driver for four make-believe widgets, each with a scratch folder for its claim."""

import os
import shutil
from dataclasses import dataclass
from typing import Literal

from kubeletkit.core import KubeletPaths
from kubeletkit.dra import AllocatedDevice, Claim, ContainerEdits, Device, DeviceNode, Driver, Mount

# The driver's pod has this folder at the same path as the host, so a mount can name it.
SCRATCH = KubeletPaths().plugins / "widgets.example.com" / "scratch"


@dataclass(frozen=True)
class Settings:
    """What a claim or its DeviceClass may set in `opaque.parameters`."""

    mode: Literal["safe", "fast"] = "safe"


class Widgets(Driver[Settings]):
    name = "widgets.example.com"
    config = Settings

    def devices(self) -> list[Device]:
        return [
            Device(f"widget-{n}", attributes={"slot": n}, capacity={"memory": "8Gi"}, data=n)
            for n in range(4)
        ]

    def prepare(self, claim: Claim[Settings]) -> dict[AllocatedDevice[Settings], ContainerEdits]:
        scratch = SCRATCH / claim.uid
        scratch.mkdir(parents=True, exist_ok=True)
        return {
            device: ContainerEdits(
                env={f"WIDGET_{device.data}_MODE": device.config.mode},
                device_nodes=[DeviceNode(f"/dev/widget{device.data}", host_path="/dev/zero")],
                mounts=[Mount(str(scratch), f"/tmp/{device.name}", options=["rbind", "rw"])],
            )
            for device in claim.devices
        }

    def unprepare(self, claim: Claim[Settings]) -> None:
        if (scratch := SCRATCH / claim.uid).exists():
            shutil.rmtree(scratch)


if __name__ == "__main__":
    Widgets().run(status_address=os.environ.get("STATUS_ADDRESS"))
