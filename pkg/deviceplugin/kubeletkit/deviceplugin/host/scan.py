"""Finds a resource's files on the host."""

import glob
import os
import re
import stat
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

from kubeletkit.core import KubeletKitError
from kubeletkit.deviceplugin.host._config import USB_FILES, Group, HostResource, UsbMatch
from kubeletkit.deviceplugin.host.identity import identify, identify_usb, read, sysfs_entry

# The API asks for IDs of at most 63 characters, and a shared device's gets a suffix.
_MAX_NAME = 63 - len("::99999")
TOGETHER = "all"


@dataclass(frozen=True)
class File:
    """One host file, under all the names that matched.

    `marks` are what it is, where it is attached, and its real path. `key` is as many of them as it
    took to tell it from the others: cheap adapters all have the same serial number.
    `container_paths` has a place for each of `paths`, or is empty if they stay where they are.
    """

    paths: tuple[str, ...]
    is_device: bool
    marks: tuple[str, ...]
    key: tuple[str, ...]
    container_paths: tuple[str, ...] = ()

    @property
    def places(self) -> list[tuple[str, str]]:
        """Each path on the host, and in a container."""
        return list(zip(self.paths, self.container_paths or self.paths, strict=True))

    @property
    def real_path(self) -> str:
        return self.marks[-1]


@dataclass(frozen=True)
class Unit:
    """What a container gets for one device.

    `name` comes from its first path, its USB port or its group. `sysfs` describes its first file.
    """

    name: str
    files: tuple[File, ...]
    numa_nodes: tuple[int, ...] = ()
    sysfs: Path | None = None

    @property
    def device_files(self) -> tuple[str, ...]:
        return tuple(path for file in self.files if file.is_device for path in file.paths)

    @property
    def other_files(self) -> tuple[str, ...]:
        return tuple(path for file in self.files if not file.is_device for path in file.paths)


def scan(resource: HostResource, root: Path = Path("/")) -> list[Unit]:
    """What is plugged in now. `root` holds the `sys` and `dev` in which USB devices are sought."""
    plugged = list(_usb_devices(resource.usb, root)) if resource.usb else []
    usb = {paths[0]: folder for folder, paths in plugged}
    # One file under two names, such as a link in /dev/serial/by-id, must not go to two pods.
    names: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for path in (path for pattern in resource.paths for path in _matches(pattern)):
        names[os.path.realpath(path)].setdefault(path, _name(path))
    for folder, paths in plugged:
        for path in paths:
            # It is named after its USB port, because its address changes at every replug.
            names[os.path.realpath(path)].setdefault(path, f"usb:{folder.name}")
    found = _with_keys([unit for real in names if (unit := _unit(real, names[real], usb, root))])
    by_file = {unit.files[0].real_path: unit for unit in found}
    for folder, paths in plugged:
        if paths[1:]:
            parts = [by_file.pop(os.path.realpath(path), None) for path in paths]
            if all(parts):
                by_file[paths[0]] = _joined(f"usb:{folder.name}", list(filter(None, parts)))
    groups = list(filter(None, (_group(each, root) for each in resource.groups)))
    if resource.together and (units := [*by_file.values(), *groups]):
        return [replace(_joined(TOGETHER, units), sysfs=None)]
    # Even a group that is not on offer keeps its files, since it may be complete at the next scan.
    patterns = (member.path for group in resource.groups for member in group.members)
    kept = {os.path.realpath(path) for pattern in patterns for path in _matches(pattern)}
    return [u for u in by_file.values() if kept.isdisjoint(f.real_path for f in u.files)] + groups


def places(units: Iterable[Unit]) -> dict[str, tuple[str, File]]:
    """What a container with these devices has at each path: the host's path, and the file."""
    found: dict[str, tuple[str, File]] = {}
    for file in (file for unit in units for file in unit.files):
        for path, inside in file.places:
            other, its_file = found.setdefault(inside, (path, file))
            if its_file.real_path != file.real_path:
                raise KubeletKitError(
                    f"{other} and {path} would both be {inside} in the container: "
                    "ask for one of these devices, or give each a containerPath of its own"
                )
    return found


def is_glob(pattern: str) -> bool:
    return glob.escape(pattern) != pattern


def shorten(name: str) -> str:
    if len(name) <= _MAX_NAME:
        return name
    return f"{zlib.crc32(name.encode()):08x}+{name[-(_MAX_NAME - 9) :]}"


def _matches(pattern: str) -> list[str]:
    return [str(Path(path)) for path in sorted(glob.glob(pattern)) if _is_utf8(path)]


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
    return Unit(names[paths[0]], (file,), (int(node),) if node.isdecimal() else (), folder or entry)


def _joined(name: str, parts: Sequence[Unit]) -> Unit:
    nodes = tuple(sorted({node for part in parts for node in part.numa_nodes}))
    return Unit(name, tuple(file for part in parts for file in part.files), nodes, parts[0].sysfs)


def _group(group: Group, root: Path) -> Unit | None:
    # By real path, each path on the host with its place in a container.
    pairs: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)
    for member in sorted(group.members, key=lambda member: member.optional):
        paths = [p for p in _matches(member.path) if os.path.exists(p) and not os.path.isdir(p)]
        if not (paths or member.optional):
            return None
        for path in paths:
            pairs[os.path.realpath(path)].append((path, member.inside(path)))
    parts = []
    for real, found in pairs.items():
        if not (part := _unit(real, dict(found), {}, root)):
            return None
        # Groups may share a control file, so each has that file under a mark of its own.
        (file,) = part.files
        marks = (f"{file.marks[0]} of the group {group.name}", *file.marks[1:])
        outside, inside = zip(*dict.fromkeys(found), strict=True)
        file = replace(file, marks=marks, paths=outside, container_paths=inside)
        parts.append(replace(part, files=(file,)))
    return _joined(f"group:{group.name}", _with_keys(parts))


def _with_keys(units: Sequence[Unit]) -> list[Unit]:
    seen = Counter(unit.files[0].marks[:n] for unit in units for n in (1, 2, 3))

    def keyed(file: File) -> File:
        return replace(file, key=next(k for n in (1, 2, 3) if seen[k := file.marks[:n]] == 1))

    return [replace(unit, files=(keyed(unit.files[0]),)) for unit in units]


def _usb_devices(wanted: tuple[UsbMatch, ...], root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each matching device's folder in sysfs, with its own file and then those that it brings."""
    for device in sorted((root / "sys/bus/usb/devices").glob("*")):
        vendor, product = read(device / "idVendor"), read(device / "idProduct")
        matches = [
            match
            for match in wanted
            if match.vendor == vendor
            and match.product in (None, product)
            and (match.serial is None or match.serial == read(device / "serial"))
        ]
        kinds = {kind for match in matches for kind in match.files}
        brought = [f"{root / 'dev'}/{name}" for name in _usb_files(device, kinds)] if kinds else []
        # Those files come a moment after the device, and it is of no use until then.
        if matches and (brought or not kinds):
            bus, address = read(device / "busnum"), read(device / "devnum")
            yield device, [f"{root / 'dev/bus/usb'}/{bus:0>3}/{address:0>3}", *brought]


def _usb_files(device: Path, kinds: set[str]) -> list[str]:
    """They are below its interfaces, unlike the devices that are plugged into a hub."""
    wanted = "|".join(USB_FILES[kind] for kind in kinds)
    folders = (folder for each in device.glob("*:*") for folder, _, _ in os.walk(each))
    events = "\n".join(read(Path(folder, "uevent")) for folder in folders)
    return sorted(re.findall(rf"^DEVNAME=({wanted})$", events, re.MULTILINE))
