"""A driver's slices as the scheduler reads them."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from kubeletkit.core import Quantity
from kubeletkit.internal.model import Json, total

Counts = dict[tuple[str, str], Quantity]
"""Amounts, by the names of a counter set and of a counter in it."""


@dataclass(frozen=True)
class Pool:
    """The slices of a pool's newest generation."""

    name: str
    slices: list[Json]

    @property
    def counts(self) -> set[int]:
        return {found["spec"]["pool"]["resourceSliceCount"] for found in self.slices}

    @property
    def complete(self) -> bool:
        return self.counts == {len(self.slices)}

    @property
    def local(self) -> bool:
        return any(found["spec"].get("nodeName") for found in self.slices)

    @cached_property
    def devices(self) -> list[Json]:
        return [device for found in self.slices for device in found["spec"].get("devices") or ()]

    def fits(self, names: Collection[str]) -> bool:
        """Whether the counters suffice for these devices. One that is not listed draws nothing."""
        drawn = total(self._draws.get(name, {}) for name in names)
        return all(amount <= self._sizes.get(key, Quantity(0)) for key, amount in drawn.items())

    def find_overlap(self) -> tuple[list[Json], Json] | None:
        """Some partitions that a claim can hold, and one more that they leave no room for."""
        usable = [
            device
            for device in self.devices
            if self._draws[device["name"]]
            and self.fits([device["name"]])
            and not (is_tainted(device) or device.get("bindingConditions"))
        ]
        for rival in usable:
            held: dict[str, Json] = {}
            for device in usable:
                related = self._draws[device["name"]].keys() & self._draws[rival["name"]].keys()
                if device is not rival and related and self.fits([*held, device["name"]]):
                    held[device["name"]] = device
                    if not self.fits([*held, rival["name"]]):
                        return list(held.values()), rival
        return None

    @cached_property
    def _sizes(self) -> Counts:
        sets = (each for found in self.slices for each in found["spec"].get("sharedCounters", ()))
        return total(_counts(each["name"], each) for each in sets)

    @cached_property
    def _draws(self) -> dict[str, Counts]:
        return {
            device["name"]: total(
                _counts(each["counterSet"], each) for each in device.get("consumesCounters", ())
            )
            for device in self.devices
        }


def is_tainted(device: Json) -> bool:
    """Whether the scheduler keeps it from a claim with no toleration."""
    return any(t["effect"] in ("NoSchedule", "NoExecute") for t in device.get("taints", ()))


def _counts(source: str, entry: Json) -> Counts:
    return {(source, name): Quantity(each["value"]) for name, each in entry["counters"].items()}
