"""What a probe or a lifecycle hook can do to a container, with failures in the kubelet's words.

Connections are made from inside the pod's network, since the node has no route into it. Nothing
here is left running once its caller is cancelled.
"""

import asyncio
import os
import re
import socket
import ssl
from dataclasses import dataclass
from urllib.parse import urljoin, urlsplit

import aiohttp
import grpc
from google.protobuf.wrappers_pb2 import Int32Value, StringValue

from kubeletkit.core import KubeletKitError
from kubeletkit.internal import rpc
from kubeletkit.internal.model import Json
from kubeletkit.internal.releases import OURS, release_text
from kubeletkit.internal.tasks import being_cancelled
from kubeletkit.internal.text import format_duration
from kubeletkit.runtime import Container, Runtime, connections

_MOST_BYTES = 10 * 1024
_MOST_REQUESTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)
_LOOPBACK = re.compile(r"localhost|::1|127(\.\d+){3}")
_SERVING_STATUSES = {0: "UNKNOWN", 1: "SERVING", 2: "NOT_SERVING", 3: "SERVICE_UNKNOWN"}


class Failure(Exception):
    """The container gave the wrong answer, or none.

    A handler that could not even ask raises `KubeletKitError` or `OSError`.
    """


class NotTls(Failure):
    """An HTTPS request was answered in plain text."""


@dataclass(frozen=True)
class Handlers:
    """For one `run` of the container `spec`, in a pod that listens at `pod_ip`."""

    runtime: Runtime
    run: Container
    spec: Json
    pod_ip: str

    async def exec(self, command: list[str], timeout: float | None) -> tuple[int, str]:
        try:
            async with asyncio.timeout(timeout):
                code, output = await self.runtime.exec_sync(self.run, command)
        except TimeoutError:
            after = format_duration(timeout or 0)
            raise Failure(
                f'command timed out: "{" ".join(command)}" timed out after {after}'
            ) from None
        return code, output.decode(errors="replace")

    async def tcp_socket(self, action: Json, timeout: float) -> None:
        host, port = self._target(action)
        try:
            async with asyncio.timeout(timeout):
                if _on_node(action):
                    _, writer = await asyncio.open_connection(host, port)
                else:
                    _, writer = await connections.open_connection(
                        self.runtime, self.run.pod_uid, host, port
                    )
        except OSError as error:
            raise Failure(_dial_error(host, port, error)) from None
        writer.close()

    async def http_get(self, action: Json, timeout: float | None, purpose: str) -> tuple[int, str]:
        """The status and the start of the body. Redirects are followed within the same host."""
        host, port = self._target(action)
        scheme, path = action.get("scheme", "HTTP").lower(), action.get("path", "")
        url = f"{scheme}://{_address(host, port)}/{path.removeprefix('/')}"
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                ssl=False,
                force_close=True,
                socket_factory=None if _on_node(action) else lambda info: self._socket(info[0]),
            ),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding"),
            auto_decompress=False,
        )
        headers = _headers(action, purpose)
        try:
            async with session, asyncio.timeout(timeout):
                for _ in range(_MOST_REQUESTS):
                    async with session.get(url, headers=headers, allow_redirects=False) as reply:
                        location = reply.status in _REDIRECTS and reply.headers.get("Location")
                        onward = urljoin(url, location or "")
                        if not location or urlsplit(onward).hostname != urlsplit(url).hostname:
                            return reply.status, await _start_of(reply.content)
                    url = onward
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise _http_failure(url, error) from None
        raise Failure(f'Get "{url}": stopped after {_MOST_REQUESTS} redirects')

    async def grpc(self, action: Json, timeout: float) -> None:
        """Asks `grpc.health.v1.Health`."""
        host, port = self._target(action)
        within = format_duration(timeout)
        bridge = connections.unix_bridge(self.runtime, self.run.pod_uid, host, port)
        options = [
            ("grpc.primary_user_agent", _user_agent("probe")),
            ("grpc.default_authority", _address(host, port)),
            # Retrying on a connection that has just ended can spin, and that stops the event loop.
            ("grpc.enable_retries", 0),
        ]
        connected = False
        try:
            async with (
                asyncio.timeout(timeout),
                bridge as path,
                grpc.aio.insecure_channel(f"unix:{path}", options) as channel,
            ):
                await channel.channel_ready()
                connected = True
                # Each of the protocol's two messages is one field, as these stock ones are.
                check = channel.unary_unary(
                    "/grpc.health.v1.Health/Check",
                    StringValue.SerializeToString,
                    Int32Value.FromString,
                )
                try:
                    reply = await check(StringValue(value=action.get("service")))
                finally:
                    # grpc.aio swallows a cancellation that comes just as the call ends.
                    if being_cancelled():
                        raise asyncio.CancelledError
        except OSError:
            raise Failure(
                f"timeout: health rpc did not complete within {within}"
                if connected
                else f'timeout: failed to connect service "{_address(host, port)}" '
                f"within {within}: context deadline exceeded"
            ) from None
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.UNIMPLEMENTED:
                raise Failure(
                    "error: this server does not implement the grpc health protocol "
                    f"(grpc.health.v1.Health): {error.details()}"
                ) from None
            raise Failure(f"error: health rpc probe failed: {rpc.describe(error)}") from None
        if (status := _SERVING_STATUSES.get(reply.value, reply.value)) != "SERVING":
            raise Failure(f'service unhealthy (responded with "{status}")')

    def _target(self, action: Json) -> tuple[str, int]:
        named = {each.get("name"): each["containerPort"] for each in self.spec.get("ports") or ()}
        port: int | str = named.get(action["port"]) or action["port"]
        if isinstance(port, str):
            raise KubeletKitError(f"port {port} not found")
        return action.get("host") or self.pod_ip, port

    def _socket(self, family: int) -> socket.socket:
        return self.runtime.open_socket(self.run.pod_uid, family)


