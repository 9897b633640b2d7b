"""Finds a resource's files on the host."""

import glob
import os
import stat
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

from kubeletkit.deviceplugin.host._config import HostResource, UsbMatch
from kubeletkit.deviceplugin.host._identity import identify, identify_usb, read, sysfs_entry

# The API asks for IDs of at most 63 characters, and a shared device's gets a suffix.
_MAX_NAME = 63 - len("::99999")
TOGETHER = "all"


@dataclass(frozen=True)
class File:
    """One host file, under all the names that matched.

    `marks` are what it is, where it is attached, and its real path. `key` is as many of them as it
    took to tell it from the others: cheap adapters all have the same serial number.
    """

    paths: tuple[str, ...]
    is_device: bool
    marks: tuple[str, ...]
    key: tuple[str, ...]

    @property
    def real_path(self) -> str:
        return self.marks[-1]


@dataclass(frozen=True)
class Unit:
    """What a container gets for one device. `name` comes from its first path, or its USB port."""

    name: str
    files: tuple[File, ...]
    numa_nodes: tuple[int, ...] = ()

    @property
    def device_files(self) -> tuple[str, ...]:
        return tuple(path for file in self.files if file.is_device for path in file.paths)

    @property
    def other_files(self) -> tuple[str, ...]:
        return tuple(path for file in self.files if not file.is_device for path in file.paths)


def scan(resource: HostResource, root: Path = Path("/")) -> list[Unit]:
    """What is plugged in now. `root` holds the `sys` and `dev` in which USB devices are sought."""
    usb = dict(_usb_devices(resource.usb, root)) if resource.usb else {}
    # One file under two names, such as a link in /dev/serial/by-id, must not go to two pods.
    names: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for pattern in resource.paths:
        for path in filter(_is_utf8, sorted(glob.glob(pattern))):
            names[os.path.realpath(path)].setdefault(str(Path(path)), _name(path))
    for path, folder in usb.items():
        # It is named after its USB port, because its address changes at every replug.
        names[os.path.realpath(path)].setdefault(path, f"usb:{folder.name}")
    units = _with_keys([unit for real in names if (unit := _unit(real, names[real], usb, root))])
    if not (resource.together and units):
        return units
    files = tuple(file for unit in units for file in unit.files)
    return [Unit(TOGETHER, files, tuple(sorted({node for u in units for node in u.numa_nodes})))]


def directories(resource: HostResource, root: Path) -> set[tuple[Path, int]]:
    """Where a change can alter the scan: each directory, and how many levels below it."""
    found = {(root / "dev/bus/usb", 1)} if resource.usb else set()
    for pattern in resource.paths:
        parents = Path(pattern).parents or [Path(pattern)]
        found.add(next((p, depth) for depth, p in enumerate(parents) if not is_glob(str(p))))
    return found


def is_glob(pattern: str) -> bool:
    return glob.escape(pattern) != pattern


def shorten(name: str) -> str:
    if len(name) <= _MAX_NAME:
        return name
    return f"{zlib.crc32(name.encode()):08x}+{name[-(_MAX_NAME - 9) :]}"


def _name(path: str) -> str:
    return shorten(quote(os.path.normpath(path).removeprefix("/dev/")))


def _is_utf8(path: str) -> bool:
    """The API can carry no other name."""
    return path.encode(errors="replace").decode() == path


def _unit(real: str, names: Mapping[str, str], usb: Mapping[str, Path], root: Path) -> Unit | None:
    try:
        found = os.stat(real)
    except OSError:
        return None
    if stat.S_ISDIR(found.st_mode) or not _is_utf8(real):
        return None
    paths = list(names)
    folder = next((usb[path] for path in paths if path in usb), None)
    marks = (*(identify_usb(folder) if folder else identify(paths, found, root)), real)
    entry = sysfs_entry(found, root)
    node = read(entry / "device/numa_node") if entry else ""
    file = File(tuple(paths), entry is not None, marks, key=marks)
    return Unit(names[paths[0]], (file,), (int(node),) if node.isdecimal() else ())


def _with_keys(units: Sequence[Unit]) -> list[Unit]:
    seen = Counter(unit.files[0].marks[:n] for unit in units for n in (1, 2, 3))

    def keyed(file: File) -> File:
        return replace(file, key=next(k for n in (1, 2, 3) if seen[k := file.marks[:n]] == 1))

    return [replace(unit, files=(keyed(unit.files[0]),)) for unit in units]


def _usb_devices(wanted: tuple[UsbMatch, ...], root: Path) -> Iterator[tuple[str, Path]]:
    """Each matching device's file, and its folder in sysfs."""
    for device in sorted((root / "sys/bus/usb/devices").glob("*")):
        vendor, product = read(device / "idVendor"), read(device / "idProduct")
        if any(
            match.vendor == vendor
            and match.product in (None, product)
            and (match.serial is None or match.serial == read(device / "serial"))
            for match in wanted
        ):
            bus, address = read(device / "busnum"), read(device / "devnum")
            yield f"{root / 'dev/bus/usb'}/{bus:0>3}/{address:0>3}", device
