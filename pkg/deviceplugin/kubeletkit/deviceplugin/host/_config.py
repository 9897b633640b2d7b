"""Which host files make up a resource, from flags or from a file."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from kubeletkit.core import UsageError
from kubeletkit.deviceplugin.protocol import resource_name_problem
from kubeletkit.internal.convert import HANDWRITTEN, InvalidValue, Via, convert

MAX_COUNT = 100_000

_USB_ID = re.compile(r"(?:0x)?([0-9a-f]{4})")


def _usb_id(text: str) -> str:
    found = _USB_ID.fullmatch(text.strip().lower())
    if not found:
        raise UsageError(f"a USB ID is four hexadecimal digits, as lsusb prints it; got {text!r}")
    return found[1]


_UsbId = Annotated[str, Via(str, _usb_id)]
_Trimmed = Annotated[str, Via(str, str.strip)]


@dataclass(frozen=True)
class UsbMatch:
    """USB devices with this vendor, and with this product and serial number where given."""

    vendor: _UsbId
    product: _UsbId | None = None
    serial: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read VENDOR[:PRODUCT[:SERIAL]]."""
        vendor, *rest = text.split(":", 2)
        return cls(_usb_id(vendor), *map(_usb_id, rest[:1]), *rest[1:])


def _usb_match(entry: dict[str, Any]) -> UsbMatch:
    for key, value in entry.items():
        if value is None:
            raise InvalidValue("has no value; give one, or leave the key out to match any", key)
    return convert(UsbMatch, entry, HANDWRITTEN)


@dataclass(frozen=True)
class HostResource:
    """Each file or USB device found is `count` devices; with `together`, all of them are."""

    name: _Trimmed
    paths: tuple[_Trimmed, ...] = ()
    usb: tuple[Annotated[UsbMatch, Via(dict, _usb_match)], ...] = ()
    count: int = 1
    permissions: _Trimmed = "rw"
    together: bool = False

    def __post_init__(self) -> None:
        if problem := resource_name_problem(self.name):
            raise UsageError(f"the resource name {self.name!r} is invalid: {problem}")
        if not self.paths and not self.usb:
            raise UsageError(f"{self.name} needs at least one path or USB ID")
        for pattern in self.paths:
            if not pattern.startswith("/") or not pattern.isprintable():
                raise UsageError(f"the path {pattern!r} must be absolute and printable")
            if "**" in pattern:
                raise UsageError(f"the path {pattern!r} has **: write a * for each level")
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
