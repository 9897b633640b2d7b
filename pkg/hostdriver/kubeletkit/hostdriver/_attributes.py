"""What sysfs says about a device, for claims to select by."""

import contextlib
import logging
import os
from pathlib import Path
from typing import Any

from kubeletkit.core import KubeletKitError
from kubeletkit.deviceplugin.host.identity import read
from kubeletkit.deviceplugin.host.scan import TOGETHER, Unit
from kubeletkit.dra import pci_attributes

_log = logging.getLogger(__package__)

_USB = {
    "usbVendor": "idVendor",
    "usbProduct": "idProduct",
    "usbSerial": "serial",
    "usbManufacturer": "manufacturer",
    "usbModel": "product",
}
_PCI = {"pciVendor": "vendor", "pciDevice": "device", "pciClass": "class"}
_MAX_TEXT = 64


def attributes(unit: Unit, sysfs: Path) -> dict[str, Any]:
    """Those of the unit's first file. What is not known is left out."""
    facts: dict[str, Any] = {}
    if unit.name.startswith("group:"):
        facts["group"] = unit.name.removeprefix("group:")
    if unit.name != TOGETHER:
        facts["path"] = unit.files[0].paths[0]
    if unit.sysfs:
        facts |= _hardware(Path(os.path.realpath(unit.sysfs)), sysfs)
    for key, value in list(facts.items()):
        if isinstance(value, str) and len(value.encode()) > _MAX_TEXT:
            _log.warning("%s has no attribute %s: it is over %d bytes", unit.name, key, _MAX_TEXT)
            del facts[key]
    return {key: value for key, value in facts.items() if value != ""}


def _hardware(entry: Path, sysfs: Path) -> dict[str, Any]:
    upwards = (entry, *entry.parents)
    facts: dict[str, Any] = {
        "subsystem": _link(entry / "subsystem"),
        "kernelDriver": next(filter(None, (_link(each / "driver") for each in upwards)), ""),
    }
    if usb := next((each for each in upwards if os.path.exists(each / "idVendor")), None):
        facts |= {key: read(usb / name) for key, name in _USB.items()} | {"usbPort": usb.name}
    with contextlib.suppress(KubeletKitError):  # It is not on a PCI bus.
        facts |= pci_attributes(entry, sysfs=sysfs)
        pci = next(d for d in upwards if d.name == facts["resource.kubernetes.io/pciBusID"])
        facts |= {key: read(pci / name).removeprefix("0x") for key, name in _PCI.items()}
    return facts


def _link(path: Path) -> str:
    return os.path.basename(os.path.realpath(path)) if os.path.islink(path) else ""
