"""The two ways to reach the socket, and what to tell a user who cannot."""

import asyncio
import errno
import socket
import time
from pathlib import Path
from typing import Protocol

import grpc

from kubeletkit.internal.rpc import blocking_channel, channel

MAX_REPLY = 256 * 2**20
"""Busy nodes pass gRPC's default of 4 MiB, and even the 16 MiB that Go clients allow."""


class CallFailed(Exception):
    def __init__(self, code: grpc.StatusCode, details: str | None) -> None:
        super().__init__(details or code.name)
        self.code = code


class Transport(Protocol):
    async def call(self, method: str, request: bytes, seconds: float) -> bytes:
        """Raises CallFailed."""

    async def sleep(self, seconds: float) -> None: ...

    async def close(self) -> None: ...


class AsyncTransport:
    def __init__(self, path: Path) -> None:
        self._path = path
        # A channel belongs to the loop that made it, and there may be none yet.
        self._channel: grpc.aio.Channel | None = None

    async def call(self, method: str, request: bytes, seconds: float) -> bytes:
        self._channel = self._channel or channel(self._path, max_message=MAX_REPLY)
        rpc: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(method)
        try:
            reply = await rpc(request, timeout=seconds)
        except grpc.aio.AioRpcError as error:
            raise CallFailed(error.code(), error.details()) from error
        return reply

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def close(self) -> None:
        if self._channel:
            await self._channel.close()


class BlockingTransport:
    """Blocks in place of suspending, so that its caller's coroutines need no event loop."""

    def __init__(self, path: Path) -> None:
        self._channel = blocking_channel(path, max_message=MAX_REPLY)

    async def call(self, method: str, request: bytes, seconds: float) -> bytes:
        rpc: grpc.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(method)
        try:
            reply = rpc(request, timeout=seconds)
        except grpc.RpcError as error:
            raise CallFailed(error.code(), error.details()) from error
        return reply

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251 - blocking is this class's purpose

    async def close(self) -> None:
        self._channel.close()


def obstacle(path: Path) -> str | None:
    """Why no connection can be made to `path`, if so. gRPC's own text buries the cause."""
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            probe.connect(str(path))
    except BlockingIOError:
        return None
    except PermissionError:
        return f"permission denied on {path}; the kubelet lets only root in, so run as root"
    except (FileNotFoundError, NotADirectoryError):
        return (
            f"{path} does not exist; if a kubelet runs here with another --root-dir, pass that as "
            "--kubelet-root or $KUBELET_ROOT, and in a pod, mount the pod-resources directory"
        )
    except OSError as error:
        if error.errno == errno.ECONNREFUSED and path.is_socket():
            return (
                f"nothing listens on {path}; the kubelet is down, or it has restarted and this "
                "container mounts the socket in place of its directory"
            )
        return f"{path} is not a usable socket: {error.strerror}"
    return None
