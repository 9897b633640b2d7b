"""Which host files make up a resource, from flags or from a file."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from kubeletkit.core import UsageError
from kubeletkit.deviceplugin.protocol import resource_name_problem

if TYPE_CHECKING:
    from kubeletkit.internal.documents import Fields

MAX_COUNT = 100_000

_USB_ID = re.compile(r"(?:0x)?([0-9a-f]{4})")


@dataclass(frozen=True)
class UsbMatch:
    """USB devices with this vendor, and with this product and serial number where given."""

    vendor: str
    product: str | None = None
    serial: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read VENDOR[:PRODUCT[:SERIAL]]."""
        vendor, *rest = text.split(":", 2)
        return cls(_usb_id(vendor), *map(_usb_id, rest[:1]), *rest[1:])


@dataclass(frozen=True)
class HostResource:
    """Each file or USB device found is `count` devices; with `together`, all of them are."""

    name: str
    paths: tuple[str, ...] = ()
    usb: tuple[UsbMatch, ...] = ()
    count: int = 1
    permissions: str = "rw"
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


def load_config(path: Path) -> list[HostResource]:
    """Read a YAML or JSON file of resources. Raises UsageError, naming the key at fault."""
    from kubeletkit.internal.documents import Fields, load_document

    top = Fields(load_document(path), str(path))
    top.only(("version", "resources"))
    if (version := top.integer("version", 1)) != 1:
        raise top.error("version", f"this release reads version 1, not {version}")
    resources: dict[str, HostResource] = {}
    for index, entry in enumerate(top.sections("resources")):
        entry.only(("name", "paths", "usb", "count", "permissions", "together"))
        values = (
            entry.text("name").strip(),
            tuple(pattern.strip() for pattern in entry.texts("paths")),
            tuple(map(_usb_match, entry.sections("usb"))),
            entry.integer("count", 1),
            entry.text("permissions", "rw").strip(),
            entry.boolean("together", False),
        )
        try:
            resource = HostResource(*values)
        except UsageError as error:
            raise top.error(f"resources[{index}]", error) from error
        if resources.setdefault(resource.name, resource) is not resource:
            raise entry.error("name", f"{resource.name} is listed twice; merge the two entries")
    if not resources:
        raise top.error("resources", "list at least one resource")
    return list(resources.values())


def _usb_match(entry: "Fields") -> UsbMatch:
    entry.only(("vendor", "product", "serial"))
    for key in entry:
        if key not in entry:
            raise entry.error(key, "has no value; give one, or leave the key out to match any")
    return UsbMatch(
        entry.parsed("vendor", _usb_id),
        entry.parsed("product", _usb_id, None),
        entry.text("serial", None),
    )


def _usb_id(text: str) -> str:
    found = _USB_ID.fullmatch(text.strip().lower())
    if not found:
        raise UsageError(f"a USB ID is four hexadecimal digits, as lsusb prints it; got {text!r}")
    return found[1]
