"""The kubelet's side of the device plugin API: the device manager.

A `DeviceManager` serves kubelet.sock. For plugins that register in `plugins_registry`, also enter
`PluginWatcher(paths, {PLUGIN_TYPE: manager})`. Pods and containers are their JSON.
"""

from kubeletkit.deviceplugin.kubelet._inventory import Counts, DeviceRecord
from kubeletkit.deviceplugin.kubelet._manager import DeviceManager
from kubeletkit.deviceplugin.kubelet._options import RunOptions
from kubeletkit.deviceplugin.protocol import PLUGIN_TYPE
from kubeletkit.internal.model.hints import Hint
from kubeletkit.internal.rpc.watcher import PluginHandler, PluginWatcher

__all__ = [
    "PLUGIN_TYPE",
    "Counts",
    "DeviceManager",
    "DeviceRecord",
    "Hint",
    "PluginHandler",
    "PluginWatcher",
    "RunOptions",
]
