"""The soak's DRA driver: plain devices, and cards that overlap their halves through a counter.

Its hooks record what they are called with, and keep nobody out: that is the library's job.
A claim selects devices by their `role`.
"""

import argparse
import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from kubeletkit.dra import (
    AllocatedDevice,
    Claim,
    ContainerEdits,
    CounterSet,
    Device,
    DeviceNode,
    Driver,
)
from tools.qa.soak.controls import Controls

DRIVER = "soak.example.com"
COMMON_CARDS = [f"card-{letter}" for letter in "abcdefg"]
SPARE_CARDS = [f"card-{letter}" for letter in "wxyz"]
"""Kept for faults. Their roles are their names, so that a pod can wait for one in particular."""


def _all_devices() -> Iterator[Device]:
    yield Device("shared", attributes={"role": "shared"})
    for number in range(32):
        yield Device(f"plain{number}", attributes={"role": "plain"})
    for card in COMMON_CARDS + SPARE_CARDS:
        counters = CounterSet(card, {"memory": "80Gi"})
        for name, size, memory in (
            (card, "whole", "80Gi"),
            (f"{card}-0", "half", "40Gi"),
            (f"{card}-1", "half", "40Gi"),
        ):
            role = name if card in SPARE_CARDS else size
            yield Device(name, attributes={"role": role}, consumes={counters: {"memory": memory}})


DEVICES = list(_all_devices())


class Cards(Driver):
    name = DRIVER

    def __init__(self, controls: Controls, kubepods: Path, serialize: bool) -> None:
        self.serialize = serialize
        self._controls = controls
        self._kubepods = kubepods

    def devices(self) -> Iterator[list[Device]]:
        for flags in self._controls.device_flags():
            yield [
                replace(device, healthy=f"unhealthy.{device.name}" not in flags)
                for device in DEVICES
                if f"missing.{device.name}" not in flags
            ]

    def prepare(self, claim: Claim) -> dict[AllocatedDevice, ContainerEdits]:
        self._record("prepare", claim)
        self._controls.hang_if_told("prepare")
        return {
            device: ContainerEdits(
                env={"CLAIM": claim.uid, "CLAIMED": device.name},
                device_nodes=[DeviceNode(f"/dev/{device.name}", host_path="/dev/zero")],
            )
            for device in claim.devices
        }

    def unprepare(self, claim: Claim) -> None:
        self._record("unprepare", claim, in_use=self._is_in_use(claim))
        self._controls.hang_if_told("unprepare")
        self._record("unprepared", claim)

    def _record(self, event: str, claim: Claim, **more: object) -> None:
        devices = [device.name for device in claim.devices]
        self._controls.record(event=event, uid=claim.uid, name=claim.name, devices=devices, **more)

    def _is_in_use(self, claim: Claim) -> bool:
        for cgroup, _, _ in os.walk(self._kubepods):
            with contextlib.suppress(OSError):  # Containers come and go meanwhile.
                for pid in Path(cgroup, "cgroup.procs").read_text().split():
                    if f"CLAIM={claim.uid}" in Path(f"/proc/{pid}/environ").read_text():
                        return True
        return False


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("controls", type=Path)
    parser.add_argument("kubepods", type=Path, help="the cgroup that has the node's containers")
    parser.add_argument("--serialize", action="store_true")
    args = parser.parse_args()
    # The clean-up of orphans looks as often as it can, so that a hasty one would show.
    Cards(Controls(args.controls), args.kubepods, args.serialize).run(orphan_delay=1)
