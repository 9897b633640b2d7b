"""From a list of devices to ResourceSlices, and the writes that make the API server agree."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from kubeletkit.core import Quantity
from kubeletkit.dra import _attributes, _capacity
from kubeletkit.dra._device import Amounts, Device
from kubeletkit.dra._ownership import Counts, consumed, counters
from kubeletkit.dra._status import ATTACH_FAILED, ATTACHED
from kubeletkit.internal.model import Json, name, total

T = TypeVar("T")

_MAX_DEVICES = 128
_MAX_RICH_DEVICES = 64  # If any has counters, taints or list attributes.
_MAX_COUNTER_SETS = 8

BINDING = {"bindingConditions": [ATTACHED], "bindingFailureConditions": [ATTACH_FAILED]}

TaintTimes = Mapping[tuple[str, str, str, str], str]
"""When each taint was added, by its device, key, value and effect."""


@dataclass(frozen=True)
class Pool:
    """A `local` pool has its node's name. Any other is for the nodes with `labels`, or for all."""

    driver: str
    name: str
    local: bool = True
    labels: Mapping[str, str] | None = None
    binding: bool = False
    binds_to_node: bool = False

    @property
    def selector(self) -> str:
        """For a network pool, this selects the driver's other network pools too."""
        return f"spec.driver={self.driver},spec.nodeName={self.name if self.local else ''}"

    def placed(self, content: Json) -> Json:
        """`content`, with what a network pool adds to a slice and to each device."""
        if self.local:
            return content
        if self.binding and "devices" in content:
            more = BINDING | _without_empty(bindsToNode=self.binds_to_node)
            content = content | {"devices": [device | more for device in content["devices"]]}
        return content | self.placement

    @property
    def placement(self) -> Json:
        if self.local:
            return {"nodeName": self.name}
        if not self.labels:
            return {"allNodes": True}
        terms = [{"key": k, "operator": "In", "values": [v]} for k, v in self.labels.items()]
        return {"nodeSelector": {"nodeSelectorTerms": [{"matchExpressions": terms}]}}


def contents(
    devices: Sequence[Device], *, inline_counters: bool = False, withheld: Counts | None = None
) -> list[Json]:
    """The `devices` and `sharedCounters` of each slice of a pool, within the API's limits.

    Kubernetes 1.34 wants a counter set in the same slice as its consumers (`inline_counters`),
    and later versions forbid that. A pool always has a slice, so that it can be seen to be empty.

    Unhealthy devices are left out, and `withheld` is taken off the counters. By default that is
    all that those devices consume, since claims may hold them.
    """
    if withheld is None:
        withheld = total(consumed(device) for device in devices if not device.healthy)
    if inline_counters:
        slices = [_content(part) for part in _parts([d for d in devices if not d.consumes])]
        slices += [
            _content(family, _counter_sets(family, withheld)) for family in _families(devices)
        ]
    else:
        sets = _counter_sets(devices, withheld)
        slices = [_content([], chunk) for chunk in _chunks(sets, _MAX_COUNTER_SETS)]
        slices += [_content(part) for part in _parts(devices)]
    return slices or [{}]


def consumed_by_published(device: Json) -> Counts:
    return {
        (use["counterSet"], counter): Quantity(amount["value"])
        for use in device.get("consumesCounters") or ()
        for counter, amount in use["counters"].items()
    }


def uncounted(slices: Iterable[Json]) -> set[str]:
    """The names of the devices that are published without counters."""
    devices = (device for found in slices for device in found.get("spec", {}).get("devices") or ())
    return {device["name"] for device in devices if not device.get("consumesCounters")}


def slice_name(driver: str, node: str, position: int) -> str:
    """Derived, not generated, so that a create whose answer was lost cannot be made twice.

    The position comes first because the scheduler tries slices in the order of their names.
    """
    digest = hashlib.sha256(f"{driver}/{node}".encode()).hexdigest()[:8]
    return f"{position:05x}-{driver}-{node[:160].rstrip('.-')}-{digest}"


def content_of(resource_slice: Json) -> Json:
    """What is compared with the wanted content. The server sets the times of taints."""
    spec = resource_slice["spec"]
    keys = ("devices", "sharedCounters", "allNodes", "nodeSelector")
    return with_times({key: spec[key] for key in keys if spec.get(key)}, {})


def taint_times(slices: Iterable[Json]) -> TaintTimes:
    return {
        _taint_key(device, taint): taint["timeAdded"]
        for found in slices
        for device in found["spec"].get("devices") or ()
        for taint in device.get("taints") or ()
        if taint.get("timeAdded")
    }


