"""gRPC over unix sockets, and both sides of the kubelet's plugin watcher protocol."""

from kubeletkit.internal.rpc.files import Change, DirectoryWatch, FileEvent
from kubeletkit.internal.rpc.registration import Registration
from kubeletkit.internal.rpc.sockets import (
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
from kubeletkit.internal.rpc.watcher import PluginHandler, PluginWatcher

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
