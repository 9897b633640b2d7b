"""What the server needs to know, and the node supplies."""

from collections.abc import Collection, Iterable, Sequence
from typing import Protocol, runtime_checkable

from kubeletkit.internal.model import Json


class DeviceRecord(Protocol):
    """A plugin's device. `kubeletkit.deviceplugin.kubelet.DeviceRecord` is one."""

    @property
    def resource(self) -> str: ...
    @property
    def id(self) -> str: ...
    @property
    def numa_nodes(self) -> Sequence[int] | None:
        """None if the plugin set no topology; empty if it set one without nodes."""


class MemoryRecord(Protocol):
    """A block of `size` bytes of `memory` or `hugepages-<size>`. `podresources.Memory` is one."""

    @property
    def type(self) -> str: ...
    @property
    def size(self) -> int: ...
    @property
    def numa_nodes(self) -> Collection[int]: ...


class ClaimDeviceRecord(Protocol):
    """A prepared DRA device. `kubeletkit.dra.kubelet.PreparedDevice` is one."""

    @property
    def driver(self) -> str: ...
    @property
    def pool(self) -> str: ...
    @property
    def device(self) -> str: ...
    @property
    def share_id(self) -> str | None: ...
    @property
    def cdi_devices(self) -> Sequence[str]: ...


class ClaimRecord(Protocol):
    """A ResourceClaim on the node. `kubeletkit.dra.kubelet.ClaimRecord` is one."""

    @property
    def name(self) -> str: ...
    @property
    def namespace(self) -> str: ...
    @property
    def devices(self) -> Sequence[ClaimDeviceRecord]: ...


class Source(Protocol):
    """What the node has allocated. A reply is built without yielding, so it shows one moment."""

    def pods(self) -> Iterable[Json]:
        """Every pod that the node knows, finished and rejected ones too."""

    def active_pods(self) -> Iterable[Json]:
        """The admitted pods that have not finished."""

    def devices(self, pod: Json, container: Json) -> Iterable[DeviceRecord]:
        """The devices that plugins have given the container."""

    def cpus(self, pod: Json, container: Json) -> Collection[int]:
        """The container's exclusive CPUs: none if it runs on the shared pool."""

    def claims(self, pod: Json, container: Json) -> Iterable[ClaimRecord]:
        """The claims that the container names: none until the node has a record of each."""

    def allocatable_devices(self) -> Iterable[DeviceRecord]:
        """The healthy devices of connected plugins, in use or not."""

    def allocatable_cpus(self) -> Collection[int]:
        """The CPUs that can be handed out exclusively, in use or not."""


@runtime_checkable
class MemorySource(Protocol):
    """What a `Source` also has if its node pins memory. Without these, replies list no memory."""

    def memory(self, pod: Json, container: Json) -> Iterable[MemoryRecord]:
        """The container's pinned blocks, one for each type."""

    def allocatable_memory(self) -> Iterable[MemoryRecord]:
        """One block for each NUMA node and type, in use or not. Empty ones are not served."""
