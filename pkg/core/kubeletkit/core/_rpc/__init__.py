"""gRPC over unix sockets, and both sides of the kubelet's plugin watcher protocol."""

from kubeletkit.core._rpc._files import Change, DirectoryWatch, FileEvent
from kubeletkit.core._rpc._registration import Registration
from kubeletkit.core._rpc._sockets import (
    MAX_MESSAGE,
    MAX_SOCKET_PATH,
    Context,
    Listener,
    SocketId,
    blocking_channel,
    channel,
    check_socket_path,
    describe,
    serve,
    socket_id,
)
from kubeletkit.core._rpc._watcher import PluginHandler, PluginWatcher

__all__ = [
    "MAX_MESSAGE",
    "MAX_SOCKET_PATH",
    "Change",
    "Context",
    "DirectoryWatch",
    "FileEvent",
    "Listener",
    "PluginHandler",
    "PluginWatcher",
    "Registration",
    "SocketId",
    "blocking_channel",
    "channel",
    "check_socket_path",
    "describe",
    "serve",
    "socket_id",
]
