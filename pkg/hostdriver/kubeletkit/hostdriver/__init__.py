"""The host's device files as DRA devices: `kubeletkit plugin --dra`.

An allocation holds only a device's name, so the name is made of what the hardware is and where it
is attached, never of a path that the kernel hands on. A prepared claim gets a CDI name, and the
driver keeps that name's definition true to each scan. A container that restarts therefore gets its
own hardware at its present paths, or does not start.

A group keeps its name whatever its files are, or a second claim could get those that a running
container still has. Only its CDI name stands for the hardware.
"""

import contextlib
import hashlib
import logging
import re
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from kubeletkit.core import KubeletKitError, UsageError
from kubeletkit.deviceplugin.host import HostResource
from kubeletkit.deviceplugin.host.cdi import KIND, CdiFile
from kubeletkit.deviceplugin.host.scan import TOGETHER, Unit, places, scan
from kubeletkit.deviceplugin.host.watch import Found, Rescanner
from kubeletkit.dra import AllocatedDevice, Claim, Device, Driver
from kubeletkit.dra.names import check_subdomain
from kubeletkit.hostdriver._attributes import attributes

_log = logging.getLogger(__name__)

# Each share is a device in a ResourceSlice, which every scheduling decision reads.
MAX_COUNT = 1000


class HostDriver(Driver[None]):
    """Serves example.com/serial as the driver serial.example.com."""

    def __init__(self, resource: HostResource, cdi: Path, root: Path = Path("/")) -> None:
        domain, _, kind = resource.name.partition("/")
        self.name = f"{_label(kind)}.{domain}"
        check_subdomain(f"the driver name for {resource.name}", self.name, 63)
        if resource.count > MAX_COUNT:
            raise UsageError(f"{resource.name}: with --dra the count is at most {MAX_COUNT}")
        self._resource = resource
        self._root = root
        self._cdi = CdiFile(cdi, resource, "--dra")
        self._rescanner = Rescanner(resource, root, self.name)

    async def lifespan(self) -> AsyncIterator[None]:
        self._cdi.check_directory()
        async with self._rescanner.watching():
            yield

    async def devices(self) -> AsyncIterator[list[Device]]:
        async with contextlib.aclosing(self._rescanner.offers(self._rescan)) as offers:
            async for offer in offers:
                yield offer

    async def prepare(self, claim: Claim[None]) -> dict[AllocatedDevice[None], str]:
        requests = defaultdict(list)  # A container gets all the devices of a request.
        for device in claim.devices:
            requests[device.request].append(device.data)
        for units in requests.values():
            places(units)
        try:
            places(device.data for device in claim.devices)
        except KubeletKitError as error:
            text = "%s/%s: a container that names the whole claim lacks a file, since %s"
            _log.warning(text, claim.namespace, claim.name, error)
        # After a reboot, a group may have other hardware than the claim was given.
        names = claim.state.setdefault("cdi", [self._cdi_name(d.data) for d in claim.devices])
        return {d: f"{KIND}={name}" for d, name in zip(claim.devices, names, strict=True)}

    def scan(self) -> list[Device]:
        """What it would offer now."""
        return self._devices(scan(self._resource, self._root))

    def _rescan(self) -> Found[list[Device]]:
        units = scan(self._resource, self._root)
        self._cdi.define({self._cdi_name(unit): unit.files for unit in units})
        return Found(units, lambda: self._devices(units))

    def _devices(self, units: Sequence[Unit]) -> list[Device]:
        found = []
        for unit in units:
            name = self._name(unit)
            facts = {"id": name, **attributes(unit, self._root / "sys")}
            # The first share has no suffix, so that raising the count keeps the names in use.
            names = [name, *(f"{name}-{share}" for share in range(1, self._resource.count))]
            found += [Device(each, attributes=facts, data=unit) for each in names]
        return found

    def _name(self, unit: Unit) -> str:
        if unit.name.startswith("group:"):
            return self._named(unit.name.removeprefix("group:"), (unit.name,))
        return self._cdi_name(unit)

    def _cdi_name(self, unit: Unit) -> str:
        # With the place always in it, a name does not change when an identical twin is plugged in.
        file = unit.files[0]
        marks = (TOGETHER,) if unit.name == TOGETHER else file.marks[: max(2, len(file.key))]
        return self._named(marks[0].removeprefix("/dev/"), marks)

    def _named(self, label: str, marks: Sequence[str]) -> str:
        digest = hashlib.sha256("\0".join((self.name, *marks)).encode()).hexdigest()[:10]
        return f"{_label(label[:40]) or 'device'}-{digest}"


def host_drivers(resources: Sequence[HostResource], cdi: Path) -> list[HostDriver]:
    drivers: dict[str, HostDriver] = {}
    for resource in resources:
        driver = HostDriver(resource, cdi)
        if drivers.setdefault(driver.name, driver) is not driver:
            raise UsageError(f"two resources would be the driver {driver.name}: rename one")
    return list(drivers.values())


def _label(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")
