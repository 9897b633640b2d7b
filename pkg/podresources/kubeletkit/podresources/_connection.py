"""One call to the kubelet, tried again for as long as that can help.

The channel is a plain one, not grpc.aio's. That has one completion queue for the process, and logs
errors once two event loops read it; and a blocking client has a loop of its own.
"""

import asyncio
import errno
import socket
import time
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

from google.protobuf.message import DecodeError, Message
from grpc import Channel, RpcError, StatusCode, UnaryUnaryMultiCallable

from kubeletkit.core import KubeletKitError
from kubeletkit.internal.rpc import blocking_channel
from kubeletkit.internal.tasks import Backoff

Reply = TypeVar("Reply", bound=Message)

MAX_REPLY = 256 * 2**20
"""Busy nodes pass gRPC's default of 4 MiB, and even the 16 MiB that Go clients allow."""


class Unavailable(KubeletKitError):
    """The kubelet gave no answer in time. That says nothing about who holds what."""


class Unsupported(KubeletKitError):
    """This kubelet is too old for the call, or has its feature gate off."""


class PodNotFound(KubeletKitError, LookupError):
    """The kubelet knows no such pod."""


class Connection:
    def __init__(self, socket: Path, timeout: float) -> None:
        self.socket = socket
        self._channel: Channel | None = None
        self._timeout = timeout
        self._has_answered = False

    async def call(self, method: str, request: Message, reply_type: type[Reply]) -> Reply:
        """Waits out the rate limit and a restart of the kubelet, up to the timeout."""
        deadline = time.monotonic() + self._timeout
        backoff = Backoff(first=0.02, most=0.5)
        while True:
            try:
                reply = await self._attempt(method, request, deadline - time.monotonic())
                self._has_answered = True
                return reply_type.FromString(reply)
            except DecodeError as error:
                raise KubeletKitError(f"{self.socket} sent a reply that cannot be read") from error
            except RpcError as failure:
                passing = self._passing_trouble(method, failure)
                delay = backoff.next()
                if time.monotonic() + 2 * delay >= deadline:
                    raise Unavailable(passing) from failure
            await asyncio.sleep(delay)

    def close(self) -> None:
        if self._channel:
            self._channel.close()

    async def _attempt(self, method: str, request: Message, seconds: float) -> bytes:
        self._channel = self._channel or blocking_channel(self.socket, max_message=MAX_REPLY)
        ended: Future[object] = Future()
        ended.set_running_or_notify_cancel()  # Only gRPC may settle it.
        rpc: UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(method)
        call = rpc.future(request.SerializeToString(), timeout=seconds)
        call.add_done_callback(ended.set_result)
        try:
            await asyncio.wrap_future(ended)
            return call.result()
        finally:
            call.cancel()

    def _passing_trouble(self, method: str, failure: RpcError) -> str:
        """Describes a failure that may pass, and raises any other."""
        code, text = failure.code(), failure.details() or failure.code().name
        if code is StatusCode.DEADLINE_EXCEEDED:
            return f"the kubelet at {self.socket} did not answer within {self._timeout:g} s"
        # A server that is stopping cancels the calls in flight.
        if code in (StatusCode.UNAVAILABLE, StatusCode.CANCELLED):
            cause = obstacle(self.socket)
            problem = f"cannot reach the kubelet: {cause or f'{self.socket}: {text}'}"
            # If it has never answered, a wrong path is likelier than a restart.
            if cause and not self._has_answered:
                raise Unavailable(problem) from failure
            return problem
        self._has_answered = True
        # An oversized reply has the same code, and will not shrink.
        if code is StatusCode.RESOURCE_EXHAUSTED and "rate limit" in text:
            return (
                f"the kubelet at {self.socket} keeps answering '{text}'; "
                "its clients share 100 calls a second, so look for one that calls in a loop"
            )
        raise self._refusal(method.rpartition("/")[2], code, text) from failure

    def _refusal(self, call: str, code: StatusCode, text: str) -> KubeletKitError:
        # The kubelet gives its own errors the code UNKNOWN, so only their text tells them apart.
        if code is StatusCode.UNIMPLEMENTED:
            return Unsupported(f"the server at {self.socket} does not have {call}: {text}")
        if call == "Get" and (code is StatusCode.NOT_FOUND or text.endswith("not found")):
            return PodNotFound(text)
        if call != "List" and text.endswith("disabled"):
            gate = "KubeletPodResources" + call.removesuffix("Resources")
            return Unsupported(f"{text}; turn on the kubelet's feature gate {gate}")
        return KubeletKitError(f"{call} failed at {self.socket}: {text}")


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
