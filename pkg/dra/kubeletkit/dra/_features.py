"""Fields of a ResourceSlice that an API server may lack, and what is safe to publish without them.

With a gate off, the server drops the gate's fields and reports success. Gates cannot be read, so
`Features` asks with a dry run before a field is first used. Finding out from the real write would
be too late: the scheduler would have seen a failed device without its taint.
"""

import logging
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

from kubeletkit.core import Quantity
from kubeletkit.dra._capacity import Capacity
from kubeletkit.dra._device import MAX_TAINTS, Device, Taint, changed
from kubeletkit.dra._ownership import Counts, consumed, counters
from kubeletkit.dra._slices import BINDING, content_of, has_lists
from kubeletkit.internal.kube import ApiError
from kubeletkit.internal.model import Json, total

_log = logging.getLogger(__name__)

# An API server can come back with other gates.
_TRUSTED_SECONDS = 60.0
_FIRST_MAX_TAINTS = 4


@dataclass(frozen=True)
class Feature:
    what: str
    remedy: str
    instead: str
    sample: Json = field(compare=False)
    """The content of a slice that uses it."""
    key: str | None = None
    """The field that the server drops. Without one, it refuses the slice."""

    def is_in(self, content: Json) -> bool:
        return any(self.key in each for each in (content, *content.get("devices", ())))


def _device(**fields: object) -> Json:
    return {"devices": [{"name": "sample", **fields}]}


TAINTS = Feature(
    "taints",
    "turn on the feature gate DRADeviceTaints",
    "unhealthy and tainted devices are withdrawn, and no pod is evicted",
    _device(taints=[{"key": "sample", "effect": "NoSchedule"}]),
    "taints",
)
NEWER_TAINTS = Feature(
    f"the taint effect None, or over {_FIRST_MAX_TAINTS} taints on a device",
    "use Kubernetes 1.35 or later, with the feature gate DRADeviceTaints",
    "such taints are left out, and a device that still has too many is withdrawn",
    _device(taints=[{"key": "sample", "effect": "None"}]),
)
COUNTERS = Feature(
    "counters",
    "turn on the feature gate DRAPartitionableDevices",
    "only devices that do not overlap are published",
    {"sharedCounters": [{"name": "sample", "counters": {"sample": {"value": "1"}}}]},
    "sharedCounters",
)
SHARING = Feature(
    "allowMultipleAllocations and request policies",
    "turn on the feature gate DRAConsumableCapacity",
    "a shared device goes to one claim at a time",
    _device(allowMultipleAllocations=True),
    "allowMultipleAllocations",
)
LISTS = Feature(
    "list attributes",
    "turn on the feature gate DRAListTypeAttributes, of Kubernetes 1.36",
    "they are left out",
    _device(attributes={"sample": {"ints": [1]}}),
)
BINDING_CONDITIONS = Feature(
    "binding conditions",
    "turn on the feature gates DRADeviceBindingConditions and DRAResourceClaimDeviceStatus",
    "the pool is empty, since pods would start before attach() has run",
    _device(**BINDING),
    "bindingConditions",
)


class Features:
    """What the server keeps. `dry_run(content)` answers with the slice that it would store."""

    def __init__(self, owner: str, dry_run: Callable[[Json], Awaitable[Json]]) -> None:
        self._owner = owner
        self._dry_run = dry_run
        self._kept: dict[Feature, tuple[bool, float]] = {}
        self._reported: set[Feature] = set()

    async def lacking(self, devices: Sequence[Device], *, binding: bool) -> set[Feature]:
        """Those that `devices` need, and cannot have."""
        needed = _needed(devices) + [BINDING_CONDITIONS] * binding
        for feature in needed:
            if feature not in self._kept:
                self._note(feature, await self._ask(feature))
        return {feature for feature in needed if not self._kept[feature][0]}

    def compare(self, sent: Json, stored: Json) -> bool:
        """Learn from a real write. Returns whether it lost a feature."""
        lost = [each for each in self._kept if each.is_in(sent) and not each.is_in(stored)]
        for feature in lost:
            self._note(feature, False)
        return bool(lost)

    def forget(self, *, everything: bool = False) -> bool:
        """Forget old answers. Returns whether there were any."""
        known, oldest = len(self._kept), time.monotonic() - _TRUSTED_SECONDS
        self._kept = {} if everything else {f: a for f, a in self._kept.items() if a[1] > oldest}
        return len(self._kept) < known

    async def _ask(self, feature: Feature) -> bool:
        try:
            stored = content_of(await self._dry_run(feature.sample))
        except ApiError as error:
            if feature.key or error.status != 422:
                raise
            return False
        return not feature.key or feature.is_in(stored)

    def _note(self, feature: Feature, kept: bool) -> None:
        self._kept[feature] = kept, time.monotonic()
        if kept:
            self._reported.discard(feature)
        elif feature not in self._reported:
            self._reported.add(feature)
            text = "%s: the API server drops %s, so %s: %s"
            _log.warning(text, self._owner, feature.what, feature.instead, feature.remedy)


def _needed(devices: Sequence[Device]) -> list[Feature]:
    def newer(device: Device) -> bool:
        count = len(device.taints) + (not device.healthy)
        return count > _FIRST_MAX_TAINTS or any(taint.effect == "None" for taint in device.taints)

    uses: dict[Feature, Callable[[Device], object]] = {
        TAINTS: lambda device: device.taints or not device.healthy,
        NEWER_TAINTS: newer,
        COUNTERS: lambda device: device.consumes,
        SHARING: lambda device: device.shared,
        LISTS: has_lists,
    }
    return [feature for feature, used in uses.items() if any(map(used, devices))]


def adapted(device: Device, driver: str, lacking: Collection[Feature] = ()) -> Device:
    """`device` as it can be published. Here `healthy` means that it is in the slices."""
    if device.healthy and not device.taints and not lacking:
        return device
    taints = [*device.taints, *([] if device.healthy else [Taint(f"{driver}/unhealthy")])]
    room = 0 if TAINTS in lacking else _FIRST_MAX_TAINTS if NEWER_TAINTS in lacking else MAX_TAINTS
    if room < MAX_TAINTS:
        taints = [taint for taint in taints if taint.effect != "None"]
    listed = len(taints) <= room and BINDING_CONDITIONS not in lacking
    device = changed(device, healthy=listed, taints=tuple(dict.fromkeys(taints)) if listed else ())
    if SHARING in lacking:
        totals = {k: c.total if isinstance(c, Capacity) else c for k, c in device.capacity.items()}
        device = changed(device, shared=False, capacity=totals)
    if LISTS in lacking:
        scalars = {k: v for k, v in device.attributes.items() if not isinstance(v, tuple)}
        device = changed(device, attributes=scalars)
    return device


def disjoint(
    devices: Sequence[Device], held: dict[str, Counts], earlier: Iterable[str]
) -> set[str]:
    """The names of devices that can all be allocated at once, for a scheduler without counters.

    Those that are `held` come first, then the `earlier` choice, then the author's order. Health has
    no say, since a device that has just failed may be allocated.
    """
    sizes, taken, before = counters(devices), dict(total(held.values())), set(earlier)
    chosen = set(held)
    for device in sorted(devices, key=lambda device: device.name not in before):
        after = {key: taken.get(key, Quantity(0)) + n for key, n in consumed(device).items()}
        if device.name not in held and all(n <= sizes[key] for key, n in after.items()):
            chosen.add(device.name)
            taken |= after
    return chosen
