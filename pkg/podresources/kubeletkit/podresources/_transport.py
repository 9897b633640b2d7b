"""How to reach the socket, and what to tell a user who cannot."""

import asyncio
import errno
import socket
from concurrent.futures import Future
from pathlib import Path

import grpc

from kubeletkit.internal.rpc import blocking_channel

MAX_REPLY = 256 * 2**20
"""Busy nodes pass gRPC's default of 4 MiB, and even the 16 MiB that Go clients allow."""


class CallFailed(Exception):
    def __init__(self, code: grpc.StatusCode, details: str | None) -> None:
        super().__init__(details or code.name)
        self.code = code


class Transport:
    """Awaits calls on a plain channel.

    grpc.aio has one completion queue for the process, and logs errors once two event loops read
    it. A blocking client has a loop of its own, so it must keep out of grpc.aio.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._channel: grpc.Channel | None = None

    async def call(self, method: str, request: bytes, seconds: float) -> bytes:
        """Raises CallFailed."""
        self._channel = self._channel or blocking_channel(self._path, max_message=MAX_REPLY)
        rpc: grpc.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(method)
        ended: Future[object] = Future()
        ended.set_running_or_notify_cancel()  # Only gRPC may settle it.
        call = rpc.future(request, timeout=seconds)
        call.add_done_callback(ended.set_result)
        try:
            await asyncio.wrap_future(ended)
            return call.result()
        except grpc.RpcError as error:
            raise CallFailed(error.code(), error.details()) from error
        finally:
            call.cancel()

    def close(self) -> None:
        if self._channel:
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
