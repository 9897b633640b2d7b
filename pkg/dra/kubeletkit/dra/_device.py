"""What a driver offers. Whatever the API server would refuse is refused here first."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from types import MappingProxyType
from typing import Any

from kubeletkit.core import Quantity, UsageError
from kubeletkit.dra.names import check_label, check_qualified

_MAX_PROPERTIES = 32
_MAX_TEXT = 64
_MAX_COUNTERS = 32
_MAX_CONSUMED_SETS = 2

_NUMBER = r"(0|[1-9][0-9]*)"
_PRERELEASE = rf"({_NUMBER}|[0-9]*[A-Za-z-][0-9A-Za-z-]*)"
_SEMVER = re.compile(
    rf"{_NUMBER}\.{_NUMBER}\.{_NUMBER}(-{_PRERELEASE}(\.{_PRERELEASE})*)?"
    r"(\+[0-9A-Za-z-]+(\.[0-9A-Za-z-]+)*)?"
)

Amounts = Mapping[str, Quantity | str | int]


@dataclass(frozen=True)
class Version:
    """An attribute that selectors compare as a semantic version, such as `Version("1.2.0")`."""

    text: str

    def __post_init__(self) -> None:
        text = self.text
        if not (isinstance(text, str) and len(text) <= _MAX_TEXT and _SEMVER.fullmatch(text)):
            raise UsageError(
                f"{text!r} is not a semantic version like 1.2.0, of at most {_MAX_TEXT} characters"
            )


@dataclass(frozen=True)
class CounterSet:
    """Amounts that several devices draw on, as the partitions of a card draw on its memory.

    It is published with the devices that name it in `consumes`.
    """

    name: str
    counters: Amounts = field(hash=False)

    def __post_init__(self) -> None:
        check_label("the counter set name", self.name)
        where = f"counter set {self.name}"
        counters = _amounts(f"{where}: the counter", self.counters, check_label)
        if not 1 <= len(counters) <= _MAX_COUNTERS:
            raise UsageError(f"{where}: needs 1 to {_MAX_COUNTERS} counters, has {len(counters)}")
        object.__setattr__(self, "counters", counters)


@dataclass(frozen=True)
class Device:
    """One thing that a claim can be allocated.

    Attributes:
        name: a DNS label, unique in the driver, and the same after a restart.
        attributes: what selectors match on. At most 32 together with `capacity`.
        capacity: amounts, such as `{"memory": "8Gi"}`.
        consumes: what allocating this device takes from up to two counter sets.
        shared: several claims may hold the device at once, each with a part of `capacity`.
        healthy: an unhealthy device is withdrawn from scheduling. Pods that hold it keep it,
            and their status says so, with `message`. What it `consumes` stays taken while a claim
            may hold it.
        data: anything of yours. It is never published, and comes back in `AllocatedDevice.data`.
    """

    name: str
    _: KW_ONLY
    attributes: Mapping[str, bool | int | str | Version] = field(default_factory=dict, hash=False)
    capacity: Amounts = field(default_factory=dict, hash=False)
    consumes: Mapping[CounterSet, Amounts] = field(default_factory=dict, hash=False)
    shared: bool = False
    healthy: bool = True
    message: str = ""
    data: Any = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        check_label("the device name", self.name)
        where = f"device {self.name}"
        for name, kind in (("shared", bool), ("healthy", bool), ("message", str)):
            if not isinstance(getattr(self, name), kind):
                raise UsageError(f"{where}: {name} must be a {kind.__name__}")
        for name, value in _mapping(f"{where}: attributes", self.attributes).items():
            check_qualified(f"{where}: the attribute", name)
            _check_attribute(f"{where}: the attribute {name}", value)
        capacity = _amounts(f"{where}: the capacity", self.capacity, check_qualified)
        if (count := len(self.attributes) + len(capacity)) > _MAX_PROPERTIES:
            raise UsageError(
                f"{where}: has {count} attributes and capacities; the limit is {_MAX_PROPERTIES}"
            )
        object.__setattr__(self, "attributes", MappingProxyType(dict(self.attributes)))
        object.__setattr__(self, "capacity", capacity)
        object.__setattr__(self, "consumes", _consumption(where, self.consumes))


def index(devices: object) -> dict[str, Device]:
    """A list from the `devices` hook by name, once the rules that span devices are checked."""
    if not isinstance(devices, Iterable):
        raise UsageError(f"devices() must give a list of Device, not {type(devices).__name__}")
    by_name: dict[str, Device] = {}
    counter_sets: dict[str, CounterSet] = {}
    for device in devices:
        if not isinstance(device, Device):
            raise UsageError(f"devices() must list only Device, not {type(device).__name__}")
        if device.name in by_name:
            raise UsageError(f"devices() lists {device.name} twice")
        by_name[device.name] = device
        for counter_set in device.consumes:
            if counter_sets.setdefault(counter_set.name, counter_set) != counter_set:
                raise UsageError(f"two different counter sets are named {counter_set.name}")
    return by_name


def _check_attribute(what: str, value: object) -> None:
    if not isinstance(value, int | str | Version):
        raise UsageError(f"{what} must be a bool, int, str or Version, not {type(value).__name__}")
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise UsageError(f"{what} does not fit in 64 bits")
    if isinstance(value, str) and len(value.encode(errors="replace")) > _MAX_TEXT:
        raise UsageError(f"{what} is longer than the limit of {_MAX_TEXT} bytes")


def _consumption(where: str, consumes: object) -> Mapping[CounterSet, Amounts]:
    checked = {}
    for source, amounts in _mapping(f"{where}: consumes", consumes).items():
        if not isinstance(source, CounterSet):
            raise UsageError(f"{where}: each key of consumes must be a CounterSet, not {source!r}")
        checked[source] = _amounts(f"{where}: the counter", amounts, check_label)
        if not amounts or amounts.keys() - source.counters.keys():
            raise UsageError(
                f"{where}: must consume some of the counters that {source.name} has: "
                + ", ".join(source.counters)
            )
    if len(checked) > _MAX_CONSUMED_SETS:
        raise UsageError(f"{where}: may consume from at most {_MAX_CONSUMED_SETS} counter sets")
    return MappingProxyType(checked)


def _amounts(what: str, amounts: object, check_name: Callable[[str, object], None]) -> Amounts:
    checked = {}
    for name, amount in _mapping(f"{what} amounts", amounts).items():
        check_name(what, name)
        try:
            checked[name] = Quantity(amount)
        except (ValueError, TypeError) as error:
            raise UsageError(f"{what} {name}: {error}") from None
        if checked[name] < Quantity(0):
            raise UsageError(f"{what} {name} must not be negative")
    return MappingProxyType(checked)


def _mapping(what: str, value: object) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise UsageError(f"{what} must be a mapping, not {type(value).__name__}")
    return value
