"""Sorts devices for one request: those that match, and what stands in the way of each."""

import functools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kubeletkit.core import Quantity
from kubeletkit.explain._cel import Error, Selector
from kubeletkit.explain._findings import Cause, some
from kubeletkit.explain._requests import Ask, expressions, taint_text, tolerated
from kubeletkit.explain._snapshot import Snapshot
from kubeletkit.internal.model import Json, name
from kubeletkit.internal.model.devices import Device, Hold, Pool

SKIPS_BAD_POOLS = 35
"""The release from which the scheduler passes over an incomplete or invalid pool."""


class Obstacle(NamedTuple):
    cause: Cause
    text: str


class Failed(NamedTuple):
    device: Device
    selector: Selector
    error: Error


@dataclass
class Sifted:
    """Of the devices `in_class`, those that match are `usable` or `blocked`."""

    in_class: list[Device] = field(default_factory=list)
    usable: list[Device] = field(default_factory=list)
    blocked: list[Obstacle] = field(default_factory=list)
    failed: list[Failed] = field(default_factory=list)

    @property
    def matching(self) -> int:
        return len(self.usable) + len(self.blocked)

    @classmethod
    def joined(cls, parts: Iterable["Sifted"]) -> "Sifted":
        whole = cls()
        for part in parts:
            whole.in_class += part.in_class
            whole.usable += part.usable
            whole.blocked += part.blocked
            whole.failed += part.failed
        return whole


class Sieve:
    def __init__(self, cluster: Snapshot) -> None:
        self.index = cluster.index
        self.classes = {name(each): each["spec"] for each in cluster.classes or ()}
        self._skips_bad_pools = cluster.minor >= SKIPS_BAD_POOLS
        self._selector = functools.cache(Selector)
        self.flaw = functools.cache(_flaw)

    def selectors(self, spec: Json) -> list[Selector]:
        return [self._selector(expression) for expression in expressions(spec)]

    def sift(self, ask: Ask, devices: Sequence[Device]) -> Sifted:
        found = Sifted()

        def matches(selectors: Sequence[Selector], device: Device) -> bool:
            for selector in selectors:
                if isinstance(result := selector(device), Error):
                    found.failed.append(Failed(device, selector, result))
                if result is not True:
                    return False
            return True

        of_class, own = self.selectors(self.classes[ask.device_class]), self.selectors(ask.spec)
        found.in_class = [device for device in devices if matches(of_class, device)]
        for device in found.in_class:
            if not matches(own, device):
                continue
            if obstacle := self._obstacle(ask, device):
                found.blocked.append(obstacle)
            else:
                found.usable.append(device)
        return found

    def _obstacle(self, ask: Ask, device: Device) -> Obstacle | None:
        called, pool = device.id.name, self.index.pool_of(device)
        if (flaw := self.flaw(pool)) and (
            self._skips_bad_pools or flaw.cause is Cause.INVALID_POOL
        ):
            return flaw
        lacks = self._lack_of_capacity(ask, device)
        if lacks and ask.count is None:  # "All" leaves such a device out, whatever else holds.
            return Obstacle(Cause.CAPACITY, f"{called} {lacks}")
        for taint in device.taints:
            if not tolerated(taint, ask.spec.get("tolerations")):
                source = "" if taint in device.spec.get("taints", ()) else " from a DeviceTaintRule"
                return Obstacle(Cause.TAINT, f"{called} has the taint {taint_text(taint)}{source}")
        if lacks:
            return Obstacle(Cause.CAPACITY, f"{called} {lacks}")
        holds = self.index.holders(device)
        if not ask.admin and any(hold.exclusive for hold in holds):
            return Obstacle(Cause.IN_USE, f"{called} is held by {holders(holds)}")
        # Admin access to a partition that is in use draws on its counters a second time.
        if device.consumes and not (device.shareable and holds):
            left = self.index.counters_left(pool)
            for counter, size in device.consumes.items():
                if size > left.get(counter, size):
                    taken = self.index.counter_holders(pool, counter)
                    text = f"{called} needs {size} of the counter {'/'.join(counter)}, which has "
                    return Obstacle(
                        Cause.COUNTER, text + _left(left[counter], pool.counters[counter], taken)
                    )
        return None

    def _lack_of_capacity(self, ask: Ask, device: Device) -> str | None:
        if not ask.capacity and not device.shareable:
            return None
        if missing := ask.capacity.keys() - device.capacity.keys():
            return f"has no capacity {some(sorted(missing))}; it has {some(device.capacity)}"
        left = self.index.capacity_left(device)
        for key, size in ask.share(device).items():
            most = _most(device.spec["capacity"][key])
            if most is not None and size > most:
                return f"gives a claim at most {most} of {key}, {size} needed"
            if size > left[key]:
                taken = [hold for hold in self.index.holders(device) if hold.consumed.get(key)]
                has = _left(left[key], device.capacity[key], taken)
                return f"would have to give {size} of {key}, and has {has}"
        return None


def holders(holds: Iterable[Hold]) -> str:
    """Claims, each with the pods that use it."""
    return some(
        f"claim {hold.claim_name}" + (f" (pod {some(hold.consumers, 1)})" if hold.consumers else "")
        for hold in holds
    )


def _left(left: Quantity, size: Quantity, holds: Sequence[Hold]) -> str:
    return f"{left} of {size} left beside {holders(holds)}" if holds else f"only {size}"


def _most(capacity: Mapping[str, Json]) -> Quantity | None:
    policy = capacity.get("requestPolicy") or {}
    limits = policy.get("validValues") or filter(None, [policy.get("validRange", {}).get("max")])
    return max(map(Quantity, limits), default=None)


def _flaw(pool: Pool) -> Obstacle | None:
    called = f"pool {pool.name} of {pool.driver}"
    if not pool.complete:
        text = f"{called} has {len(pool.slices)} of its {pool.expected} ResourceSlices"
        return Obstacle(Cause.INCOMPLETE_POOL, f"{text} (generation {pool.generation})")
    for device, times in Counter(device.id.name for device in pool.devices).items():
        if times > 1:
            return Obstacle(Cause.INVALID_POOL, f"{called} lists {device} {times} times")
    for counter in (key for device in pool.devices for key in device.consumes):
        if counter not in pool.counters:
            return Obstacle(Cause.INVALID_POOL, f"{called} lacks the counter {'/'.join(counter)}")
    return None
