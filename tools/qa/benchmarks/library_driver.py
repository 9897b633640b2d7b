"""A driver like the manual's. With the argument `def`, its `prepare` is a plain function."""

import sys

from kubeletkit.dra import AllocatedDevice, Claim, ContainerEdits, Device, Driver

Edits = dict[AllocatedDevice, ContainerEdits]


class BlockingWidgets(Driver):
    name = "widgets.example.com"

    def devices(self) -> list[Device]:
        return [Device(f"w{n}", attributes={"slot": n}) for n in range(8)]

    def prepare(self, claim: Claim) -> Edits:
        return {device: ContainerEdits(env={"WIDGET": device.name}) for device in claim.devices}


class Widgets(BlockingWidgets):
    async def prepare(self, claim: Claim) -> Edits:  # type: ignore[override]
        return super().prepare(claim)


if __name__ == "__main__":
    (BlockingWidgets if sys.argv[1] == "def" else Widgets)().run()
