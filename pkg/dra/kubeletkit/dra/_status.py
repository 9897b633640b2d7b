"""What a driver says about an allocated device, and its form in a claim's `status.devices`."""

import ipaddress
import json
import logging
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeAlias

from kubeletkit.core import UsageError
from kubeletkit.dra import rules
from kubeletkit.dra.names import check_label_key
from kubeletkit.internal.model import Json

_log = logging.getLogger(__name__)

ATTACHED = "kubeletkit.dev/attached"
ATTACH_FAILED = "kubeletkit.dev/attach-failed"

_MAX_CONDITIONS = 8
_MAX_DATA = 10 * 1024
_MAX_IPS = 16
_REASON = re.compile(r"[A-Za-z]([A-Za-z0-9_,:]{0,1022}[A-Za-z0-9_])?")
_TRUTHS = {True: "True", False: "False", None: "Unknown"}

Key: TypeAlias = tuple[str, str, str, str | None]
"""The driver, pool, device and share that an entry of `status.devices` is about."""


@dataclass(frozen=True)
class Condition:
    """One fact about a device, such as `Condition("Ready", False, reason="LinkDown")`.

    Attributes:
        type: a name like a label's. "Ready" means configured as the claim asks.
        status: None is unknown.
        reason: a word in CamelCase, for programs.
        message: a sentence, for people.
    """

    type: str
    status: bool | None = True
    _: KW_ONLY
    reason: str = "Reported"
    message: str = ""

    def __post_init__(self) -> None:
        check_label_key("the condition type", self.type)
        where = f"condition {self.type}"
        if not isinstance(self.status, bool | None):
            raise UsageError(f"{where}: status must be True, False or None, not {self.status!r}")
        if not (isinstance(self.reason, str) and _REASON.fullmatch(self.reason)):
            raise UsageError(f"{where}: reason must be a word such as 'LinkDown'")
        _check_text(f"{where}: message", self.message, 32 * 1024)


@dataclass(frozen=True)
class NetworkData:
    """A device's network interface, as the pod sees it. `ips` are like "192.0.2.5/24"."""

    interface_name: str = ""
    _: KW_ONLY
    ips: Sequence[str] = ()
    hardware_address: str = ""

    def __post_init__(self) -> None:
        _check_text("NetworkData: interface_name", self.interface_name, 256)
        _check_text("NetworkData: hardware_address", self.hardware_address, 128)
        if not isinstance(self.ips, list | tuple) or len(self.ips) > _MAX_IPS:
            raise UsageError(f"NetworkData: ips must be a list of at most {_MAX_IPS} addresses")
        object.__setattr__(self, "ips", tuple(dict.fromkeys(map(_address, self.ips))))


@dataclass(frozen=True, kw_only=True)
class DeviceStatus:
    """What a claim's status shows about one of its devices.

    A later status changes only what it names: conditions by type, and `data` or `network` if given.

    Attributes:
        conditions: at most 8.
        data: a JSON object of yours, up to 10 KiB. Whoever may read the claim can read it.
    """

    conditions: Sequence[Condition] = ()
    data: Mapping[str, Any] | None = field(default=None, hash=False)
    network: NetworkData | None = None

    def __post_init__(self) -> None:
        conditions = self.conditions
        if not (
            isinstance(conditions, list | tuple)
            and all(isinstance(each, Condition) for each in conditions)
            and len({each.type for each in conditions}) == len(conditions) <= _MAX_CONDITIONS
        ):
            raise UsageError(
                f"DeviceStatus: conditions must be a list of at most {_MAX_CONDITIONS} Condition, "
                "each of another type"
            )
        if not isinstance(self.network, NetworkData | None):
            raise UsageError("DeviceStatus: network must be a NetworkData")
        object.__setattr__(self, "conditions", tuple(conditions))
        if self.data is not None:
            object.__setattr__(self, "data", _copy_of_data(self.data))


