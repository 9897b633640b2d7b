"""Older versions of `resource.k8s.io`, so that all code above the client knows only `v1`.

`v1beta2` has the fields of `v1`. In `v1beta1`, all of a device but its name is inside `basic`, and
what a request has inside `exactly` is on the request itself.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

from kubeletkit.internal.model import Json

GROUP = "resource.k8s.io"
VERSIONS = ("v1", "v1beta2", "v1beta1")

_PATH = re.compile(
    r"/apis/resource\.k8s\.io/v1/(?:namespaces/[^/]+/)?"
    r"(deviceclasses|resourceslices|resourceclaims|resourceclaimtemplates)(?:/|$)"
)


def resource_of(path: str) -> str | None:
    """The resource that a `v1` path names, if older versions have it too."""
    match = _PATH.match(path)
    return match[1] if match else None


def path_in(version: str, path: str) -> str:
    return path.replace("/v1/", f"/{version}/", 1)


def newest(group: Json) -> str | None:
    """The best of our versions that an `APIGroup` lists."""
    served = [each["version"] for each in group["versions"]]
    return next((version for version in VERSIONS if version in served), None)


def from_v1(version: str, resource: str, obj: Any) -> Any:
    """An object or a merge patch, as `version` has it."""
    return _convert(obj, version, resource, _FROM_V1 if version == "v1beta1" else {})


def to_v1(version: str, resource: str, obj: Any) -> Any:
    """An object or a list that was read in `version`, as `v1` has it."""
    return _convert(obj, "v1", resource, _TO_V1 if version == "v1beta1" else {})


def _nest_device(device: Json) -> Json:
    return {"name": device.get("name"), "basic": _without(device, "name")}


def _flatten_device(device: Json) -> Json:
    return _without(device, "basic") | (device.get("basic") or {})


def _nest_request(request: Json) -> Json:
    if alternatives := request.get("firstAvailable"):
        return {"name": request.get("name"), "firstAvailable": alternatives}
    return {"name": request.get("name"), "exactly": _without(request, "name")}


def _flatten_request(request: Json) -> Json:
    return _without(request, "exactly") | (request.get("exactly") or {})


_Changes = dict[str, Callable[[Json], Json]]
_FROM_V1: _Changes = {"devices": _nest_device, "requests": _flatten_request}
_TO_V1: _Changes = {"devices": _flatten_device, "requests": _nest_request}
_LISTS = {
    "resourceslices": ("spec", "devices"),
    "resourceclaims": ("spec", "devices", "requests"),
    "resourceclaimtemplates": ("spec", "spec", "devices", "requests"),
}


def _convert(obj: Any, version: str, resource: str, changes: _Changes) -> Any:
    if not isinstance(obj, dict):
        return obj
    if str(obj.get("apiVersion")).startswith(f"{GROUP}/"):
        obj = obj | {"apiVersion": f"{GROUP}/{version}"}
    if isinstance(items := obj.get("items"), list):
        return obj | {"items": [_convert(item, version, resource, changes) for item in items]}
    keys = _LISTS.get(resource)
    return _change_each(obj, keys, changes[keys[-1]]) if keys and changes else obj


def _change_each(value: Any, keys: Sequence[str], change: Callable[[Json], Json]) -> Any:
    """A copy with each object changed in the list at `keys`. Any other shape is left as it is."""
    if not keys and isinstance(value, list):
        return [change(each) if isinstance(each, dict) else each for each in value]
    if keys and isinstance(value, dict) and keys[0] in value:
        return value | {keys[0]: _change_each(value[keys[0]], keys[1:], change)}
    return value


def _without(obj: Json, key: str) -> Json:
    return {other: value for other, value in obj.items() if other != key}
