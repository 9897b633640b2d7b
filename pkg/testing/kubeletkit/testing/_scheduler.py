"""Refuses an allocation that the scheduler would never make, and rounds shares as it does."""

import difflib
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from kubeletkit.core import Quantity, UsageError
from kubeletkit.dra import Capacity, Device
from kubeletkit.internal.model import Json, Resources, quantities, total
from kubeletkit.testing._claims import NODE, Request

_NAMES_SHOWN = 12


@dataclass(frozen=True)
class Share:
    """One request's use of one device. `key` is the device's name in a test."""

    claim: str
    request: Request
    key: str
    device: Device
    amounts: Resources

    @property
    def pool(self) -> str:
        return self.key.rpartition("/")[0] or NODE

    def result(self, driver: str) -> Json:
        """Its entry in the claim's allocation."""
        result: Json = {"request": self.request.name, "driver": driver, "pool": self.pool}
        result["device"] = self.device.name
        if self.request.admin_access:
            result["adminAccess"] = True
        if self.request.tolerate:
            result["tolerations"] = [{"operator": "Exists"}]
        if self.device.shared:
            result["shareID"] = str(uuid.uuid4())
            result["consumedCapacity"] = {name: str(n) for name, n in self.amounts.items()}
        return result


def barring_taints(device: Device) -> list[str]:
    """The keys of the taints that keep a published device from new claims."""
    return [taint.key for taint in device.taints if taint.effect != "None"]


def find(key: str, offered: Mapping[str, Device]) -> Device:
    if key in offered:
        return offered[key]
    close = [each for each in offered if each.endswith(f"/{key}")]
    close = close or difflib.get_close_matches(key, offered, _NAMES_SHOWN)
    hint = f"did you mean {', '.join(close)}?" if close else f"there are {_some(list(offered))}"
    raise UsageError(f"no device {key!r} is published; {hint}")


def allocate(
    claim: str, requests: Sequence[Request], offered: Mapping[str, Device], held: Iterable[Share]
) -> list[Share]:
    """The shares of a new claim, beside those that the driver's other claims have."""
    taken = [share for share in held if not share.request.admin_access]
    shares = []
    for request in requests:
        for key in request.devices:
            device = find(key, offered)
            if (taints := barring_taints(device)) and not request.tolerate:
                raise UsageError(
                    f"{key} has the taint {taints[0]}, so only a Request with tolerate=True gets it"
                )
            shares.append(share := Share(claim, request, key, device, _amounts(request, device)))
            if not request.admin_access:
                _check_device(share, taken)
                _check_counters(share, taken)
                taken.append(share)
    return shares


def _check_device(share: Share, taken: Sequence[Share]) -> None:
    rivals = [other for other in taken if other.key == share.key]
    if rivals and not (share.device.shared and rivals[0].device.shared):
        raise UsageError(f"{share.key} is not shared, and the claim {rivals[0].claim} has it")
    used = total(rival.amounts for rival in rivals)
    for name, amount in share.amounts.items():
        if name in used and used[name] + amount > (size := _size(share.device, name)):
            raise UsageError(
                f"{share.key} has too little {name} left for {amount}: {used[name]} of {size} "
                f"is taken by {_holders(rivals)}"
            )


def _check_counters(share: Share, taken: Sequence[Share]) -> None:
    """A device draws on its counters once, however many claims share it."""
    others = {other.key: other for other in taken if other.key != share.key}
    for source, amounts in share.device.consumes.items():
        for counter, amount in amounts.items():
            draws = [
                (other, Quantity(theirs[counter]))
                for other in others.values()
                for same, theirs in other.device.consumes.items()
                if same.name == source.name and counter in theirs
            ]
            used, size = sum((n for _, n in draws), Quantity(0)), Quantity(source.counters[counter])
            if used + Quantity(amount) > size:
                holders = f" by {_holders(other for other, _ in draws)}" if draws else ""
                raise UsageError(
                    f"{share.key} needs {amount} of the counter {counter} of {source.name}, "
                    f"and {used} of {size} is taken{holders}"
                )


def _amounts(request: Request, device: Device) -> Resources:
    """What the request gets of each capacity."""
    asked = quantities(request.capacity)
    if unknown := sorted(asked.keys() - device.capacity.keys()):
        known = _some(list(device.capacity))
        raise UsageError(f"{device.name} has no capacity {unknown[0]!r}; it has {known}")
    amounts = {}
    for name, capacity in device.capacity.items():
        amount, most = asked.get(name), _size(device, name)
        if isinstance(capacity, Capacity):
            amount = _rounded(capacity, amount)
            most = Quantity(max(capacity.values, key=Quantity, default=capacity.max or most))
        amounts[name] = most if amount is None else amount
        if not Quantity(0) <= amounts[name] <= most:
            raise UsageError(f"{device.name} gives a claim 0 to {most} of {name}, not {amount}")
    return amounts


def _rounded(policy: Capacity, asked: Quantity | None) -> Quantity:
    if asked is None:
        return Quantity(policy.default or 0)
    if policy.values:
        return min((n for n in map(Quantity, policy.values) if n >= asked), default=asked)
    least = Quantity(policy.min or 0)
    if asked <= least or not policy.step:
        return max(asked, least)
    return asked + Quantity(-(asked - least).value % Quantity(policy.step).value)


def _size(device: Device, name: str) -> Quantity:
    capacity = device.capacity[name]
    return Quantity(capacity.total if isinstance(capacity, Capacity) else capacity)


def _holders(shares: Iterable[Share]) -> str:
    return _some([f"{share.key} in {share.claim}" for share in shares])


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more or "none"
