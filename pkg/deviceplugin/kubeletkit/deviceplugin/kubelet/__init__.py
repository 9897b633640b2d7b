"""The kubelet's side of the device plugin API: the device manager."""

from kubeletkit.deviceplugin.kubelet._inventory import Counts, DeviceRecord
from kubeletkit.deviceplugin.kubelet._manager import DeviceManager
from kubeletkit.deviceplugin.kubelet._options import RunOptions

__all__ = ["Counts", "DeviceManager", "DeviceRecord", "RunOptions"]