def _on_node(action: Json) -> bool:
    """A kubelet dials from the node, so a `host` on loopback is the node and never the pod."""
    return bool(_LOOPBACK.fullmatch(action.get("host", "")))


def _address(host: str, port: int | None) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _user_agent(purpose: str) -> str:
    return f"kube-{purpose}/{release_text(OURS)}"


def _headers(action: Json, purpose: str) -> list[tuple[str, str]]:
    own = [(each["name"].title(), each["value"]) for each in action.get("httpHeaders") or ()]
    defaults = {"User-Agent": _user_agent(purpose), "Accept": "*/*"}
    # An empty value is how a pod asks for no such header.
    kept = [(name, value) for name, value in own if value or name != "Accept"]
    return kept + [pair for pair in defaults.items() if pair[0] not in dict(own)]


async def _start_of(body: aiohttp.StreamReader) -> str:
    try:
        data = await body.readexactly(_MOST_BYTES)
    except asyncio.IncompleteReadError as short:
        data = short.partial
    return data.decode(errors="replace")


def _dial_error(host: str, port: int | None, error: OSError) -> str:
    if isinstance(error, socket.gaierror):
        return f"dial tcp: lookup {host}: no such host"
    cause = f"connect: {os.strerror(error.errno).lower()}" if error.errno else error
    timed_out = isinstance(error, TimeoutError)
    return f"dial tcp {_address(host, port)}: {'i/o timeout' if timed_out else cause}"


def _http_failure(url: str, error: Exception) -> Failure:
    cause: object
    match error:
        case aiohttp.ClientConnectorError(os_error=ssl.SSLError() as tls):
            if tls.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
                return NotTls(f'Get "{url}": http: server gave HTTP response to HTTPS client')
            cause = f"tls: {tls}"
        case aiohttp.ClientConnectorError():
            cause = _dial_error(error.host, error.port, error.os_error)
        case aiohttp.ServerDisconnectedError():
            cause = "EOF"
        case TimeoutError():
            cause = "context deadline exceeded (Client.Timeout exceeded while awaiting headers)"
        case _:
            cause = error
    return Failure(f'Get "{url}": {cause}')
