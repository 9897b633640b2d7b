"""The calls that a kubelet makes to a plugin for one container, with its words for failure."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from typing import TypeVar

import grpc

from kubeletkit.core import KubeletKitError
from kubeletkit.deviceplugin.kubelet._choice import Choice
from kubeletkit.deviceplugin.kubelet._endpoints import Endpoint
from kubeletkit.internal.rpc import describe
from kubeletkit.internal.tasks import being_cancelled
from kubeletkit.proto.deviceplugin.v1beta1 import api_pb2

T = TypeVar("T")

_PRE_START_TIMEOUT = 30.0
_CLOSING = "rpc error: code = Canceled desc = grpc: the client connection is closing"
_UNREADABLE = "rpc error: code = Internal desc = grpc: failed to unmarshal the received message"


async def preference(endpoint: Endpoint, choice: Choice) -> Sequence[str]:
    if not (choice.is_open and endpoint.options.get_preferred_allocation_available):
        return ()
    request = api_pb2.PreferredAllocationRequest()
    request.container_requests.add(
        available_deviceIDs=choice.offer(),
        must_include_deviceIDs=choice.taken,
        allocation_size=choice.count,
    )
    failed = "device plugin GetPreferredAllocation rpc failed with err: "
    reply = await _reply(endpoint.stub.GetPreferredAllocation(request), failed)
    return reply.container_responses[0].deviceIDs if reply.container_responses else ()


async def allocate(endpoint: Endpoint, ids: Iterable[str]) -> api_pb2.ContainerAllocateResponse:
    request = api_pb2.AllocateRequest()
    request.container_requests.add(devices_ids=ids)
    reply = await _reply(endpoint.stub.Allocate(request))
    if not reply.container_responses:
        raise KubeletKitError(f"no containers return in allocation response {reply}")
    return reply.container_responses[0]


async def pre_start(endpoint: Endpoint, ids: Iterable[str]) -> None:
    if not endpoint.options.pre_start_required:
        return
    failed = "device plugin PreStartContainer rpc failed with err: "
    if endpoint.stopped:
        raise KubeletKitError(f"{failed}endpoint {endpoint.path} has been stopped")
    request = api_pb2.PreStartContainerRequest(devices_ids=ids)
    await _reply(endpoint.stub.PreStartContainer(request, timeout=_PRE_START_TIMEOUT), failed)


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
