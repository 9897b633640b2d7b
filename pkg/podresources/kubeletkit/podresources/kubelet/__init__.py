"""The kubelet's side of the pod resources API."""

from kubeletkit.podresources.kubelet._server import PodResourcesServer
from kubeletkit.podresources.kubelet._source import (
    ClaimDeviceRecord,
    ClaimRecord,
    DeviceRecord,
    MemoryRecord,
    MemorySource,
    Source,
)

__all__ = [
    "ClaimDeviceRecord",
    "ClaimRecord",
    "DeviceRecord",
    "MemoryRecord",
    "MemorySource",
    "PodResourcesServer",
    "Source",
]
