"""The content of one CDI file, to and from JSON values.

Reading is as strict as a container runtime's: a file with an unknown key, or with a feature newer
than its `cdiVersion`, is refused whole.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from kubeletkit.internal.cdi.edits import (
    CdiError,
    ContainerEdits,
    DeviceNode,
    Hook,
    Mount,
)
from kubeletkit.internal.cdi.names import check_device, check_kind

_VERSIONS = ("0.3.0", "0.4.0", "0.5.0", "0.6.0", "0.7.0", "0.8.0", "1.0.0", "1.1.0")

# Key in the file -> attribute of the value.
_NODE = {
    "path": "path",
    "hostPath": "host_path",
    "type": "type",
    "major": "major",
    "minor": "minor",
    "permissions": "permissions",
    "fileMode": "file_mode",
    "uid": "uid",
    "gid": "gid",
}
_MOUNT = {
    "hostPath": "host_path",
    "containerPath": "container_path",
    "options": "options",
    "type": "type",
}
_HOOK = {
    "hookName": "name",
    "path": "path",
    "args": "args",
    "env": "env",
    "timeout": "timeout",
}

# Valid in a file, and without effect here.
_NOT_APPLIED = ("intelRdt", "netDevices")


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
                {"name": name, "containerEdits": _write_edits(edits)}
                for name, edits in self.devices.items()
            ],
        }
        if self.common:
            document["containerEdits"] = _write_edits(self.common)
        return {"cdiVersion": _oldest_version(document)[0], **document}

    @classmethod
    def from_json(cls, value: object) -> Spec:
        """Read a decoded file, or raise `CdiError`."""
        keys = ("cdiVersion", "kind", "devices", "annotations", "containerEdits")
        document = _object("the file", value, keys)
        version = document.get("cdiVersion")
        if version not in _VERSIONS:
            raise CdiError(f"cdiVersion must be one of {', '.join(_VERSIONS)}")
        devices: dict[str, ContainerEdits] = {}
        for entry in _list("devices", document.get("devices")):
            device = _object("a device", entry, ("name", "annotations", "containerEdits"))
            name = _string("a device's name", device.get("name"))
            if name in devices:
                raise CdiError(f"the device {name!r} is defined twice")
            edits = device.get("containerEdits", {})
            devices[name] = _read_edits(edits)
            if not any(edits.values()):
                raise CdiError(f"the device {name!r} has no edits")
        common = _read_edits(document.get("containerEdits", {}))
        spec = cls(_string("kind", document.get("kind")), devices, common)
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


def _write_edits(edits: ContainerEdits) -> dict[str, Any]:
    written = {
        "env": _plain(edits.env),
        "deviceNodes": [_write(node, _NODE) for node in edits.device_nodes],
        "mounts": [_write(mount, _MOUNT) for mount in edits.mounts],
        "hooks": [_write(hook, _HOOK) for hook in edits.hooks],
        "additionalGids": list(edits.additional_gids),
    }
    return {key: value for key, value in written.items() if value}


def _write(value: object, keys: Mapping[str, str]) -> dict[str, Any]:
    written = {key: _plain(getattr(value, attribute)) for key, attribute in keys.items()}
    return {key: item for key, item in written.items() if item not in (None, [])}


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return [f"{name}={text}" for name, text in value.items()]
    return list(value) if isinstance(value, tuple) else value


def _read_edits(value: object) -> ContainerEdits:
    keys = ("env", "deviceNodes", "mounts", "hooks", "additionalGids", *_NOT_APPLIED)
    edits = _object("containerEdits", value, keys)

    def arguments(key: str, names: Mapping[str, str], *required: str) -> Iterator[dict[str, Any]]:
        for entry in _list(key, edits.get(key)):
            fields = _object(f"an entry of {key}", entry, tuple(names))
            for name in required:
                _string(f"{name} in {key}", fields.get(name))
            yield {names[name]: item for name, item in fields.items() if item != ""}

    return ContainerEdits(
        env=_read_env(edits.get("env")),
        device_nodes=[DeviceNode(**node) for node in arguments("deviceNodes", _NODE, "path")],
        mounts=[
            Mount(**{"options": (), **mount})
            for mount in arguments("mounts", _MOUNT, "hostPath", "containerPath")
        ],
        hooks=[
            Hook(**{**hook, "env": _read_env(hook.get("env"))})
            for hook in arguments("hooks", _HOOK, "hookName", "path")
        ],
        additional_gids=_list("additionalGids", edits.get("additionalGids")),
    )


def _read_env(value: object) -> dict[str, str]:
    env = {}
    for entry in _list("env", value):
        name, equals, text = _string("an entry of env", entry).partition("=")
        if not equals:
            raise CdiError(f"the env entry {entry!r} is not of the form NAME=value")
        env[name] = text
    return env


def _object(what: str, value: object, keys: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise CdiError(f"{what} must be an object")
    for key in value:
        if key not in keys:
            raise CdiError(f"{what} has the unknown key {key!r}; known are {', '.join(keys)}")
    return {key: item for key, item in value.items() if item is not None}


def _list(what: str, value: object) -> list[Any]:
    if value is None:
        return []
    if not isinstance(value, list):
        raise CdiError(f"{what} must be a list")
    return value


def _string(what: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        raise CdiError(f"{what} must be a string that is not empty")
    return value
