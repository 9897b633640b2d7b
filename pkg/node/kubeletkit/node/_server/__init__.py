"""The node's HTTPS port, where the API server sends `kubectl logs` and `kubectl exec`."""

from kubeletkit.node._server.https import serve

__all__ = ["serve"]
