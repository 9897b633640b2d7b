"""The life of a pod on this node, from admission to removal."""

from kubeletkit.node._pods._pods import Pods
from kubeletkit.node._pods._services import Services, Wakeups

__all__ = ["Pods", "Services", "Wakeups"]
