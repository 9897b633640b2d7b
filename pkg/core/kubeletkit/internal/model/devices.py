"""The cluster's DRA devices and who holds them, from ResourceSlices and ResourceClaims.

It counts as the scheduler does. Of a pool, only the slices of the newest generation exist. Admin
access holds nothing. A hold with a share ID takes some of a device's capacity, and any other takes
the device. A device draws on its pool's counters once, however many claims share it.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Literal, NamedTuple

from kubeletkit.core import Quantity
from kubeletkit.internal.model import Json, name, namespace, quantities, total

CounterId = tuple[str, str]
"""A counter set's name, and a counter's."""

State = Literal["free", "shared", "held", "overlapped", "tainted", "incomplete"]

# The standard name, and then those that drivers chose before there was one.
_NUMA_ATTRIBUTES = ("resource.kubernetes.io/numaNode", "dra.net/numaNode", "numaNode", "numa")


class DeviceId(NamedTuple):
    driver: str
    pool: str
    name: str

    def __str__(self) -> str:
        return "/".join(self)


@dataclass(frozen=True, eq=False)
class Device:
    """`spec` is the device's entry in a slice. `taints` include those of DeviceTaintRules."""

    id: DeviceId
    spec: Json
    slice_spec: Json
    taints: Sequence[Json]

    @property
    def placement(self) -> Json:
        """What has the device's `nodeName`, `nodeSelector` or `allNodes`."""
        return self.spec if self.slice_spec.get("perDeviceNodeSelection") else self.slice_spec

    @property
    def node(self) -> str | None:
        """None for a device on the network."""
        return self.placement.get("nodeName") or None

    @property
    def shareable(self) -> bool:
        return bool(self.spec.get("allowMultipleAllocations"))

    @cached_property
    def numa_nodes(self) -> tuple[int, ...]:
        attributes = self.spec.get("attributes") or {}
        for key in _NUMA_ATTRIBUTES:
            value = attributes.get(key) or attributes.get(f"{self.id.driver}/{key}") or {}
            # In a list, the device's own node comes before those near it.
            node = (value.get("ints") or [value.get("int")])[0]
            if node is not None and node >= 0:
                return (node,)
        return ()

    @cached_property
    def capacity(self) -> dict[str, Quantity]:
        return _values(self.spec.get("capacity"))

    @cached_property
    def consumes(self) -> dict[CounterId, Quantity]:
        return _counters(self.spec.get("consumesCounters"), "counterSet")

    def reaches(self, node: Json) -> bool:
        """Whether a pod on this Node could use the device."""
        if selector := self.placement.get("nodeSelector"):
            return selects(selector, node)
        return bool(self.placement.get("allNodes")) or self.node == name(node)


@dataclass(frozen=True, eq=False)
class Pool:
    """`slices` are those of the newest generation, of which there should be `expected`."""

    driver: str
    name: str
    generation: int
    expected: int
    slices: Sequence[Json]
    devices: Sequence[Device]

    @property
    def complete(self) -> bool:
        return len(self.slices) == self.expected

    @cached_property
    def counters(self) -> dict[CounterId, Quantity]:
        sets = (each for s in self.slices for each in s["spec"].get("sharedCounters") or ())
        return _counters(sets, "name")


@dataclass(frozen=True, eq=False)
class Hold:
    """One `result` in the allocation of a `claim`."""

    claim: Json
    result: Json

    @property
    def device(self) -> DeviceId:
        return DeviceId(self.result["driver"], self.result["pool"], self.result["device"])

    @property
    def claim_name(self) -> str:
        """NAMESPACE/NAME."""
        return f"{namespace(self.claim)}/{name(self.claim)}"

    @property
    def admin(self) -> bool:
        return bool(self.result.get("adminAccess"))

    @property
    def exclusive(self) -> bool:
        return not self.admin and not self.result.get("shareID")

    @property
    def consumed(self) -> dict[str, Quantity]:
        return quantities(self.result.get("consumedCapacity"))

    @property
    def consumers(self) -> list[str]:
        """Whom the claim is reserved for: a pod's name, or such as `podgroups/NAME`."""
        return [
            f"{each['resource']}/{each['name']}".removeprefix("pods/")
            for each in self.claim["status"].get("reservedFor") or ()
        ]


