"""gRPC channels and servers on unix sockets.

`registration` and `watcher` are the two sides of the kubelet's plugin watcher protocol.
"""

import contextlib
import os
import stat
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import quote

import grpc

from kubeletkit.core import KubeletKitError, UsageError

MAX_MESSAGE = 4 * 1024 * 1024
"""The largest message that a kubelet accepts: gRPC's default."""

MAX_SOCKET_PATH = 107
"""The bytes that `sun_path` holds on Linux, less the terminator."""

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"


class SocketId(NamedTuple):
    """Tells a socket from a later one at the same path, which may reuse the inode number."""

    inode: int
    created: int


def socket_id(path: Path) -> SocketId | None:
    """Identify the socket at `path`, or return None if there is none."""
    try:
        found = path.stat()
    except OSError:
        return None
    return SocketId(found.st_ino, found.st_mtime_ns) if stat.S_ISSOCK(found.st_mode) else None


def check_socket_path(path: Path) -> None:
    """Raise UsageError if `path` is too long for a unix socket."""
    size = len(os.fsencode(path))
    if size > MAX_SOCKET_PATH:
        raise UsageError(
            f"the socket path {path} is {size} bytes long, and Linux allows {MAX_SOCKET_PATH}: "
            "use a shorter directory"
        )


def channel(path: Path | str, *, max_message: int = MAX_MESSAGE) -> grpc.aio.Channel:
    """Open a channel, which connects on first use. Close it, or use it with `async with`."""
    check_socket_path(Path(path))
    return grpc.aio.insecure_channel(_address(Path(path)), options=_options(max_message))


def blocking_channel(path: Path | str, *, max_message: int = MAX_MESSAGE) -> grpc.Channel:
    """Like `channel`, for code without an event loop."""
    check_socket_path(Path(path))
    return grpc.insecure_channel(_address(Path(path)), options=_options(max_message))


def describe(error: grpc.aio.AioRpcError) -> str:
    """Word a failed call as Go's gRPC does, so that messages match the kubelet's."""
    return f"rpc error: code = {code_name(error.code())} desc = {error.details() or ''}"


def code_name(code: grpc.StatusCode) -> str:
    return "Canceled" if code is grpc.StatusCode.CANCELLED else code.name.title().replace("_", "")


@dataclass(frozen=True)
class Listener:
    """A socket that this process serves."""

    path: Path
    id: SocketId | None

    @property
    def reachable(self) -> bool:
        """Whether the path still leads to this server."""
        return self.id is not None and socket_id(self.path) == self.id

    def unlink(self) -> None:
        """Remove the socket unless another has taken its place. Open connections stay."""
        if self.reachable:
            self.path.unlink(missing_ok=True)


@contextlib.asynccontextmanager
async def serve(
    path: Path,
    add_services: Callable[[grpc.aio.Server], object],
    *,
    max_message: int = MAX_MESSAGE,
    grace: float | None = None,
) -> AsyncIterator[Listener]:
    """Serve on `path`, creating its directory and replacing any socket already there.

    The socket accepts connections from the moment it appears. On exit it is removed if it is
    still this server's, and calls in flight get `grace` seconds to finish.
    """
    check_socket_path(path)
    # gRPC unlinks the path it bound when it stops, even if that is now a successor's socket.
    # So it binds a throwaway name, which plugin watchers skip for its dot.
    room = MAX_SOCKET_PATH - len(os.fsencode(path.parent)) - len("/.")
    scratch = path.with_name("." + os.urandom(6).hex()[: max(room, 1)])
    server = grpc.aio.server(options=[("grpc.max_receive_message_length", max_message)])
    add_services(server)
    listener = Listener(path, None)
    try:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # Find out here: gRPC reports a failed bind without its cause.
            scratch.touch()
            scratch.unlink()
            server.add_insecure_port(_address(scratch))
            await server.start()
            listener = Listener(path, socket_id(scratch))
            if socket_id(path):
                path.unlink(missing_ok=True)
            os.link(scratch, path)
            scratch.unlink(missing_ok=True)
        except (OSError, RuntimeError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise KubeletKitError(f"cannot listen on {path}: {cause}") from error
        yield listener
    finally:
        listener.unlink()
        await server.stop(grace)


def _address(path: Path) -> str:
    return "unix:" + quote(os.fsencode(path))


def _options(max_message: int) -> list[tuple[str, str | int]]:
    return [
        # grpcio's default is the percent-encoded path, which strict HTTP/2 servers refuse.
        ("grpc.default_authority", "localhost"),
        ("grpc.max_receive_message_length", max_message),
        # The shared pool would hand a new channel the back-off of an earlier one.
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
        ("grpc.enable_http_proxy", 0),
        # A call to a server that is leaving would be tried over and over, until its deadline.
        ("grpc.enable_retries", 0),
    ]
