"""Tells which hardware is behind a file.

A path does not tell: the kernel gives /dev/ttyUSB0, and its device number, to whatever is plugged
in next. So we ask sysfs, and use only what stays the same over a replug and a reboot.
"""

import os
import re
import stat
from pathlib import Path
from typing import NamedTuple

# udev names these links after the device itself, unlike those in by-path.
_NAMING_FOLDERS = ("by-id", "by-uuid", "by-partuuid")
_SERIALS = ("wwid", "serial", "dm/uuid", "device/wwid", "device/serial", "device/uniq")


class Identity(NamedTuple):
    """`what` includes `where` for hardware that has no serial number to be known by."""

    what: str
    where: str = ""


def identify(paths: list[str], found: os.stat_result, root: Path) -> Identity:
    """The device that all of `paths` lead to."""
    entry = sysfs_entry(found, root)
    if entry and (hardware := _hardware(entry, root)):
        return hardware
    for path in paths:
        if Path(path).parent.name in _NAMING_FOLDERS:
            return Identity(path)
    if entry is None:
        # Not its inode: a daemon makes its socket afresh at each start.
        return Identity(os.path.realpath(paths[0]))
    if entry.exists():
        return Identity(f"{entry.parent.name}/{entry.name}")
    # Many drivers get another major number at each boot, so their name stands in for it.
    kind, major = entry.parent.name, os.major(found.st_rdev)
    characters, _, blocks = read(root / "proc/devices").partition("Block devices:")
    driver = re.search(rf"^ *{major} (.+)", blocks if kind == "block" else characters, re.MULTILINE)
    return Identity(f"{kind} {driver[1] if driver else major}:{os.minor(found.st_rdev)}")


def identify_usb(device: Path, part: str = "") -> Identity:
    """The USB device with this sysfs folder, or one part of it."""
    model = f"{read(device / 'idVendor')}:{read(device / 'idProduct')}"
    serial = read(device / "serial")
    which = f"serial {serial}" if serial else f"in port {device.name}"
    return Identity(f"USB {model} {which} {part}".strip(), device.name)


def sysfs_entry(found: os.stat_result, root: Path) -> Path | None:
    """Where sysfs describes a device file, if it does. None for any other file."""
    kind = {stat.S_IFCHR: "char", stat.S_IFBLK: "block"}.get(stat.S_IFMT(found.st_mode))
    number = f"{os.major(found.st_rdev)}:{os.minor(found.st_rdev)}"
    return Path(os.path.realpath(root / "sys/dev" / kind / number)) if kind else None


def read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _hardware(entry: Path, root: Path) -> Identity | None:
    whole = entry.parent if (entry / "partition").exists() else entry
    serial = next(filter(None, (read(whole / name) for name in _SERIALS)), "")
    part = f"{_role(entry)} {serial}".strip()
    if (entry / "idVendor").exists():
        return identify_usb(entry)
    for interface in (entry, *entry.parents):
        if (interface.parent / "idVendor").exists():
            return identify_usb(interface.parent, f"{interface.name.partition(':')[2]} {part}")
    parent = whole / "device"
    if not parent.exists():
        return Identity(part) if serial else None
    where = re.sub(r"/input\d+$", "", os.path.relpath(os.path.realpath(parent), root / "sys"))
    model = ":".join(filter(None, (read(parent / name) for name in ("vendor", "device", "name"))))
    return Identity(part if serial else f"{part} {model} at {where}", where)


def _role(entry: Path) -> str:
    """Which of a device's files this is, without the number that goes by order of arrival."""
    if partition := read(entry / "partition"):
        return f"partition {partition}"
    if "block" in (entry.parent.name, entry.parent.parent.name):
        return "disk"
    index = read(entry / "index") or read(entry / "device/port_number")
    stem = re.sub(r"\d+", "", entry.name, count=1)
    alike = (
        each for each in entry.parent.glob("*") if re.sub(r"\d+", "", each.name, count=1) == stem
    )
    # Only their numbers tell apart the likes of ttyS0 and ttyS1.
    numbered = not index and (entry / "device").exists() and len(list(alike)) > 1
    return entry.name if numbered else f"{stem} {index}".strip()