class DeviceIndex:
    """Built in time linear in its input. `holds` also has devices that no slice lists any more."""

    def __init__(
        self, slices: Iterable[Json], claims: Iterable[Json], taint_rules: Sequence[Json] = ()
    ) -> None:
        by_pool: dict[tuple[str, str], list[Json]] = {}
        for each in slices:
            spec = each["spec"]
            by_pool.setdefault((spec["driver"], spec["pool"]["name"]), []).append(each)
        rules: dict[tuple[str | None, ...], list[Json]] = {}
        for spec in (rule["spec"] for rule in taint_rules):
            if (selector := spec.get("deviceSelector")) is not None:  # Without one, no device.
                key = tuple(map(selector.get, ("driver", "pool", "device")))
                rules.setdefault(key, []).append(spec["taint"])
        self.pools = {key: _pool(*key, by_pool[key], rules) for key in sorted(by_pool)}
        self.devices = {d.id: d for pool in self.pools.values() for d in pool.devices}
        self.holds: dict[DeviceId, list[Hold]] = {}
        for claim in claims:
            allocation = (claim.get("status") or {}).get("allocation") or {}
            for result in (allocation.get("devices") or {}).get("results") or ():
                hold = Hold(claim, result)
                self.holds.setdefault(hold.device, []).append(hold)
        self._counters_left: dict[Pool, dict[CounterId, Quantity]] = {}

    def pool_of(self, device: Device) -> Pool:
        return self.pools[device.id[:2]]

    def holders(self, device: Device) -> list[Hold]:
        """The holds that take something from others: all but admin access."""
        return [hold for hold in self.holds.get(device.id, ()) if not hold.admin]

    def capacity_left(self, device: Device) -> dict[str, Quantity]:
        used = total(hold.consumed for hold in self.holders(device))
        return {key: size - used.get(key, Quantity()) for key, size in device.capacity.items()}

    def counters_left(self, pool: Pool) -> Mapping[CounterId, Quantity]:
        if pool not in self._counters_left:
            used = total(device.consumes for device in pool.devices if self.holders(device))
            left = {key: size - used.get(key, Quantity()) for key, size in pool.counters.items()}
            self._counters_left[pool] = left
        return self._counters_left[pool]

    def short_counters(self, device: Device) -> list[CounterId]:
        """The counters of which too little is left to allocate the device."""
        if not device.consumes or self.holders(device):
            return []
        left = self.counters_left(self.pool_of(device))
        return [key for key, size in device.consumes.items() if size > left.get(key, Quantity())]

    def counter_holders(self, pool: Pool, counter: CounterId) -> list[Hold]:
        return [h for d in pool.devices if d.consumes.get(counter) for h in self.holders(d)]

    def state(self, device: Device) -> State:
        """A claim that tolerates no taint could get a `free` device, or part of a `shared` one.

        An `overlapped` one is a partition whose counters are in use by others.
        """
        if holders := self.holders(device):
            left = self.capacity_left(device).values()
            used_up = bool(left) and not any(size > Quantity() for size in left)
            if used_up or not device.shareable or any(hold.exclusive for hold in holders):
                return "held"
        if not self.pool_of(device).complete:
            return "incomplete"
        if any(taint.get("effect") in ("NoSchedule", "NoExecute") for taint in device.taints):
            return "tainted"
        if self.short_counters(device):
            return "overlapped"
        return "shared" if holders else "free"


def selects(selector: Json, node: Json) -> bool:
    """Whether a NodeSelector matches a Node. An empty term matches none."""
    known = {
        "matchExpressions": node["metadata"].get("labels") or {},
        "matchFields": {"metadata.name": name(node)},
    }
    return any(
        any(term.get(part) for part in known)
        and all(
            _meets(r, known[part].get(r["key"])) for part in known for r in term.get(part) or ()
        )
        for term in selector.get("nodeSelectorTerms") or ()
    )


def _meets(requirement: Json, value: str | None) -> bool:
    operator: str = requirement["operator"]
    values: list[str] = requirement.get("values") or []
    if operator in ("In", "NotIn"):
        return (value in values) == (operator == "In")
    if operator in ("Exists", "DoesNotExist"):
        return (value is not None) == (operator == "Exists")
    try:
        excess = int(value or "") - int(values[0])
    except (ValueError, IndexError):
        return False
    return excess > 0 if operator == "Gt" else excess < 0


def _pool(
    driver: str,
    pool: str,
    slices: Sequence[Json],
    rules: Mapping[tuple[str | None, ...], Sequence[Json]],
) -> Pool:
    generation = max(each["spec"]["pool"].get("generation", 0) for each in slices)
    slices = [each for each in slices if each["spec"]["pool"].get("generation", 0) == generation]
    devices = []
    for spec in (each["spec"] for each in slices):
        for entry in spec.get("devices") or ():
            device = DeviceId(driver, pool, entry["name"])
            # A rule may leave out any of the three names.
            keys = product(*((part, None) for part in device)) if rules else ()
            taints = [*(entry.get("taints") or ()), *(t for k in keys for t in rules.get(k, ()))]
            devices.append(Device(device, entry, spec, taints))
    expected = slices[0]["spec"]["pool"]["resourceSliceCount"]
    return Pool(driver, pool, generation, expected, slices, devices)


def _values(amounts: Json | None) -> dict[str, Quantity]:
    return {key: Quantity(amount["value"]) for key, amount in (amounts or {}).items()}


def _counters(sets: Iterable[Json] | None, name_key: str) -> dict[CounterId, Quantity]:
    return {
        (each[name_key], counter): size
        for each in sets or ()
        for counter, size in _values(each.get("counters")).items()
    }
