"""Fields of a slice that the API server drops without a word while their feature gate is off."""

import contextlib
from collections.abc import Iterable

from kubeletkit.check.dra._fixture import Fixture
from kubeletkit.check.runner import Advice, Failure, requirement
from kubeletkit.internal.kube import ApiError
from kubeletkit.internal.model import Json

_GATES = {
    "sharedCounters": "DRAPartitionableDevices",
    "consumesCounters": "DRAPartitionableDevices",
    "taints": "DRADeviceTaints",
    "bindingConditions": "DRADeviceBindingConditions",
    "bindingFailureConditions": "DRADeviceBindingConditions",
    "bindsToNode": "DRADeviceBindingConditions",
    "allowMultipleAllocations": "DRAConsumableCapacity",
    "requestPolicy": "DRAConsumableCapacity",
    "nodeAllocatableResourceMappings": "DRANodeAllocatableResources",
}
# Without these, a pod gets a device that is taken, broken or not attached.
_GUARDS = {"consumesCounters", "taints", "bindingConditions"}


@requirement(
    "fields-kept",
    "publishes nothing that the API server drops",
    then="gets pods for devices that the driver meant to limit, and nothing reports an error",
    fix="compare the stored slice with the one that you sent, and withdraw what is unsafe "
    "without the field",
)
async def fields_kept(fixture: Fixture) -> str | None:
    stored = [found["spec"] for pool in await fixture.published() for found in pool.slices]
    # A slice that the driver has since replaced with other devices no longer counts.
    current = {_identity(spec): _fields(spec) for spec in stored}
    suspects = [
        sent
        for sent in fixture.writes.slices
        if _identity(sent) in current and _fields(sent) - current[_identity(sent)]
    ]
    if dropped := await _dropped(fixture, suspects):
        kind = Failure if dropped & _GUARDS else Advice
        raise kind(f"the API server dropped {_with_gates(dropped)}")
    if avoided := await _dropped(fixture, fixture.writes.trials):
        return f"it does without {_with_gates(avoided)}"
    return None


async def _dropped(fixture: Fixture, specs: Iterable[Json]) -> set[str]:
    dropped: set[str] = set()
    for spec in list(specs):
        with contextlib.suppress(ApiError):  # A refusal is no secret to the driver.
            dropped |= _fields(spec) - _fields(await fixture.writes.replay(spec))
    return dropped


def _identity(spec: Json) -> tuple[str, ...]:
    return spec["driver"], spec["pool"]["name"], *sorted(d["name"] for d in _devices(spec))


def _fields(spec: Json) -> set[str]:
    """Those that the slice, its devices and their capacities use."""
    devices = _devices(spec)
    capacities = [each for device in devices for each in device.get("capacity", {}).values()]
    return {key for part in (spec, *devices, *capacities) for key, value in part.items() if value}


def _devices(spec: Json) -> list[Json]:
    return spec.get("devices") or []


def _with_gates(fields: set[str]) -> str:
    gates = ",".join(sorted({f"{_GATES[field]}=true" for field in fields if field in _GATES}))
    return ", ".join(sorted(fields)) + (gates and f"; to keep them, pass --feature-gates {gates}")
