"""The content of one CDI file, to and from JSON values.

Reading is as strict as a container runtime's: a file with an unknown key, or with a feature newer
than its `cdiVersion`, is refused whole.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Annotated, Any

from kubeletkit.internal.cdi import CdiError, ContainerEdits, DeviceNode, Hook, Mount
from kubeletkit.internal.cdi.names import check_device, check_kind
from kubeletkit.internal.convert import InvalidValue, Style, Via, camel, convert

_VERSIONS = ("0.3.0", "0.4.0", "0.5.0", "0.6.0", "0.7.0", "0.8.0", "1.0.0", "1.1.0")
_STYLE = Style(exact_keys=True, skip_null=True)


@dataclass(frozen=True)
class Spec:
    """The devices of one kind. `common` applies once, if any of them is used."""

    kind: str
    devices: Mapping[str, ContainerEdits]
    common: ContainerEdits = field(default_factory=ContainerEdits)

    def __post_init__(self) -> None:
        check_kind(self.kind)
        if not self.devices:
            raise CdiError("a CDI file must have at least one device")
        for name in self.devices:
            check_device(name)

    def to_json(self) -> dict[str, Any]:
        """The file's content, at the oldest version that can express it."""
        for name, edits in self.devices.items():
            if not edits:
                raise CdiError(f"the CDI device {name!r} has no edits, which runtimes refuse")
        document: dict[str, Any] = {
            "kind": self.kind,
            "devices": [
                {"name": name, "containerEdits": _write(edits)}
                for name, edits in self.devices.items()
            ],
        }
        if self.common:
            document["containerEdits"] = _write(self.common)
        return {"cdiVersion": _oldest_version(document)[0], **document}

    @classmethod
    def from_json(cls, document: Any) -> Spec:
        """Read a decoded file, or raise `CdiError`."""
        try:
            file = convert(_File, document, _STYLE)
        except InvalidValue as error:
            raise CdiError(str(error)) from None
        if (version := file.cdi_version) not in _VERSIONS:
            raise CdiError(f"cdiVersion must be one of {', '.join(_VERSIONS)}")
        devices: dict[str, ContainerEdits] = {}
        for device in file.devices:
            if device.name in devices:
                raise CdiError(f"the device {device.name!r} is defined twice")
            if not any(vars(device.container_edits).values()):
                raise CdiError(f"the device {device.name!r} has no edits")
            devices[device.name] = device.container_edits.applied()
        spec = cls(file.kind, devices, file.container_edits.applied())
        needed, feature = _oldest_version(document)
        if _VERSIONS.index(version) < _VERSIONS.index(needed):
            raise CdiError(f"cdiVersion must be at least {needed} for {feature}, not {version}")
        return spec


def _oldest_version(document: Mapping[str, Any]) -> tuple[str, str]:
    return max(_features(document), key=lambda feature: _VERSIONS.index(feature[0]))


def _features(document: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    yield "0.3.0", "any file"
    if "." in document["kind"].partition("/")[2]:
        yield "0.6.0", "a dot in the class"
    if any(device["name"][0].isdigit() for device in document["devices"]):
        yield "0.5.0", "a device name that begins with a digit"
    for part in (document, *document["devices"]):
        edits = part.get("containerEdits") or {}
        if part.get("annotations"):
            yield "0.6.0", "annotations"
        if any(mount.get("type") for mount in edits.get("mounts") or ()):
            yield "0.4.0", "a mount's type"
        if any(node.get("hostPath") for node in edits.get("deviceNodes") or ()):
            yield "0.5.0", "a device node's hostPath"
        for key, since in (
            ("additionalGids", "0.7.0"),
            ("intelRdt", "0.7.0"),
            ("netDevices", "1.1.0"),
        ):
            if edits.get(key):
                yield since, key


def _write(value: Any) -> Any:
    """The file's form of edits, or of any part of them."""
    if isinstance(value, Mapping):
        return [f"{name}={text}" for name, text in value.items()]
    if isinstance(value, tuple):
        return [_write(item) for item in value]
    if not is_dataclass(value):
        return value
    keys = {f.name: "hookName" if f.name == "name" else camel(f.name) for f in fields(value)}
    written = {key: _write(getattr(value, name)) for name, key in keys.items()}
    return {key: item for key, item in written.items() if item not in (None, [])}


def _environment(entries: list[str]) -> dict[str, str]:
    for entry in entries:
        if "=" not in entry:
            raise ValueError(f"the entry {entry!r} is not of the form NAME=value")
    return dict(entry.split("=", 1) for entry in entries)


def _edit(kind: type, **defaults: object) -> Via:
    """Reads a `kind`. To a runtime, an empty text is no value."""

    def read(entry: dict[str, Any]) -> Any:
        given = {key: value for key, value in entry.items() if value not in ("", None)}
        return convert(kind, defaults | given, _STYLE)

    return Via(dict, read)


_Environment = Annotated[Mapping[str, str], Via(list[str], _environment)]


@dataclass(frozen=True)
class _Hook:
    hook_name: str
    path: str
    args: Sequence[str] = ()
    env: _Environment = field(default_factory=dict)
    timeout: int | None = None


@dataclass(frozen=True)
class _Edits:
    env: _Environment = field(default_factory=dict)
    device_nodes: Sequence[Annotated[DeviceNode, _edit(DeviceNode)]] = ()
    mounts: Sequence[Annotated[Mount, _edit(Mount, options=[])]] = ()
    hooks: Sequence[Annotated[_Hook, _edit(_Hook)]] = ()
    additional_gids: Sequence[int] = ()
    # Valid in a file, and without effect here.
    intel_rdt: Any = None
    net_devices: Any = None

    def applied(self) -> ContainerEdits:
        hooks = [Hook(*vars(hook).values()) for hook in self.hooks]
        return ContainerEdits(self.env, self.device_nodes, self.mounts, hooks, self.additional_gids)


@dataclass(frozen=True)
class _Device:
    name: str
    annotations: Any = None
    container_edits: _Edits = _Edits()


@dataclass(frozen=True)
class _File:
    cdi_version: str
    kind: str
    devices: Sequence[_Device] = ()
    annotations: Any = None
    container_edits: _Edits = _Edits()