def still_wanted(times: TaintTimes, wanted: Iterable[Json]) -> TaintTimes:
    devices = (device for content in wanted for device in content.get("devices", ()))
    keys = (_taint_key(device, taint) for device in devices for taint in device.get("taints", ()))
    return {key: times[key] for key in keys if key in times}


def with_times(content: Json, times: TaintTimes) -> Json:
    """`content` with just these times. Without its old time, a taint's eviction clock restarts."""

    def timed(device: Json) -> Json:
        taints = [
            _without_empty(**taint | {"timeAdded": times.get(_taint_key(device, taint))})
            for taint in device.get("taints") or ()
        ]
        return device | {"taints": taints} if taints else device

    return content | _without_empty(devices=[timed(each) for each in content.get("devices", ())])


def _taint_key(device: Json, taint: Json) -> tuple[str, str, str, str]:
    return device["name"], taint["key"], taint.get("value", ""), taint["effect"]


@dataclass(frozen=True)
class Plan:
    """Write the slices named in `write` at `generation`, then delete those in `delete`."""

    generation: int
    write: tuple[str, ...] = ()
    delete: tuple[str, ...] = ()


def plan(wanted: Mapping[str, Json], existing: Sequence[Json], last_generation: int = 0) -> Plan:
    """Compare the `wanted` content, by slice name, with the `existing` slices.

    One slice changes atomically. A change to more gets a new generation, which readers ignore
    until all its slices are there.
    """
    pools = {name(found): found["spec"]["pool"] for found in existing}
    newest = max((pool["generation"] for pool in pools.values()), default=0)
    current = {
        name(found)
        for found in existing
        if content_of(found) == wanted.get(name(found))
        and pools[name(found)]["generation"] == newest
        and pools[name(found)]["resourceSliceCount"] == len(wanted)
    }
    outdated = tuple(key for key in wanted if key not in current)
    obsolete = tuple(key for key in pools if key not in wanted)
    if (
        len(outdated) <= 1
        and wanted.keys() <= pools.keys()
        and all(pools[key]["generation"] < newest for key in obsolete)
    ):
        return Plan(newest, outdated, obsolete)
    return Plan(max(newest, last_generation) + 1, tuple(wanted), obsolete)


def has_lists(device: Device) -> bool:
    return any(isinstance(value, tuple) for value in device.attributes.values())


def _parts(devices: Sequence[Device]) -> Iterator[Sequence[Device]]:
    rich = any(d.consumes or d.taints or has_lists(d) for d in devices)
    return _chunks(devices, _MAX_RICH_DEVICES if rich else _MAX_DEVICES)


def _chunks(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _counter_sets(devices: Iterable[Device], withheld: Counts) -> list[Json]:
    left: dict[str, dict[str, Quantity]] = {}
    for (source, counter), size in counters(devices).items():
        taken = withheld.get((source, counter), Quantity(0))
        left.setdefault(source, {})[counter] = size - min(taken, size)
    return [{"name": source, "counters": _amounts(amounts)} for source, amounts in left.items()]


def _families(devices: Sequence[Device]) -> Iterable[list[Device]]:
    """Groups of devices that shared counter sets tie together."""
    parent: dict[str, str] = {}

    def root(source: str) -> str:
        while parent.setdefault(source, source) != source:
            source = parent[source]
        return source

    consumers = [(d, [source.name for source in d.consumes]) for d in devices if d.consumes]
    for _, (first, *others) in consumers:
        for other in others:
            parent[root(other)] = root(first)
    families: dict[str, list[Device]] = {}
    for device, (first, *_) in consumers:
        families.setdefault(root(first), []).append(device)
    return families.values()


def _content(devices: Iterable[Device], counter_sets: Iterable[Json] = ()) -> Json:
    # Unhealthy devices are left out only after the split, so that one failure changes one slice.
    return _without_empty(
        devices=[_device(device) for device in devices if device.healthy],
        sharedCounters=list(counter_sets),
    )


def _device(device: Device) -> Json:
    return _without_empty(
        name=device.name,
        attributes=_attributes.to_json(device.attributes),
        capacity={key: _capacity.to_json(value) for key, value in device.capacity.items()},
        consumesCounters=[
            {"counterSet": source.name, "counters": _amounts(amounts)}
            for source, amounts in device.consumes.items()
        ],
        allowMultipleAllocations=device.shared,
        taints=[_without_empty(key=t.key, value=t.value, effect=t.effect) for t in device.taints],
    )


def _amounts(amounts: Amounts) -> Json:
    return {key: {"value": str(amount)} for key, amount in amounts.items()}


def _without_empty(**fields: object) -> Json:
    return {key: value for key, value in fields.items() if value}
