"""The soak's device plugin: many widgets, and a few gadgets, which never fail, for faults."""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

from kubeletkit.deviceplugin import Allocation, Device, DeviceNode, DevicePlugin, run
from tools.qa.soak.controls import Controls

WIDGET = "example.com/widget"
GADGET = "example.com/gadget"
WIDGETS = 64
GADGETS = 2


class Things(DevicePlugin):
    def __init__(self, resource: str, variable: str, ids: list[str], controls: Controls) -> None:
        self.resource = resource
        self._variable = variable
        self._ids = ids
        self._controls = controls

    def devices(self) -> Iterator[list[Device]]:
        for flags in self._controls.device_flags():
            yield [Device(id, healthy=f"unhealthy.{id}" not in flags) for id in self._ids]

    def allocate(self, devices: Sequence[Device]) -> Allocation:
        self._controls.hang_if_told("allocate")
        return Allocation(
            env={self._variable: ",".join(device.id for device in devices)},
            device_nodes=[
                DeviceNode("/dev/null", container_path=f"/dev/{device.id}") for device in devices
            ],
        )

    def pre_start(self, devices: Sequence[Device]) -> None:
        self._controls.hang_if_told("pre_start")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("controls", type=Path)
    parser.add_argument("--registration", choices=("direct", "watcher"), default="direct")
    args = parser.parse_args()
    run(
        Things(WIDGET, "WIDGETS", [f"w{n}" for n in range(WIDGETS)], Controls(args.controls)),
        Things(GADGET, "GADGETS", [f"g{n}" for n in range(GADGETS)], Controls(args.controls)),
        registration=args.registration,
    )
