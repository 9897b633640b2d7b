"""Which host files make up a resource, from flags or from a file."""

import glob
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from kubeletkit.core import UsageError
from kubeletkit.deviceplugin.protocol import resource_name_problem
from kubeletkit.internal.convert import HANDWRITTEN, InvalidValue, Via, convert

MAX_COUNT = 100_000

# The other files of a USB device that a match can bring, by their names below /dev.
USB_FILES = {
    "tty": r"tty[A-Z]+\d+",
    "event": r"input/event\d+",
    "hidraw": r"hidraw\d+",
    "video": r"video\d+",
}

_GROUP_NAME = re.compile(r"[a-z0-9]([-a-z0-9]{0,38}[a-z0-9])?")
_USB_ID = re.compile(r"(?:0x)?([0-9a-f]{4})")


def _usb_id(text: str) -> str:
    found = _USB_ID.fullmatch(text.strip().lower())
    if not found:
        raise UsageError(f"a USB ID is four hexadecimal digits, as lsusb prints it; got {text!r}")
    return found[1]


_UsbId = Annotated[str, Via(str, _usb_id)]
_Trimmed = Annotated[str, Via(str, str.strip)]


def _check_path(path: str) -> None:
    if not path.startswith("/") or not path.isprintable():
        raise UsageError(f"the path {path!r} must be absolute and printable")
    if "**" in path:
        raise UsageError(f"the path {path!r} has **: write a * for each level")


@dataclass(frozen=True)
class UsbMatch:
    """USB devices with this vendor, and with this product and serial number where given."""

    vendor: _UsbId
    product: _UsbId | None = None
    serial: str | None = None
    files: tuple[_Trimmed, ...] = ()

    def __post_init__(self) -> None:
        if unknown := [kind for kind in self.files if kind not in USB_FILES]:
            raise UsageError(f"a USB device's files are {', '.join(USB_FILES)}; got {unknown[0]!r}")

    @classmethod
    def parse(cls, text: str, files: tuple[str, ...] = ()) -> Self:
        """Read VENDOR[:PRODUCT[:SERIAL]]."""
        vendor, *rest = text.split(":", 2)
        product = _usb_id(rest[0]) if rest else None
        return cls(_usb_id(vendor), product, rest[1] if rest[1:] else None, files)


def _usb_match(entry: dict[str, Any]) -> UsbMatch:
    for key, value in entry.items():
        if value is None:
            raise InvalidValue("has no value; give one, or leave the key out to match any", key)
    return convert(UsbMatch, entry, HANDWRITTEN)


@dataclass(frozen=True)
class Member:
    """The files of a group that match `path`. A `container_path` that ends in / is a folder."""

    path: _Trimmed
    container_path: _Trimmed | None = None
    optional: bool = False

    def __post_init__(self) -> None:
        _check_path(self.path)
        if self.container_path is not None:
            _check_path(self.container_path)
            if glob.escape(self.path) != self.path and not self.container_path.endswith("/"):
                raise UsageError(
                    f"{self.path} can match several files, so its containerPath must be a folder: "
                    "end it with /"
                )

    def inside(self, path: str) -> str:
        """Where a container sees this match."""
        target = self.container_path or path
        return os.path.normpath(target + os.path.basename(path) if target[-1] == "/" else target)


@dataclass(frozen=True)
class Group:
    """Files that make one device. It is offered while every required member has a match."""

    name: _Trimmed
    members: tuple[Member, ...] = ()

    def __post_init__(self) -> None:
        if not _GROUP_NAME.fullmatch(self.name):
            raise UsageError(
                f"a group's name is up to 40 lower-case letters, digits and inner hyphens; "
                f"got {self.name!r}"
            )
        if all(member.optional for member in self.members):
            raise UsageError(f"the group {self.name} needs a member that is not optional")
        targets = [member.inside(member.path) for member in self.members]
        if twice := [target for target in targets if targets.count(target) > 1]:
            raise UsageError(f"the group {self.name} has two members at {twice[0]}")


@dataclass(frozen=True)
class HostResource:
    """Each file, USB device or group found is `count` devices; with `together`, all of them are."""

    name: _Trimmed
    paths: tuple[_Trimmed, ...] = ()
    usb: tuple[Annotated[UsbMatch, Via(dict, _usb_match)], ...] = ()
    count: int = 1
    permissions: _Trimmed = "rw"
    together: bool = False
    groups: tuple[Group, ...] = ()

    def __post_init__(self) -> None:
        if problem := resource_name_problem(self.name):
            raise UsageError(f"the resource name {self.name!r} is invalid: {problem}")
        if not (self.paths or self.usb or self.groups):
            raise UsageError(f"{self.name} needs at least one path or USB ID, or a group")
        for pattern in self.paths:
            _check_path(pattern)
        if len({group.name for group in self.groups}) < len(self.groups):
            raise UsageError(f"{self.name} has two groups of one name")
        if not 1 <= self.count <= MAX_COUNT:
            raise UsageError(
                f"the count must be from 1 to {MAX_COUNT}, as a kubelet drops a list of over "
                f"4 MiB; got {self.count}"
            )
        if not self.permissions or self.permissions.strip("rwm"):
            raise UsageError(f"permissions must be made of r, w and m, got {self.permissions!r}")


def _version(version: int) -> int:
    if version != 1:
        raise ValueError(f"this release reads version 1, not {version}")
    return version


@dataclass(frozen=True)
class _File:
    version: Annotated[int, Via(int, _version)] = 1
    resources: tuple[HostResource, ...] = ()

    def __post_init__(self) -> None:
        if not self.resources:
            raise InvalidValue("list at least one resource", "resources")
        first: dict[str, int] = {}
        for index, resource in enumerate(self.resources):
            if first.setdefault(resource.name, index) != index:
                problem = f"{resource.name} is listed twice; merge the two entries"
                raise InvalidValue(problem, "resources", index, "name")


def load_config(path: Path) -> list[HostResource]:
    """Read a YAML or JSON file of resources. Raises UsageError, naming the key at fault."""
    from kubeletkit.internal.documents import load_document

    return list(convert(_File, load_document(path), HANDWRITTEN, str(path)).resources)
