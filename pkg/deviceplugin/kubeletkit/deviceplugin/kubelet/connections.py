"""Accepts plugins on kubelet.sock or from the plugin watcher, and follows their device lists."""

import asyncio
import contextlib
import json
import logging
import os
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path

import grpc

from kubeletkit.core import KubeletKitError, KubeletPaths
from kubeletkit.deviceplugin.kubelet._endpoints import Endpoint, Endpoints
from kubeletkit.deviceplugin.protocol import VERSION, resource_name_problem
from kubeletkit.internal.metrics import Counter
from kubeletkit.internal.rpc import Context, channel, describe, serve, socket_id
from kubeletkit.internal.tasks import Tasks
from kubeletkit.proto.deviceplugin.v1beta1 import api_pb2, api_pb2_grpc

_log = logging.getLogger(__name__)

DIAL_TIMEOUT = 10.0


class Connections(api_pb2_grpc.RegistrationServicer):
    """`on_list` gets every list from every plugin. `on_gone` gets a resource's last to leave."""

    def __init__(
        self,
        paths: KubeletPaths,
        *,
        on_list: Callable[[str, Sequence[api_pb2.Device]], None],
        on_gone: Callable[[Endpoint], None],
    ) -> None:
        self.endpoints = Endpoints()
        self.registrations = Counter(
            "kubelet_device_plugin_registration_total",
            "Calls of Register on kubelet.sock, refused ones included.",
            "resource_name",
        )
        self._paths = paths
        self._on_list = on_list
        self._on_gone = on_gone
        self._tasks = Tasks()
        self._open = False

    @contextlib.asynccontextmanager
    async def listen(self) -> AsyncIterator[None]:
        # Plugins take the loss of their socket as the sign to register again.
        for path in self._paths.device_plugins.iterdir():
            if socket_id(path):
                path.unlink(missing_ok=True)
        async with (
            self._tasks,
            serve(
                self._paths.kubelet_socket,
                lambda server: api_pb2_grpc.add_RegistrationServicer_to_server(self, server),
                grace=0.05,
            ),
        ):
            self._open = True
            try:
                yield
            finally:
                self._open = False

    async def Register(self, request: api_pb2.RegisterRequest, context: Context) -> api_pb2.Empty:
        self.registrations.add(request.resource_name)
        try:
            if request.version != VERSION:
                raise KubeletKitError(
                    f"requested API version {_quoted(request.version)} is not supported by "
                    f'kubelet. Supported version is ["{VERSION}"]'
                )
            check_resource_name(request.resource_name)
            path = os.path.normpath(f"{self._paths.device_plugins}/{request.endpoint}")
            await self.connect(request.resource_name, Path(path))
        except KubeletKitError as error:
            _log.warning("refused a device plugin for %r: %s", request.resource_name, error)
            await context.abort(grpc.StatusCode.UNKNOWN, str(error))
        return api_pb2.Empty()

    async def connect(self, resource: str, path: Path) -> None:
        """Dial a plugin and start following its list. Raises with the kubelet's words."""
        async with contextlib.AsyncExitStack() as stack:
            try:
                connection = await stack.enter_async_context(channel(path))
                async with asyncio.timeout(DIAL_TIMEOUT):
                    await connection.channel_ready()
            except (TimeoutError, KubeletKitError) as error:
                cause = str(error) or "context deadline exceeded"
                raise KubeletKitError(f"failed to dial device plugin: {cause}") from None
            stub = api_pb2_grpc.DevicePluginStub(connection)
            try:
                options = await stub.GetDevicePluginOptions(api_pb2.Empty())
            except grpc.aio.AioRpcError as error:
                raise KubeletKitError(
                    f"failed to get device plugin options: {describe(error)}"
                ) from None
            if not self._open:
                raise KubeletKitError("the kubelet is stopping")
            endpoint = Endpoint(resource, path, stub, options or api_pb2.DevicePluginOptions())
            self.endpoints.add(endpoint)
            endpoint.stream = self._tasks.spawn(self._follow(endpoint, stack.pop_all()))
        _log.info("device plugin for %s connected at %s", resource, path)
        # A task cancelled before its first step would never clean up.
        await asyncio.sleep(0)

    async def disconnect(self, resource: str, path: Path) -> None:
        if endpoint := self.endpoints.find(resource, path):
            endpoint.disconnect()
            await asyncio.wait([endpoint.stream])

    async def _follow(self, endpoint: Endpoint, connection: contextlib.AsyncExitStack) -> None:
        resource, cause = endpoint.resource, "the stream ended"
        async with connection:
            try:
                async for reply in endpoint.stub.ListAndWatch(api_pb2.Empty()):
                    if reply is None:  # gRPC's result for bytes that it cannot parse
                        break
                    self._on_list(resource, reply.devices)
            except grpc.aio.AioRpcError as error:
                cause = describe(error)
            finally:
                endpoint.stopped = True
                self.endpoints.remove(endpoint)
                if self._open:
                    _log.info("device plugin for %s left %s: %s", resource, endpoint.path, cause)
                    if self.endpoints.active(resource) is None:
                        self._on_gone(endpoint)


def check_resource_name(resource: str) -> None:
    if resource_name_problem(resource):
        raise KubeletKitError(f"the ResourceName {_quoted(resource)} is invalid")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
