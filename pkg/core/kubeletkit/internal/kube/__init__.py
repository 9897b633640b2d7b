"""The Kubernetes API as JSON over asyncio."""

from kubeletkit.internal.kube.client import Client, connect, url
from kubeletkit.internal.kube.credentials import Credentials
from kubeletkit.internal.kube.errors import ApiError, Unreachable
from kubeletkit.internal.kube.events import Events
from kubeletkit.internal.kube.informer import Informer
from kubeletkit.internal.kube.json import as_json, timestamp
from kubeletkit.internal.kube.replies import expected_shape

__all__ = [
    "ApiError",
    "Client",
    "Credentials",
    "Events",
    "Informer",
    "Unreachable",
    "as_json",
    "connect",
    "expected_shape",
    "timestamp",
    "url",
]
