"""A device plugin's `Mount` and `DeviceNode`, which `kubeletkit.deviceplugin` exports.

A DRA driver has classes of the same names, in `cdi`. Each side accepts the other's, so these live
where `cdi` can import them. They import little, since every plugin loads them.
"""

import functools
import os
import warnings
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeVar

from kubeletkit.core import StrPath, UsageError

T = TypeVar("T")


def warn_of_two_paths(first: str, second: str) -> Callable[[type[T]], type[T]]:
    """Makes a `DeviceNode` class warn of two positional paths, whose order the two disagree on."""

    def decorate(kind: Any) -> Any:
        init = kind.__init__

        @functools.wraps(init)
        def checked(self: object, *args: object, **kwargs: object) -> None:
            init(self, *args, **kwargs)
            if len(args) > 1 and args[1] and str(args[0]) != str(args[1]):
                warnings.warn(
                    "DeviceNode(a, b) is host then container in kubeletkit.deviceplugin, and the "
                    f"reverse in kubeletkit.dra; this one means DeviceNode({first}=a, {second}=b), "
                    "so write that",
                    stacklevel=2,
                )

        kind.__init__ = checked
        return kind

    return decorate


@dataclass(frozen=True, slots=True)
class Mount:
    """A host file or directory in the container, by default at the same path.

    It is writable unless `read_only`, whereas a `kubeletkit.dra.Mount` is read-only by default.
    """

    host_path: StrPath
    container_path: StrPath = ""
    _: KW_ONLY
    read_only: bool = False

    def __post_init__(self) -> None:
        _check_paths(self)


@warn_of_two_paths("host_path", "container_path")
@dataclass(frozen=True, slots=True)
class DeviceNode:
    """A host device file in the container, by default at the same path.

    Give `container_path` by name: a `kubeletkit.dra.DeviceNode` takes its paths in the other order,
    so two positional ones draw a warning. `permissions` is made of r (read), w (write) and
    m (mknod).
    """

    host_path: StrPath
    container_path: StrPath = ""
    _: KW_ONLY
    permissions: str = "rw"

    def __post_init__(self) -> None:
        _check_paths(self)
        if not self.permissions or self.permissions.strip("rwm"):
            raise UsageError(f"permissions must be made of r, w and m, got {self.permissions!r}")


def _check_paths(entry: Mount | DeviceNode) -> None:
    for name in ("host_path", "container_path"):
        text = os.fspath(getattr(entry, name) or entry.host_path)
        if not text.startswith("/") or "\0" in text:
            raise UsageError(f"expected an absolute path, got {text!r}")
        object.__setattr__(entry, name, text)
