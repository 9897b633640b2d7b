"""Write a Kubernetes device plugin: subclass `DevicePlugin` and call `run()`."""

from kubeletkit.deviceplugin._plugin import DevicePlugin, run, serve
from kubeletkit.deviceplugin._serving import Options
from kubeletkit.deviceplugin._values import Allocation, Device
from kubeletkit.internal.hooks import HookError
from kubeletkit.internal.plugin_edits import DeviceNode, Mount

__all__ = [
    "Allocation",
    "Device",
    "DeviceNode",
    "DevicePlugin",
    "HookError",
    "Mount",
    "Options",
    "run",
    "serve",
]
