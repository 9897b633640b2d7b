"""The kubelet's side of DRA: registered drivers, prepared claims and their devices' health."""

from kubeletkit.dra.kubelet._claim_info import ClaimRecord, PreparedDevice
from kubeletkit.dra.kubelet._manager import ClaimManager
from kubeletkit.dra.protocol import PLUGIN_TYPE

__all__ = ["PLUGIN_TYPE", "ClaimManager", "ClaimRecord", "PreparedDevice"]
