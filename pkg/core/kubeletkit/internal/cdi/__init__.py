"""The Container Device Interface: named devices, and the edits they make to a container.

Here are the edits, whose every value is checked as it is made. `names` parses a device's name,
`spec` is the content of one CDI file, and `files` writes those and looks names up in them.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar

from kubeletkit.core import UsageError
from kubeletkit.internal import plugin_edits as plugin

T = TypeVar("T")

_HOOK_NAMES = (
    "prestart",
    "createRuntime",
    "createContainer",
    "startContainer",
    "poststart",
    "poststop",
)
_UINT32 = 2**32 - 1


class CdiError(UsageError):
    """A CDI name, edit or file is invalid, or a name belongs to no known device."""


@plugin.warn_of_two_paths("path", "host_path")
@dataclass(frozen=True)
class DeviceNode:
    """A device file at `path` in the container.

    The runtime takes whatever is left unset from `host_path`, which defaults to `path`. Give it
    by name: a `kubeletkit.deviceplugin.DeviceNode` takes its paths in the other order, so two
    positional ones draw a warning.

    `permissions` is made of r (read), w (write) and m (mknod), or is "none" for a file that the
    container can see but not open. Only runtimes with a recent CDI library read "none".
    """

    path: str
    host_path: str | None = None
    type: str | None = None
    major: int | None = None
    minor: int | None = None
    permissions: str = "rwm"
    file_mode: int | None = None
    uid: int | None = None
    gid: int | None = None

    def __post_init__(self) -> None:
        _set(self, "path", _absolute("a device node's path", self.path))
        if self.host_path is not None:
            _set(self, "host_path", _absolute("a device node's host path", self.host_path))
        if self.type not in (None, "b", "c", "u", "p"):
            raise CdiError(f"a device node's type must be b, c, u or p, not {self.type!r}")
        # Empty permissions are refused because a runtime reads them as "rwm".
        if not re.fullmatch("[rwm]+|none", _text("a device node's permissions", self.permissions)):
            raise CdiError(
                "a device node's permissions must be made of r, w and m, or be 'none' for no "
                f"access, not {self.permissions!r}"
            )
        for name in ("major", "minor", "file_mode", "uid", "gid"):
            if (value := getattr(self, name)) is not None:
                _number(f"a device node's {name}", value)

    @property
    def access(self) -> str:
        """The letters for the device cgroup's rule, each once. Empty for "none"."""
        return "".join(letter for letter in "rwm" if letter in self.permissions)


@dataclass(frozen=True)
class Mount:
    """`host_path` mounted at `container_path`: a read-only bind mount, unless `options` differ.

    A `kubeletkit.deviceplugin.Mount`, by contrast, is writable by default.
    """

    host_path: str
    container_path: str
    options: Sequence[str] = ("rbind", "ro")
    type: str | None = None

    def __post_init__(self) -> None:
        if self.type is None:
            _set(self, "host_path", _absolute("a mount's host path", self.host_path))
        else:
            # The source of a file system such as tmpfs is a word, not a path.
            _text("a mount's type", self.type)
            _set(self, "host_path", _text("a mount's host path", _unwrap(self.host_path)))
        _set(self, "container_path", _absolute("a mount's container path", self.container_path))
        _set(self, "options", _texts("a mount's options", self.options))


@dataclass(frozen=True)
class Hook:
    """A program that the runtime runs at the point `name` of the container's life."""

    name: str
    path: str
    args: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    timeout: int | None = None

    def __post_init__(self) -> None:
        if self.name not in _HOOK_NAMES:
            raise CdiError(
                f"a hook's name must be one of {', '.join(_HOOK_NAMES)}, not {self.name!r}"
            )
        _set(self, "path", _absolute("a hook's path", self.path))
        _set(self, "args", _texts("a hook's arguments", self.args))
        _set(self, "env", _environment(self.env))
        if self.timeout is not None:
            _number("a hook's timeout", self.timeout)


