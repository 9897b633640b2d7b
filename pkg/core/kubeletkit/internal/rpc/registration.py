"""The plugin's side of the plugin watcher protocol."""

from collections.abc import Callable, Sequence
from pathlib import Path

import grpc

from kubeletkit.internal.rpc import Context
from kubeletkit.proto.pluginregistration.v1 import api_pb2, api_pb2_grpc


class Registration(api_pb2_grpc.RegistrationServicer):
    """Introduces a plugin to the kubelet that finds its socket in `plugins_registry`.

    Without an `endpoint`, the kubelet expects the plugin's own API on the same socket.
    `on_status` is called with None each time a kubelet accepts the plugin, and with the
    kubelet's reason each time one refuses it. The kubelet tries again by itself.
    """

    def __init__(
        self,
        plugin_type: str,
        name: str,
        versions: Sequence[str],
        *,
        endpoint: Path | None = None,
        on_status: Callable[[str | None], None] = lambda error: None,
    ) -> None:
        self._info = api_pb2.PluginInfo(
            type=plugin_type, name=name, endpoint=str(endpoint or ""), supported_versions=versions
        )
        self._on_status = on_status

    def add_to(self, server: grpc.aio.Server) -> None:
        api_pb2_grpc.add_RegistrationServicer_to_server(self, server)

    async def GetInfo(self, request: api_pb2.InfoRequest, context: Context) -> api_pb2.PluginInfo:
        return self._info

    async def NotifyRegistrationStatus(
        self, request: api_pb2.RegistrationStatus, context: Context
    ) -> api_pb2.RegistrationStatusResponse:
        self._on_status(None if request.plugin_registered else request.error or "no reason given")
        return api_pb2.RegistrationStatusResponse()
