"""A device plugin on the bare stubs, for testing nodes. It registers when told, and never again.

The library's plugins repair a lost registration, which would hide the faults we look for.
"""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path

import grpc

from kubeletkit.core import KubeletKitError
from kubeletkit.internal.rpc import Context, channel, serve
from kubeletkit.proto.deviceplugin.v1beta1 import api_pb2, api_pb2_grpc

Allocator = Callable[[Sequence[str]], api_pb2.ContainerAllocateResponse]


class BarePlugin(api_pb2_grpc.DevicePluginServicer):
    """`health` says for each device ID whether it is healthy. `log` hears of every call."""

    def __init__(
        self,
        resource: str,
        health: Mapping[str, bool],
        allocate: Allocator,
        *,
        options_error: str = "",
        log: Callable[[str], None] = lambda _line: None,
    ) -> None:
        self.resource = resource
        self.health = dict(health)
        self.allocate_error = ""
        self.listing = asyncio.Event()
        """Set once a kubelet has asked for the list."""
        self._allocate = allocate
        self._options_error = options_error
        self._log = log
        self._streams: set[asyncio.Queue[Mapping[str, bool]]] = set()

    def offer(self, health: Mapping[str, bool]) -> None:
        self.health = dict(health)
        for stream in self._streams:
            stream.put_nowait(self.health)

    @contextlib.asynccontextmanager
    async def serving(self, directory: Path) -> AsyncIterator[Path]:
        socket = directory / f"e2e-{secrets.token_hex(4)}.sock"
        async with serve(
            socket, lambda server: api_pb2_grpc.add_DevicePluginServicer_to_server(self, server)
        ):
            yield socket

    async def register(self, socket: Path) -> None:
        """Raises KubeletKitError with the kubelet's words if it refuses."""
        request = api_pb2.RegisterRequest(
            version="v1beta1", endpoint=socket.name, resource_name=self.resource
        )
        self.listing.clear()
        async with channel(socket.with_name("kubelet.sock")) as kubelet:
            stub = api_pb2_grpc.RegistrationStub(kubelet)
            try:
                await stub.Register(request, timeout=60, wait_for_ready=True)
            except grpc.aio.AioRpcError as error:
                raise KubeletKitError(error.details()) from None

    async def GetDevicePluginOptions(
        self, request: api_pb2.Empty, context: Context
    ) -> api_pb2.DevicePluginOptions:
        if self._options_error:
            await context.abort(grpc.StatusCode.UNKNOWN, self._options_error)
        return api_pb2.DevicePluginOptions()

    async def ListAndWatch(
        self, request: api_pb2.Empty, context: Context
    ) -> AsyncIterator[api_pb2.ListAndWatchResponse]:
        stream: asyncio.Queue[Mapping[str, bool]] = asyncio.Queue()
        stream.put_nowait(self.health)
        self._streams.add(stream)
        self._log("ListAndWatch opened")
        self.listing.set()
        try:
            while True:
                devices = [
                    api_pb2.Device(ID=id, health="Healthy" if healthy else "Unhealthy")
                    for id, healthy in (await stream.get()).items()
                ]
                yield api_pb2.ListAndWatchResponse(devices=devices)
        finally:
            self._streams.remove(stream)
            self._log("ListAndWatch closed")

    async def Allocate(
        self, request: api_pb2.AllocateRequest, context: Context
    ) -> api_pb2.AllocateResponse:
        wanted = [list(each.devices_ids) for each in request.container_requests]
        self._log(f"Allocate {wanted}")
        unusable = [id for ids in wanted for id in ids if not self.health.get(id)]
        if unusable or self.allocate_error:
            refusal = self.allocate_error or f"unknown or unhealthy devices: {unusable}"
            await context.abort(grpc.StatusCode.UNKNOWN, refusal)
        return api_pb2.AllocateResponse(container_responses=map(self._allocate, wanted))

    async def GetPreferredAllocation(
        self, request: api_pb2.PreferredAllocationRequest, context: Context
    ) -> api_pb2.PreferredAllocationResponse:
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "not offered in the options")

    async def PreStartContainer(
        self, request: api_pb2.PreStartContainerRequest, context: Context
    ) -> api_pb2.PreStartContainerResponse:
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "not offered in the options")
