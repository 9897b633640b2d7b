"""The Kubernetes API as JSON over asyncio."""

from kubeletkit.core._kube._client import Client, connect, url
from kubeletkit.core._kube._credentials import Credentials
from kubeletkit.core._kube._errors import ApiError, Unreachable
from kubeletkit.core._kube._events import Events
from kubeletkit.core._kube._informer import Informer
from kubeletkit.core._kube._json import as_json, parse_timestamp, timestamp
from kubeletkit.core._kube._shape import expected_shape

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
    "parse_timestamp",
    "timestamp",
    "url",
]