@dataclass(frozen=True)
class ContainerEdits:
    """Variables, device files, mounts, hooks and groups to add to a container.

    `device_nodes` and `mounts` also take, and convert, those of `kubeletkit.deviceplugin`.
    In `a + b`, `b` wins where both set one variable or one path. Empty edits are false.
    """

    env: Mapping[str, str] = field(default_factory=dict)
    device_nodes: Sequence[DeviceNode] = ()
    mounts: Sequence[Mount] = ()
    hooks: Sequence[Hook] = ()
    additional_gids: Sequence[int] = ()

    if TYPE_CHECKING:  # It takes more types than its fields hold.

        def __init__(
            self,
            env: Mapping[str, str] = ...,
            device_nodes: Sequence[DeviceNode | plugin.DeviceNode] = (),
            mounts: Sequence[Mount | plugin.Mount] = (),
            hooks: Sequence[Hook] = (),
            additional_gids: Sequence[int] = (),
        ) -> None: ...

    def __post_init__(self) -> None:
        _set(self, "env", _environment(self.env))
        _set(
            self, "device_nodes", _each("device_nodes", self.device_nodes, DeviceNode, _from_plugin)
        )
        _set(self, "mounts", _each("mounts", self.mounts, Mount, _from_plugin))
        _set(self, "hooks", _each("hooks", self.hooks, Hook))
        _set(self, "additional_gids", _each("additional_gids", self.additional_gids, int))
        for gid in self.additional_gids:
            _number("a group ID", gid)

    def __bool__(self) -> bool:
        return any((self.env, self.device_nodes, self.mounts, self.hooks, self.additional_gids))

    def __add__(self, other: ContainerEdits) -> ContainerEdits:
        return ContainerEdits.merge((self, other))

    @staticmethod
    def merge(edits: Iterable[ContainerEdits]) -> ContainerEdits:
        """Add up `edits` in one pass."""
        parts = list(edits)
        return ContainerEdits(
            env={name: value for part in parts for name, value in part.env.items()},
            device_nodes=list({n.path: n for part in parts for n in part.device_nodes}.values()),
            mounts=list({m.container_path: m for part in parts for m in part.mounts}.values()),
            hooks=[hook for part in parts for hook in part.hooks],
            additional_gids=list(dict.fromkeys(g for part in parts for g in part.additional_gids)),
        )


def for_plugin(what: str, values: object, kind: type[T]) -> tuple[T, ...]:
    """A plugin's mounts or device nodes, from a list that may hold a driver's too."""
    return _each(what, values, kind, _to_plugin)


def _to_plugin(edit: object) -> object:
    if isinstance(edit, DeviceNode):
        if {edit.type, edit.major, edit.minor, edit.file_mode, edit.uid, edit.gid} == {None}:
            host = edit.host_path or edit.path
            return plugin.DeviceNode(host, container_path=edit.path, permissions=edit.permissions)
    elif isinstance(edit, Mount):
        options = set(edit.options) - {"rprivate"}
        if edit.type in (None, "bind") and options in ({"rbind"}, {"rbind", "rw"}, {"rbind", "ro"}):
            return plugin.Mount(edit.host_path, edit.container_path, read_only="ro" in options)
    else:
        return edit
    raise CdiError(
        f"a device plugin cannot send kubeletkit.dra.{edit!r}: its API has only paths, permissions "
        "and rbind mounts that are ro or rw. Put it in a CDI file, and name that in cdi_devices"
    )


def _from_plugin(edit: object) -> object:
    if isinstance(edit, plugin.DeviceNode):
        path, host = str(edit.container_path), str(edit.host_path)
        # Naming the host's path raises the file's cdiVersion, so it is left out where possible.
        source = None if host == path else host
        return DeviceNode(path, host_path=source, permissions=edit.permissions)
    if isinstance(edit, plugin.Mount):
        options = "rbind", "ro" if edit.read_only else "rw"
        return Mount(str(edit.host_path), str(edit.container_path), options)
    return edit


def _set(frozen: object, name: str, value: object) -> None:
    object.__setattr__(frozen, name, value)


def _unwrap(path: object) -> object:
    return os.fspath(path) if isinstance(path, os.PathLike) else path


def _text(what: str, value: object) -> str:
    if not isinstance(value, str):
        raise CdiError(f"{what} must be a string, not {type(value).__name__}")
    if "\0" in value:
        raise CdiError(f"{what} must not contain a NUL character")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise CdiError(f"{what} must be valid Unicode, not {value!r}") from None
    return value


def _absolute(what: str, value: object) -> str:
    path = _text(what, _unwrap(value))
    if not path.startswith("/"):
        raise CdiError(f"{what} must be absolute, not {path!r}")
    return path


def _number(what: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not 0 <= value <= _UINT32:
        raise CdiError(f"{what} must be a whole number from 0 to {_UINT32}")


def _each(
    what: str, values: object, kind: type[T], convert: Callable[[object], object] | None = None
) -> tuple[T, ...]:
    name = kind.__name__ + (" (of kubeletkit.deviceplugin or kubeletkit.dra)" if convert else "")
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise CdiError(f"{what} must be a list of {name}, not {type(values).__name__}")
    items: tuple[Any, ...] = tuple(map(convert, values) if convert else values)
    for item in items:
        if not isinstance(item, kind):
            problem = f"must hold only {kind.__name__}, not {type(item).__name__}"
            raise CdiError(f"{what} {problem}: give a list of {name}")
    return items


def _texts(what: str, values: object) -> tuple[str, ...]:
    return tuple(_text(what, value) for value in _each(what, values, str))


def _environment(env: object) -> Mapping[str, str]:
    if not isinstance(env, Mapping):
        raise CdiError(f"env must map names to values, not be a {type(env).__name__}")
    for name, value in env.items():
        if not _text("a variable's name", name) or "=" in name:
            raise CdiError(f"a variable's name must not be empty or contain '=': {name!r}")
        _text(f"the value of the variable {name!r}", value)
    return MappingProxyType(dict(env))
