"""From a list of devices to ResourceSlices, and the writes that make the API server agree."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from kubeletkit.core import Quantity
from kubeletkit.dra._device import Amounts, Device, Version
from kubeletkit.dra._ownership import Counts, consumed, counters
from kubeletkit.internal.model import Json, name, total

T = TypeVar("T")

_MAX_DEVICES = 128
_MAX_DEVICES_WITH_COUNTERS = 64
_MAX_COUNTER_SETS = 8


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


def slice_name(driver: str, node: str, position: int) -> str:
    """Derived, not generated, so that a create whose answer was lost cannot be made twice.

    The position comes first because the scheduler tries slices in the order of their names.
    """
    digest = hashlib.sha256(f"{driver}/{node}".encode()).hexdigest()[:8]
    return f"{position:05x}-{driver}-{node[:160].rstrip('.-')}-{digest}"


def content_of(resource_slice: Json) -> Json:
    spec = resource_slice["spec"]
    return {key: spec[key] for key in ("devices", "sharedCounters") if spec.get(key)}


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


def _parts(devices: Sequence[Device]) -> Iterator[Sequence[Device]]:
    counted = any(device.consumes for device in devices)
    return _chunks(devices, _MAX_DEVICES_WITH_COUNTERS if counted else _MAX_DEVICES)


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
        attributes={key: _attribute(value) for key, value in device.attributes.items()},
        capacity=_amounts(device.capacity),
        consumesCounters=[
            {"counterSet": source.name, "counters": _amounts(amounts)}
            for source, amounts in device.consumes.items()
        ],
        allowMultipleAllocations=device.shared,
    )


def _attribute(value: bool | int | str | Version) -> Json:
    match value:
        case Version(text):
            return {"version": text}
        case bool():
            return {"bool": value}
        case int():
            return {"int": value}
        case str():
            return {"string": value}


def _amounts(amounts: Amounts) -> Json:
    return {key: {"value": str(amount)} for key, amount in amounts.items()}


def _without_empty(**fields: object) -> Json:
    return {key: value for key, value in fields.items() if value}
