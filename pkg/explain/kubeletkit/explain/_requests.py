"""What claims ask for: requests, their alternatives, and the constraints among them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from kubeletkit.core import Quantity
from kubeletkit.internal.model import Json, name, quantities
from kubeletkit.internal.model.devices import Device

MAX_DEVICES = 32
"""In one claim."""

_KNOWN = {"name", "deviceClassName", "selectors", "allocationMode", "count", "adminAccess"}
_KNOWN |= {"tolerations", "capacity"}


@dataclass(frozen=True, eq=False)
class Ask:
    """A request, or one subrequest, which `name` then gives as REQUEST/SUBREQUEST.

    Without a `claim`, it is the extended resource `name`, for which the scheduler will make one.
    """

    claim: str
    name: str
    spec: Json

    def __str__(self) -> str:
        return f"request {self.name} of claim {self.claim}" if self.claim else self.name

    @property
    def device_class(self) -> str:
        return str(self.spec.get("deviceClassName", ""))

    @property
    def count(self) -> int | None:
        """None for all the devices that match."""
        return None if self.spec.get("allocationMode") == "All" else int(self.spec.get("count", 1))

    @property
    def admin(self) -> bool:
        return bool(self.spec.get("adminAccess"))

    @property
    def unknown_fields(self) -> list[str]:
        return sorted(self.spec.keys() - _KNOWN)

    @cached_property
    def capacity(self) -> dict[str, Quantity]:
        return quantities((self.spec.get("capacity") or {}).get("requests"))

    def share(self, device: Device) -> dict[str, Quantity]:
        """What it would take of each capacity, rounded up as the device's policy says."""
        capacities = device.spec.get("capacity") or {}
        return {key: _rounded(self.capacity.get(key), each) for key, each in capacities.items()}


Request = Sequence[Ask]
"""The alternatives, in order. Most requests have one."""


@dataclass(frozen=True, eq=False)
class Constraint:
    claim: str
    attribute: str
    distinct: bool
    requests: Sequence[str]

    def __str__(self) -> str:
        return f"{'distinct' if self.distinct else 'match'}Attribute {self.attribute}"

    def binds(self, ask: Ask) -> bool:
        names = {ask.name, ask.name.partition("/")[0]}
        return ask.claim == self.claim and not (self.requests and names.isdisjoint(self.requests))

    def values(self, device: Device) -> frozenset[tuple[str, object]]:
        """The device's value with its type, or those of a list. Empty if it has none."""
        return frozenset(
            (kind.removesuffix("s"), value)
            for kind, held in (field_of(device, "attributes", self.attribute) or {}).items()
            for value in (held if isinstance(held, list) else [held])
        )


def requests_of(claims: Iterable[Json]) -> list[Request]:
    return [
        [Ask(name(claim), f"{each['name']}/{sub['name']}", sub) for sub in each["firstAvailable"]]
        if each.get("firstAvailable")
        else [Ask(name(claim), each["name"], each.get("exactly") or {})]
        for claim in claims
        for each in _devices(claim).get("requests") or ()
    ]


def constraints_of(claims: Iterable[Json]) -> list[Constraint]:
    return [
        Constraint(
            name(claim),
            each.get("matchAttribute") or each.get("distinctAttribute") or "",
            "distinctAttribute" in each,
            each.get("requests") or (),
        )
        for claim in claims
        for each in _devices(claim).get("constraints") or ()
    ]


def expressions(spec: Json) -> list[str]:
    """The selectors of a request or a class."""
    return [(each.get("cel") or {}).get("expression", "") for each in spec.get("selectors") or ()]


def tolerated(taint: Json, tolerations: Iterable[Json] | None) -> bool:
    """For the taints of devices and of nodes. Only two effects keep anything out."""
    return taint.get("effect") not in ("NoSchedule", "NoExecute") or any(
        each.get("effect") in (None, "", taint["effect"])
        and each.get("key") in (None, "", taint["key"])
        and (each.get("operator") == "Exists" or each.get("value", "") == taint.get("value", ""))
        for each in tolerations or ()
    )


def taint_text(taint: Json) -> str:
    return f"{taint['key']}={taint.get('value', '')}".removesuffix("=") + f":{taint['effect']}"


def field_of(device: Device, kind: str, qualified: str) -> Json | None:
    """One of its "attributes" or "capacity". A name without a domain is in the driver's."""
    fields: Json = device.spec.get(kind) or {}
    return fields.get(qualified) or fields.get(qualified.removeprefix(f"{device.id.driver}/"))


def fields_of(device: Device, kind: str) -> Json:
    """All of them, by qualified name."""
    fields = device.spec.get(kind) or {}
    return {key if "/" in key else f"{device.id.driver}/{key}": fields[key] for key in fields}


def _devices(claim: Json) -> Json:
    return claim["spec"].get("devices") or {}


def _rounded(asked: Quantity | None, capacity: Json) -> Quantity:
    policy = capacity.get("requestPolicy") or {}
    if asked is None:
        return Quantity(policy.get("default") or capacity["value"])
    if bounds := policy.get("validRange"):
        least, step = Quantity(bounds["min"]), Quantity(bounds.get("step", 0)).milli
        if asked <= least or not step:
            return max(asked, least)
        return asked + Quantity.from_milli(-(asked - least).milli % step)
    return min(
        (n for n in map(Quantity, policy.get("validValues") or ()) if n >= asked), default=asked
    )
