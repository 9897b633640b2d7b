"""The container manager and its resource managers, as in the kubelet's `cm` package."""

from kubeletkit.node._cm.manager import ContainerManager

__all__ = ["ContainerManager"]
