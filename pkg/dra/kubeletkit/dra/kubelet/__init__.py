"""The kubelet's side of DRA: registered drivers, prepared claims and their devices' health.

Enter a `ClaimManager`, and then `PluginWatcher(paths, {PLUGIN_TYPE: manager})`, which finds the
drivers. Pods and containers are their JSON.
"""

from kubeletkit.dra.kubelet._claim_info import ClaimRecord, PreparedDevice
from kubeletkit.dra.kubelet._manager import ClaimManager
from kubeletkit.dra.protocol import PLUGIN_TYPE
from kubeletkit.dra.rules import ClaimError
from kubeletkit.internal.rpc.watcher import PluginHandler, PluginWatcher
from kubeletkit.internal.store import CorruptCheckpoint

__all__ = [
    "PLUGIN_TYPE",
    "ClaimError",
    "ClaimManager",
    "ClaimRecord",
    "CorruptCheckpoint",
    "PluginHandler",
    "PluginWatcher",
    "PreparedDevice",
]
