"""Finds a resource's files on the host."""

import glob
import os
import stat
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from kubeletkit.deviceplugin._host._config import HostResource, UsbMatch

# The API asks for IDs of at most 63 characters, and a shared device's gets a suffix.
_MAX_NAME = 63 - len("::99999")


@dataclass(frozen=True)
class Unit:
    """What a container gets for one device. `name` is the same after a restart or a replug."""

    name: str
    device_files: tuple[str, ...] = ()
    other_files: tuple[str, ...] = ()
    numa_nodes: tuple[int, ...] = ()


def scan(resource: HostResource, root: Path = Path("/")) -> list[Unit]:
    """What is plugged in now. `root` holds the `sys` and `dev` in which USB devices are sought."""
    matches = [
        (_name(path), path) for pattern in resource.paths for path in sorted(glob.glob(pattern))
    ]
    if resource.usb:
        matches += _usb_devices(resource.usb, root)
    # One file under two names, such as a link in /dev/serial/by-id, must not go to two pods.
    units: dict[str, Unit] = {}
    for name, path in matches:
        if unit := _unit(name, path, root):
            units.setdefault(os.path.realpath(path), unit)
    if not (resource.together and units):
        return list(units.values())
    return [
        Unit(
            "all",
            tuple(path for unit in units.values() for path in unit.device_files),
            tuple(path for unit in units.values() for path in unit.other_files),
            tuple(sorted({node for unit in units.values() for node in unit.numa_nodes})),
        )
    ]


def directories(resource: HostResource, root: Path) -> set[tuple[Path, int]]:
    """Where a change can alter the scan: each directory, and how many levels below it."""
    found = {(root / "dev/bus/usb", 1)} if resource.usb else set()
    for pattern in resource.paths:
        parents = Path(pattern).parents or [Path(pattern)]
        found.add(next((p, depth) for depth, p in enumerate(parents) if not is_glob(str(p))))
    return found


def is_glob(pattern: str) -> bool:
    return glob.escape(pattern) != pattern


def _name(path: str) -> str:
    name = quote(os.fsencode(os.path.normpath(path).removeprefix("/dev/")))
    if len(name) <= _MAX_NAME:
        return name
    return f"{zlib.crc32(name.encode()):08x}+{name[-(_MAX_NAME - 9) :]}"


def _unit(name: str, path: str, root: Path) -> Unit | None:
    try:
        path.encode()  # The API cannot carry a name that is not UTF-8.
        found = os.stat(path)
    except (OSError, UnicodeError):
        return None
    if stat.S_ISDIR(found.st_mode):
        return None
    kind = {stat.S_IFCHR: "char", stat.S_IFBLK: "block"}.get(stat.S_IFMT(found.st_mode))
    if kind is None:
        return Unit(name, other_files=(path,))
    number = f"{os.major(found.st_rdev)}:{os.minor(found.st_rdev)}"
    node = _read(root / "sys/dev" / kind / number / "device/numa_node")
    return Unit(name, device_files=(path,), numa_nodes=(int(node),) if node.isdecimal() else ())


def _usb_devices(wanted: tuple[UsbMatch, ...], root: Path) -> Iterator[tuple[str, str]]:
    for device in sorted((root / "sys/bus/usb/devices").glob("*")):
        vendor, product = _read(device / "idVendor"), _read(device / "idProduct")
        if any(
            match.vendor == vendor
            and match.product in (None, product)
            and (match.serial is None or match.serial == _read(device / "serial"))
            for match in wanted
        ):
            bus, address = _read(device / "busnum"), _read(device / "devnum")
            # The port names it, because the address changes at every replug.
            yield f"usb:{device.name}", f"{root / 'dev/bus/usb'}/{bus:0>3}/{address:0>3}"


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
