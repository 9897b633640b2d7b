"""CDI names: `vendor/class=device`, where `vendor/class` is the kind."""

import re
from typing import NamedTuple

from kubeletkit.internal.cdi import CdiError

_KIND_PART = re.compile(r"[A-Za-z]([\w.-]*[A-Za-z0-9])?", re.ASCII)
_DEVICE = re.compile(r"[A-Za-z0-9]([\w.:-]*[A-Za-z0-9])?", re.ASCII)


class QualifiedName(NamedTuple):
    kind: str
    device: str


def parse_name(name: str) -> QualifiedName:
    """Split a fully qualified name, or raise `CdiError`."""
    kind, equals, device = name.partition("=")
    if not equals:
        raise CdiError(f"the CDI name {name!r} is not of the form vendor/class=device")
    check_kind(kind)
    check_device(device)
    return QualifiedName(kind, device)


def check_kind(kind: str) -> None:
    vendor, _, class_ = kind.partition("/")
    for part, limit in ((vendor, 253), (class_, 63)):
        if len(part) > limit or not _KIND_PART.fullmatch(part):
            raise CdiError(
                f"the CDI kind {kind!r} is not vendor/class: each begins with a letter, ends with "
                "a letter or digit and may contain '_', '-' and '.', in at most 253 and 63 "
                "characters"
            )


def check_device(device: str) -> None:
    if not _DEVICE.fullmatch(device):
        raise CdiError(
            f"the CDI device name {device!r} must begin and end with a letter or digit, "
            "and may contain '_', '-', '.' and ':'"
        )
