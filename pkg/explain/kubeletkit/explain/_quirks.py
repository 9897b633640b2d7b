"""Where a real scheduler may depart from the rules of the API, mostly by the order of its search.

Each function gives the reason for doubting an outcome that follows from the rules, or nothing.
"""

from collections.abc import Mapping, Sequence

from kubeletkit.explain._findings import Cause
from kubeletkit.explain._requests import Ask, Constraint
from kubeletkit.explain._sieve import Sifted


def against_fit(minor: int, asks: Mapping[Ask, Sifted], constraints: Sequence[Constraint]) -> str:
    for ask, found in asks.items():
        shared = any(device.shareable for device in found.in_class)
        tainted = any(each.cause is Cause.TAINT for each in found.blocked)
        counted = any(device.consumes for device in found.in_class)
        if counted and (tainted or shared or ask.admin or constraints):
            return "the scheduler can miscount the counters of a device that it passes over"
        if minor < 35 and (shared or ask.capacity) and len(found.in_class) > 1:
            return "a scheduler before 1.35 can check the capacity of the wrong device"
    return _all_among_alternatives(minor, asks)


def against_refusal(
    minor: int, asks: Mapping[Ask, Sifted], constraints: Sequence[Constraint], by_constraint: bool
) -> str:
    for ask, found in asks.items():
        if by_constraint and any(each.distinct and each.binds(ask) for each in constraints):
            if minor < 35:
                return "a scheduler before 1.35 takes any two devices for distinct"
            if minor < 37 and ask.count != 1 and (ask.count != 2 or len(asks) > 1):
                return "a scheduler before 1.37 checks distinctAttribute only in part"
        if minor < 36 and (ask.count or 1) > 1 and any(d.shareable for d in found.usable):
            return "a scheduler before 1.36 can give one request a shared device twice"
    return _all_among_alternatives(minor, asks)


def _all_among_alternatives(minor: int, asks: Mapping[Ask, Sifted]) -> str:
    if minor < 36 and any(ask.count is None and ask.claim and "/" in ask.name for ask in asks):
        return "a scheduler before 1.36 mixes up alternatives when one of them wants all devices"
    return ""
