"""The kubelet's side of the pod resources API."""

from kubeletkit.podresources.kubelet._server import PodResourcesServer
from kubeletkit.podresources.kubelet._source import Source

__all__ = ["PodResourcesServer", "Source"]
