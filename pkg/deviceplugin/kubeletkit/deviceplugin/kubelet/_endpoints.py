"""Which plugins are connected for each resource, and which of them gets the calls."""

import asyncio
from dataclasses import dataclass, field
from pathlib import Path

from kubeletkit.core import KubeletKitError
from kubeletkit.proto.deviceplugin.v1beta1 import api_pb2, api_pb2_grpc


@dataclass(eq=False)
class Endpoint:
    """One connection to one plugin."""

    resource: str
    path: Path
    stub: "api_pb2_grpc.DevicePluginAsyncStub"
    options: api_pb2.DevicePluginOptions
    stream: "asyncio.Task[None]" = field(init=False)
    stopped: bool = False

    def disconnect(self) -> None:
        self.stream.cancel()


class Endpoints:
    """Any number of plugins may serve a resource at once, as from Kubernetes 1.37."""

    def __init__(self) -> None:
        self._connected: dict[str, dict[Path, Endpoint]] = {}

    def add(self, endpoint: Endpoint) -> None:
        """Make `endpoint` the active one. Raises if its socket is connected already."""
        peers = self._connected.setdefault(endpoint.resource, {})
        if endpoint.path in peers:
            raise KubeletKitError(f"device plugin already connected: {endpoint.path}")
        peers[endpoint.path] = endpoint

    def remove(self, endpoint: Endpoint) -> None:
        """Forget an endpoint whose stream has ended. Its peers are not affected."""
        peers = self._connected[endpoint.resource]
        del peers[endpoint.path]
        if not peers:
            del self._connected[endpoint.resource]

    def find(self, resource: str, path: Path) -> Endpoint | None:
        return self._connected.get(resource, {}).get(path)

    def active(self, resource: str) -> Endpoint | None:
        """The newest endpoint that is still connected."""
        return next(reversed(self._connected.get(resource, {}).values()), None)
