"""Whether a claim may have its devices, given those that other claims on the node hold.

The scheduler takes a device back as soon as its pod is gone from the API. After a force-delete,
that is before the pod's containers have stopped and its claim is unprepared. So the node keeps its
own account, by the scheduler's rules: admin access holds nothing, and a shared device draws on its
counters once, however many claims have a part of it.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from kubeletkit.core import KubeletKitError, Quantity
from kubeletkit.dra._device import Amounts, Device

Counts = Mapping[tuple[str, str], Quantity]
"""Amounts by the names of a counter set and of a counter in it."""


@dataclass(frozen=True)
class Hold:
    """A claim's use of one device, from before its `prepare` until after its `unprepare`."""

    device: str
    namespace: str
    name: str
    uid: str
    shared: bool = False
    consumes: Counts = field(default_factory=dict, hash=False)

    def of(self, offered: Mapping[str, Device]) -> "Hold":
        """A hold that was recorded by name alone, with what `offered` says of its device."""
        if (device := offered.get(self.device)) is None:
            return self
        return replace(self, shared=self.shared or device.shared, consumes=consumed(device))


class StillHeld(KubeletKitError):
    """A device cannot be prepared until the claims with the UIDs `holders` are unprepared."""

    def __init__(self, what: str, holds: Iterable[Hold]) -> None:
        claims = {hold.uid: f"{hold.namespace}/{hold.name} ({hold.uid})" for hold in holds}
        super().__init__(
            f"{what} is still held by ResourceClaim {', '.join(claims.values())}, "
            "which must be unprepared first (previous pod force-deleted?)"
        )
        self.holders = set(claims)


def counts(by_set: Mapping[str, Amounts]) -> Counts:
    return {
        (source, counter): Quantity(amount)
        for source, amounts in by_set.items()
        for counter, amount in amounts.items()
    }


def counters(devices: Iterable[Device]) -> Counts:
    """The full size of each counter that `devices` draw on."""
    return counts(
        {source.name: source.counters for device in devices for source in device.consumes}
    )


def consumed(device: Device) -> Counts:
    return counts({source.name: amounts for source, amounts in device.consumes.items()})


def check(wanted: Sequence[Hold], others: Sequence[Hold], offered: Mapping[str, Device]) -> None:
    """Raise `StillHeld` unless one claim can have `wanted` beside `others`."""
    for hold in wanted:
        same = [other for other in others if other.device == hold.device]
        if rivals := [other for other in same if not (hold.shared and other.shared)]:
            raise StillHeld(f"the device {hold.device}", rivals)

    taken = {other.device for other in others}
    sizes = counters(offered[hold.device] for hold in wanted if hold.consumes)
    for hold in wanted:
        if hold.device in taken:
            continue
        for key in filter(hold.consumes.get, hold.consumes):
            rivals = [other for other in others if other.consumes.get(key)]
            draws = {h.device: h.consumes.get(key, Quantity()) for h in (*rivals, *wanted)}
            if rivals and sum(draws.values(), Quantity()) > sizes[key]:
                source, counter = key
                what = f"the {counter} of {source} that the device {hold.device} needs"
                raise StillHeld(what, rivals)
