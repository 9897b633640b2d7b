"""The kubelet's side of in-place resize: allocation, actuation and `/allocatedPods`."""

from kubeletkit.resize.kubelet._endpoint import allocated_pods_routes
from kubeletkit.resize.kubelet._host import Host
from kubeletkit.resize.kubelet._resizer import Resizer

__all__ = ["Host", "Resizer", "allocated_pods_routes"]
