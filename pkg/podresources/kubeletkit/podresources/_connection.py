"""One call to the kubelet, tried again for as long as that can help."""

import asyncio
import time
from pathlib import Path
from typing import TypeVar

from google.protobuf.message import DecodeError, Message
from grpc import StatusCode

from kubeletkit.core import KubeletKitError
from kubeletkit.internal.tasks import Backoff
from kubeletkit.podresources._errors import PodNotFound, Unavailable, Unsupported
from kubeletkit.podresources._transport import CallFailed, Transport, obstacle

Reply = TypeVar("Reply", bound=Message)


class Connection:
    def __init__(self, socket: Path, timeout: float) -> None:
        self.socket = socket
        self.transport = Transport(socket)
        self._timeout = timeout
        self._has_answered = False

    async def call(self, method: str, request: Message, reply_type: type[Reply]) -> Reply:
        """Waits out the rate limit and a restart of the kubelet, up to the timeout."""
        deadline = time.monotonic() + self._timeout
        backoff = Backoff(first=0.02, most=0.5)
        while True:
            try:
                reply = await self.transport.call(
                    method, request.SerializeToString(), deadline - time.monotonic()
                )
                self._has_answered = True
                return reply_type.FromString(reply)
            except DecodeError as error:
                raise KubeletKitError(f"{self.socket} sent a reply that cannot be read") from error
            except CallFailed as failure:
                passing = self._passing_trouble(method, failure)
                delay = backoff.next()
                if time.monotonic() + 2 * delay >= deadline:
                    raise Unavailable(passing) from failure
            await asyncio.sleep(delay)

    def _passing_trouble(self, method: str, failure: CallFailed) -> str:
        """Describes a failure that may pass, and raises any other."""
        if failure.code is StatusCode.DEADLINE_EXCEEDED:
            return f"the kubelet at {self.socket} did not answer within {self._timeout:g} s"
        # A server that is stopping cancels the calls in flight.
        if failure.code in (StatusCode.UNAVAILABLE, StatusCode.CANCELLED):
            cause = obstacle(self.socket)
            problem = f"cannot reach the kubelet: {cause or f'{self.socket}: {failure}'}"
            # If it has never answered, a wrong path is likelier than a restart.
            if cause and not self._has_answered:
                raise Unavailable(problem) from failure
            return problem
        self._has_answered = True
        # An oversized reply has the same code, and will not shrink.
        if failure.code is StatusCode.RESOURCE_EXHAUSTED and "rate limit" in str(failure):
            return (
                f"the kubelet at {self.socket} keeps answering '{failure}'; "
                "its clients share 100 calls a second, so look for one that calls in a loop"
            )
        raise self._refusal(method.rpartition("/")[2], failure) from failure

    def _refusal(self, call: str, failure: CallFailed) -> KubeletKitError:
        # The kubelet gives its own errors the code UNKNOWN, so only their text tells them apart.
        text = str(failure)
        if failure.code is StatusCode.UNIMPLEMENTED:
            return Unsupported(f"the server at {self.socket} does not have {call}: {text}")
        if call == "Get" and (failure.code is StatusCode.NOT_FOUND or text.endswith("not found")):
            return PodNotFound(text)
        if call != "List" and text.endswith("disabled"):
            gate = "KubeletPodResources" + call.removesuffix("Resources")
            return Unsupported(f"{text}; turn on the kubelet's feature gate {gate}")
        return KubeletKitError(f"{call} failed at {self.socket}: {text}")
