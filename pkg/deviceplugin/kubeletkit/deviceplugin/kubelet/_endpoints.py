"""The calls to a connected plugin, and which of a resource's plugins gets them."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import grpc

from kubeletkit.core import KubeletKitError
from kubeletkit.deviceplugin.kubelet._choice import Choice
from kubeletkit.internal.rpc import describe
from kubeletkit.internal.tasks import being_cancelled
from kubeletkit.proto.deviceplugin.v1beta1 import api_pb2, api_pb2_grpc

T = TypeVar("T")

_PRE_START_TIMEOUT = 30.0
_CLOSING = "rpc error: code = Canceled desc = grpc: the client connection is closing"
_UNREADABLE = "rpc error: code = Internal desc = grpc: failed to unmarshal the received message"


@dataclass(eq=False)
class Endpoint:
    """One connection to one plugin. A call that fails raises with the kubelet's words."""

    resource: str
    path: Path
    stub: "api_pb2_grpc.DevicePluginAsyncStub"
    options: api_pb2.DevicePluginOptions
    stream: "asyncio.Task[None]" = field(init=False)
    stopped: bool = False

    def disconnect(self) -> None:
        self.stream.cancel()

    async def preference(self, choice: Choice) -> Sequence[str]:
        if not (choice.is_open and self.options.get_preferred_allocation_available):
            return ()
        request = api_pb2.PreferredAllocationRequest()
        request.container_requests.add(
            available_deviceIDs=choice.offer(),
            must_include_deviceIDs=choice.taken,
            allocation_size=choice.count,
        )
        failed = "device plugin GetPreferredAllocation rpc failed with err: "
        reply = await _reply(self.stub.GetPreferredAllocation(request), failed)
        return reply.container_responses[0].deviceIDs if reply.container_responses else ()

    async def allocate(self, ids: Iterable[str]) -> api_pb2.ContainerAllocateResponse:
        request = api_pb2.AllocateRequest()
        request.container_requests.add(devices_ids=ids)
        reply = await _reply(self.stub.Allocate(request))
        if not reply.container_responses:
            raise KubeletKitError(f"no containers return in allocation response {reply}")
        return reply.container_responses[0]

    async def pre_start(self, ids: Iterable[str]) -> None:
        if not self.options.pre_start_required:
            return
        failed = "device plugin PreStartContainer rpc failed with err: "
        if self.stopped:
            raise KubeletKitError(f"{failed}endpoint {self.path} has been stopped")
        request = api_pb2.PreStartContainerRequest(devices_ids=ids)
        await _reply(self.stub.PreStartContainer(request, timeout=_PRE_START_TIMEOUT), failed)


async def _reply(call: Awaitable[T], prefix: str = "") -> T:
    try:
        reply = await call
    except grpc.aio.AioRpcError as error:
        raise KubeletKitError(prefix + describe(error)) from None
    except asyncio.CancelledError:
        # gRPC also raises this when the plugin's channel is closed under the call.
        if being_cancelled():
            raise
        raise KubeletKitError(prefix + _CLOSING) from None
    if reply is None:
        raise KubeletKitError(prefix + _UNREADABLE)
    return reply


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
