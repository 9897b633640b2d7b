"""Whether requests that could each be served on a node can be served together.

This only looks for one way, and only for so long. Devices that no rule tells apart are tried once.
"""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from kubeletkit.core import Quantity
from kubeletkit.explain._requests import MAX_DEVICES, Ask, Constraint, Request
from kubeletkit.internal.model import total
from kubeletkit.internal.model.devices import Device, DeviceIndex

Picks = tuple[tuple[Ask, Device], ...]


class TooManyWays(Exception):
    """The search has used up its steps."""


@dataclass
class Budget:
    steps: int


@dataclass(frozen=True)
class Search:
    """`usable` has each alternative that is worth a try. The flags switch a rule off."""

    index: DeviceIndex
    budget: Budget
    requests: Sequence[Request]
    usable: Mapping[Ask, Sequence[Device]]
    constraints: Sequence[Constraint]
    counters: bool = True
    capacity: bool = True

    def succeeds(self, done: int = 0, picks: Picks = ()) -> bool:
        if done == len(self.requests):
            return True
        held = Counter(ask.claim for ask, _ in picks)
        return any(
            self._take(done, picks, ask, 0, needed)
            for ask in self.requests[done]
            if ask in self.usable
            if held[ask.claim] + (needed := ask.count or len(self.usable[ask])) <= MAX_DEVICES
        )

    def _take(self, done: int, picks: Picks, ask: Ask, start: int, needed: int) -> bool:
        if not needed:
            return self.succeeds(done + 1, picks)
        devices, tried = self.usable[ask], set[Hashable]()
        for position in range(start, len(devices) - needed + 1):
            self.budget.steps -= 1
            if self.budget.steps < 0:
                raise TooManyWays
            device = devices[position]
            if not self._allows(picks, ask, device) or (
                tried and self._kind(device, picks) in tried
            ):
                continue
            if self._take(done, (*picks, (ask, device)), ask, position + 1, needed - 1):
                return True
            tried.add(self._kind(device, picks))
        return False

    def _kind(self, device: Device, picks: Picks) -> Hashable:
        if device.shareable or any(device is other for _, other in picks):
            return device
        return (
            (device.consumes and (device.id[:2], *device.consumes.items())) or None,
            *(constraint.values(device) for constraint in self.constraints),
            *(device in devices for devices in self.usable.values()),
        )

    def _allows(self, picks: Picks, ask: Ask, device: Device) -> bool:
        rivals = [other for other, same in picks if same is device]
        if not device.shareable:
            if any(not ask.admin or other.claim == ask.claim for other in rivals):
                return False
        elif rivals and self.capacity:
            left = self.index.capacity_left(device)
            shares = total(each.share(device) for each in (ask, *rivals))
            if any(size > left[key] for key, size in shares.items()):
                return False
        if self.counters and device.consumes and not self._has_counters(picks, device):
            return False
        return all(self._meets(c, picks, device) for c in self.constraints if c.binds(ask))

    def _has_counters(self, picks: Picks, device: Device) -> bool:
        drawing = {
            other
            for other in (device, *(other for _, other in picks))
            if other.id[:2] == device.id[:2] and not (other.shareable and self.index.holders(other))
        }
        left = self.index.counters_left(self.index.pool_of(device))
        drawn = total(other.consumes for other in drawing)
        return all(size <= left.get(key, Quantity()) for key, size in drawn.items())

    @staticmethod
    def _meets(constraint: Constraint, picks: Picks, device: Device) -> bool:
        own = constraint.values(device)
        others = [constraint.values(other) for ask, other in picks if constraint.binds(ask)]
        if constraint.distinct:
            return bool(own) and all(map(own.isdisjoint, others))
        return bool(own.intersection(*others))
