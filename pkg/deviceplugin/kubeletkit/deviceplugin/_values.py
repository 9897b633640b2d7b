"""What a plugin offers, and what it puts into a container. Mistakes are refused when made."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from kubeletkit.core import UsageError
from kubeletkit.internal.plugin_edits import DeviceNode, Mount

if TYPE_CHECKING:
    from kubeletkit.internal import cdi

T = TypeVar("T")

_set = object.__setattr__


@dataclass(frozen=True, slots=True)
class Device:
    """One unit of a resource, held by at most one pod at a time.

    Keep `id` the same across restarts and versions: the kubelet remembers it. `numa_nodes`
    lets the topology manager align the device with CPUs. `data` is yours, and never sent.
    """

    id: str
    _: KW_ONLY
    healthy: bool = True
    numa_nodes: Sequence[int] = ()
    data: Any = field(default=None, hash=False)

    def __post_init__(self) -> None:
        if not isinstance(self.id, str) or not self.id:
            raise UsageError(f"a device's ID must be text and not empty, got {self.id!r}")
        if isinstance(self.healthy, str):
            raise UsageError(f"healthy must be True or False, got {self.healthy!r}")
        _set(self, "numa_nodes", _each("numa_nodes", self.numa_nodes, int))
        if any(node < 0 for node in self.numa_nodes):
            raise UsageError(
                f"device {self.id!r} has a negative NUMA node; where sysfs says -1, give none"
            )


@dataclass(frozen=True, slots=True, kw_only=True)
class Allocation:
    """What one container gets along with its devices.

    `annotations` are for the container runtime. `cdi_devices` are names such as
    "example.com/widget=w0", which the runtime looks up in the node's CDI files.

    `mounts` and `device_nodes` also take the classes of `kubeletkit.dra`, and convert them. One
    that says more than the device plugin API can, such as a tmpfs mount, raises `UsageError`.
    """

    env: Mapping[str, str] = field(default_factory=dict)
    mounts: Sequence[Mount] = ()
    device_nodes: Sequence[DeviceNode] = ()
    annotations: Mapping[str, str] = field(default_factory=dict)
    cdi_devices: Sequence[str] = ()

    if TYPE_CHECKING:  # It takes more types than its fields hold.

        def __init__(
            self,
            *,
            env: Mapping[str, str] = ...,
            mounts: Sequence[Mount | cdi.Mount] = (),
            device_nodes: Sequence[DeviceNode | cdi.DeviceNode] = (),
            annotations: Mapping[str, str] = ...,
            cdi_devices: Sequence[str] = (),
        ) -> None: ...

    def __post_init__(self) -> None:
        for key, value in (*self.env.items(), *self.annotations.items()):
            if not isinstance(key, str) or not isinstance(value, str):
                raise UsageError(f"env and annotations hold text only, got {key!r}: {value!r}")
        for key, value in self.env.items():
            if not key or "=" in key or "\0" in key or "\0" in value:
                raise UsageError(f"no process can have the variable {key!r} set to {value!r}")
        if self.mounts:
            _set(self, "mounts", _convert("mounts", self.mounts, Mount))
        if self.device_nodes:
            _set(self, "device_nodes", _convert("device_nodes", self.device_nodes, DeviceNode))
        if self.cdi_devices:
            from kubeletkit.internal.cdi.names import parse_name

            _set(self, "cdi_devices", _each("cdi_devices", self.cdi_devices, str))
            for name in self.cdi_devices:
                parse_name(name)


def _each(what: str, items: Iterable[object], kind: type[T]) -> tuple[Any, ...]:
    if isinstance(items, Iterable) and not isinstance(items, str):
        items = tuple(items)
        if all(isinstance(item, kind) for item in items):
            return items
    raise UsageError(f"{what} must be a list of {kind.__name__}, got {items!r}")


def _convert(what: str, items: Iterable[object], kind: type[T]) -> tuple[T, ...]:
    if isinstance(items, list | tuple) and all(isinstance(item, kind) for item in items):
        return tuple(items)
    # Imported late, since most plugins never need it.
    from kubeletkit.internal.cdi import for_plugin

    return for_plugin(what, items, kind)
