"""What a driver offers. Whatever the API server would refuse is refused here first."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from types import MappingProxyType
from typing import Any, Literal, get_args

from kubeletkit.core import UsageError
from kubeletkit.dra import _attributes
from kubeletkit.dra._attributes import Attribute
from kubeletkit.dra._capacity import Amount, Capacity, amount
from kubeletkit.dra.names import check_label, check_label_key, check_label_value, check_qualified

MAX_TAINTS = 16
_MAX_PROPERTIES = 32
_MAX_VALUES = 48
_MAX_COUNTERS = 32
_MAX_CONSUMED_SETS = 2

Amounts = Mapping[str, Amount]
Effect = Literal["NoSchedule", "NoExecute", "None"]


@dataclass(frozen=True)
class Taint:
    """Keeps a device from claims that do not tolerate it, such as `Taint("example.com/hot")`.

    Attributes:
        key: a name like a label's. With `value`, it is what tolerations match.
        effect: "NoSchedule" stops new allocations, "NoExecute" also evicts the pods that hold the
            device, and "None" only informs.
    """

    key: str
    value: str = ""
    _: KW_ONLY
    effect: Effect = "NoSchedule"

    def __post_init__(self) -> None:
        check_label_key("the taint key", self.key)
        check_label_value(f"taint {self.key}: the value", self.value)
        if self.effect not in (effects := get_args(Effect)):
            raise UsageError(f"taint {self.key}: the effect {self.effect!r} is none of {effects}")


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
        counters = _amounts(f"{where}: the counter", self.counters)
        if not 1 <= len(counters) <= _MAX_COUNTERS:
            raise UsageError(f"{where}: needs 1 to {_MAX_COUNTERS} counters, has {len(counters)}")
        object.__setattr__(self, "counters", counters)


@dataclass(frozen=True)
class Device:
    """One thing that a claim can be allocated.

    Attributes:
        name: a DNS label, unique in the driver, and the same after a restart.
        attributes: what selectors match on: a bool, int, str or `Version`, or a list of one of
            these. At most 32 together with `capacity`.
        capacity: amounts, such as `{"memory": "8Gi"}`. For a `shared` device, also `Capacity`.
        consumes: what allocating this device takes from up to two counter sets.
        shared: several claims may hold the device at once, each with a part of `capacity`.
        healthy: an unhealthy device gets the taint `DRIVER/unhealthy`, with "NoSchedule". Pods
            that hold it keep it, and their status says so, with `message`.
        taints: at most 16. Where the API server keeps none, the device is withdrawn instead, and
            what it `consumes` stays taken while a claim may hold it.
        data: anything of yours. It is never published, and comes back in `AllocatedDevice.data`.
    """

    name: str
    _: KW_ONLY
    attributes: Mapping[str, Attribute] = field(default_factory=dict, hash=False)
    capacity: Mapping[str, Amount | Capacity] = field(default_factory=dict, hash=False)
    consumes: Mapping[CounterSet, Amounts] = field(default_factory=dict, hash=False)
    shared: bool = False
    healthy: bool = True
    message: str = ""
    taints: Sequence[Taint] = ()
    data: Any = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        check_label("the device name", self.name)
        where = f"device {self.name}"
        for name, kind in (("shared", bool), ("healthy", bool), ("message", str)):
            if not isinstance(getattr(self, name), kind):
                raise UsageError(f"{where}: {name} must be a {kind.__name__}")
        attributes = _checked_attributes(where, self.attributes)
        capacity = _checked_capacity(where, self.capacity, self.shared)
        if (count := len(self.attributes) + len(capacity)) > _MAX_PROPERTIES:
            raise UsageError(
                f"{where}: has {count} attributes and capacities; the limit is {_MAX_PROPERTIES}"
            )
        object.__setattr__(self, "attributes", attributes)
        object.__setattr__(self, "capacity", capacity)
        object.__setattr__(self, "consumes", _consumption(where, self.consumes))
        taints = self.taints
        if not isinstance(taints, list | tuple) or not all(isinstance(t, Taint) for t in taints):
            raise UsageError(f"{where}: taints must be a list of Taint")
        if len(taints) > MAX_TAINTS:
            raise UsageError(f"{where}: has {len(taints)} taints; the limit is {MAX_TAINTS}")
        object.__setattr__(self, "taints", tuple(taints))


def changed(device: Device, **fields: object) -> Device:
    """An unchecked copy. `dataclasses.replace` would call an author's subclass's constructor."""
    device = copy.copy(device)
    for name, value in fields.items():
        object.__setattr__(device, name, value)
    return device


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


def _checked_attributes(where: str, attributes: object) -> Mapping[str, Attribute]:
    checked = {}
    for name, value in _mapping(f"{where}: attributes", attributes).items():
        check_qualified(f"{where}: the attribute", name)
        checked[name] = _attributes.checked(f"{where}: the attribute {name}", value)
    count = sum(len(value) if isinstance(value, tuple) else 1 for value in checked.values())
    if count > _MAX_VALUES:
        raise UsageError(f"{where}: has {count} attribute values; the limit is {_MAX_VALUES}")
    return MappingProxyType(checked)


def _checked_capacity(where: str, given: object, shared: bool) -> Mapping[str, Amount | Capacity]:
    checked: dict[str, Amount | Capacity] = {}
    for name, value in _mapping(f"{where}: the capacity amounts", given).items():
        check_qualified(f"{where}: the capacity", name)
        what = f"{where}: the capacity {name}"
        if isinstance(value, Capacity) and not shared:
            raise UsageError(f"{what} has a policy for requests, which needs shared=True")
        checked[name] = value if isinstance(value, Capacity) else amount(what, value)
    return MappingProxyType(checked)


def _consumption(where: str, consumes: object) -> Mapping[CounterSet, Amounts]:
    checked = {}
    for source, amounts in _mapping(f"{where}: consumes", consumes).items():
        if not isinstance(source, CounterSet):
            raise UsageError(f"{where}: each key of consumes must be a CounterSet, not {source!r}")
        checked[source] = _amounts(f"{where}: the counter", amounts)
        if not amounts or amounts.keys() - source.counters.keys():
            raise UsageError(
                f"{where}: must consume some of the counters that {source.name} has: "
                + ", ".join(source.counters)
            )
    if len(checked) > _MAX_CONSUMED_SETS:
        raise UsageError(f"{where}: may consume from at most {_MAX_CONSUMED_SETS} counter sets")
    return MappingProxyType(checked)


def _amounts(what: str, amounts: object) -> Amounts:
    checked = {}
    for name, value in _mapping(f"{what} amounts", amounts).items():
        check_label(what, name)
        checked[name] = amount(f"{what} {name}", value)
    return MappingProxyType(checked)


def _mapping(what: str, value: object) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise UsageError(f"{what} must be a mapping, not {type(value).__name__}")
    return value