def to_json(status: DeviceStatus) -> Json:
    """Without times, which `entries` adds."""
    found: Json = {}
    if status.conditions:
        found["conditions"] = [
            {"type": c.type, "status": _TRUTHS[c.status], "reason": c.reason, "message": c.message}
            for c in status.conditions
        ]
    if status.data is not None:
        found["data"] = status.data
    if network := status.network:
        fields = {
            "interfaceName": network.interface_name,
            "ips": list(network.ips),
            "hardwareAddress": network.hardware_address,
        }
        found["networkData"] = {name: value for name, value in fields.items() if value}
    return found


def from_json(entry: Json) -> DeviceStatus:
    truths = {text: truth for truth, text in _TRUTHS.items()}
    network = entry.get("networkData")
    return DeviceStatus(
        conditions=[
            Condition(c["type"], truths[c["status"]], reason=c["reason"], message=c["message"])
            for c in entry.get("conditions") or ()
        ][:_MAX_CONDITIONS],
        data=entry.get("data"),
        network=None
        if network is None
        else NetworkData(
            network.get("interfaceName", ""),
            ips=network.get("ips") or (),
            hardware_address=network.get("hardwareAddress", ""),
        ),
    )


def merged(earlier: Json, later: Json) -> Json:
    """`earlier`, with what `later` names changed. A condition keeps its time unless it flips."""
    conditions = {each["type"]: each for each in earlier.get("conditions") or ()}
    for each in later.get("conditions") or ():
        old = conditions.get(each["type"], {})
        conditions[each["type"]] = old | each if old.get("status") == each["status"] else each
    return earlier | later | ({"conditions": list(conditions.values())} if conditions else {})


def key_of(result: Json) -> Key:
    """For an allocation result, or an entry of `status.devices`."""
    return result["driver"], result["pool"], result["device"], result.get("shareID")


def stored(claim: Json) -> dict[Key, Json]:
    return {key_of(each): each for each in (claim.get("status") or {}).get("devices") or ()}


def entries(
    claim: Json, updates: Mapping[Key, Json], cleared: Collection[Key], now: str
) -> list[Json]:
    """The claim's `status.devices`, with `cleared` taken out and then `updates` merged in."""
    found = {key: entry for key, entry in stored(claim).items() if key not in cleared}
    for key in map(key_of, rules.allocated_devices(claim)):
        if key in updates:
            names = zip(("driver", "pool", "device", "shareID"), key, strict=True)
            entry = merged(found.get(key) or {k: v for k, v in names if v}, updates[key])
            if conditions := entry.get("conditions"):
                fitting = _fitting(entry["device"], conditions)
                entry["conditions"] = [{"lastTransitionTime": now} | each for each in fitting]
            found[key] = entry
    return list(found.values())


def _fitting(device: str, conditions: list[Json]) -> list[Json]:
    """With one too many the server refuses the whole status, and a pod would wait for `attach`."""
    ranked = sorted(conditions, key=lambda each: each["type"] not in (ATTACHED, ATTACH_FAILED))
    if surplus := [each["type"] for each in ranked[_MAX_CONDITIONS:]]:
        text = "the status of %s has room for %d conditions, so it leaves out %s"
        _log.warning(text, device, _MAX_CONDITIONS, ", ".join(surplus))
    return [each for each in conditions if each["type"] not in surplus]


def _check_text(what: str, text: object, limit: int) -> None:
    if not isinstance(text, str) or len(text.encode(errors="replace")) > limit:
        raise UsageError(f"{what} must be a str of at most {limit} bytes")
    if re.search("[\ud800-\udfff]", text):  # As an undecodable file name has.
        raise UsageError(f"{what} must be valid Unicode")


def _address(text: object) -> str:
    try:
        if "/" in str(text) and "%" not in str(text):
            return str(ipaddress.ip_interface(str(text)))
    except ValueError:
        pass
    raise UsageError(f"NetworkData: {text!r} is not an address with a prefix, like 192.0.2.5/24")


def _copy_of_data(data: object) -> Json:
    if not isinstance(data, Mapping):
        raise UsageError(f"DeviceStatus: data must be a mapping, not {type(data).__name__}")
    try:
        text = json.dumps(dict(data), allow_nan=False, ensure_ascii=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"DeviceStatus: data can hold only JSON values: {error}") from None
    _check_text("DeviceStatus: data, as JSON,", text, _MAX_DATA)
    copy: Json = json.loads(text)
    return copy
