"""From a machine's groups of devices to what is offered: whole devices and their partitions."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kubeletkit.machine.hardware import DeviceGroup, Partition, PciDevice


@dataclass(frozen=True)
class Unit:
    """What a pod can be given: the device `card` as a whole, or else one `partition` of it."""

    name: str
    group: DeviceGroup
    card: PciDevice
    partition: Partition | None = None

    @property
    def env(self) -> dict[str, str]:
        """A variable of its own, so that none is lost in a container with several claims."""
        return {variable("SIMULATED_DEVICE", self.name): self.card.address}


def units_of(groups: Sequence[DeviceGroup]) -> Iterator[Unit]:
    """Each whole device comes before its partitions, since the scheduler takes the first fit."""
    for group in groups:
        for card in group.members if group.resource or group.driver else ():
            yield Unit(card.name, group, card)
            for kind in group.partitions:
                for number in range(kind.count):
                    yield Unit(f"{card.name}-{kind.name}-{number}", group, card, kind)


def variable(prefix: str, name: str) -> str:
    return f"{prefix}_{re.sub(r'[^A-Z0-9]', '_', name.upper())}"
