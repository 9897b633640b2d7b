"""HTTP to the API server: credentials on each request, waiting when told to, and dead peers.

A request is sent again in two cases, and in both the server has not acted on it: after a 429 or
5xx with `Retry-After`, up to ten times as in client-go, and once after a 401 if there are newer
credentials by then. All other retrying is the caller's.
"""

import asyncio
import contextlib
import json
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import Any, Self, TypeVar

import aiohttp
from yarl import URL

from kubeletkit.internal.kube.credentials import Credentials, Identity
from kubeletkit.internal.kube.errors import ApiError, Unreachable, seconds
from kubeletkit.internal.kube.replies import failure

log = logging.getLogger(__name__)

T = TypeVar("T")
Query = str | int | Sequence[str] | None

SILENCE_SECONDS = 40
"""How long a peer that owes us an answer may say nothing."""
CONNECT_SECONDS = 30
_MAX_RETRIES = 10
# The kernel gives up on a peer after 20 + 4 * 5 s. macOS calls the first of these TCP_KEEPALIVE.
_TCP_OPTIONS = {
    "TCP_KEEPIDLE": 20,
    "TCP_KEEPALIVE": 20,
    "TCP_KEEPINTVL": 5,
    "TCP_KEEPCNT": 4,
    "TCP_USER_TIMEOUT": SILENCE_SECONDS * 1000,
}


class Transport:
    """A connection pool to one API server. Every failure is an `ApiError`."""

    def __init__(self, credentials: Credentials) -> None:
        self.credentials = credentials
        self.namespace = credentials.namespace

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            # Each watch holds a connection, so a limit would let watches starve calls.
            connector=aiohttp.TCPConnector(limit=0, socket_factory=_keepalive_socket),
            headers={"User-Agent": "kubeletkit", "Accept-Encoding": "identity"},
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(connect=CONNECT_SECONDS, sock_read=SILENCE_SECONDS),
            middlewares=[_raise_refusals],
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    @contextlib.asynccontextmanager
    async def stream(
        self,
        method: str,
        path: str,
        body: object = None,
        content_type: str = "application/json",
        *,
        query: Mapping[str, Query] | None = None,
        limit: aiohttp.ClientTimeout | None = None,
        accept: str = "application/json, */*",
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A successful response whose body is yet to be read. A `body` of bytes goes as it is."""
        target = self._url(path, query or {})
        data = body if body is None or isinstance(body, bytes) else _encode(body)
        timeout = limit or self._session.timeout
        try:
            async with await self._send(
                lambda how: self._session.request(
                    method, target, data=data, timeout=timeout, **how
                ),
                {"Content-Type": content_type, "Accept": accept},
            ) as response:
                yield response
        except aiohttp.ClientError as error:
            raise self._unreachable(error) from error
        except TimeoutError as error:
            # Without a total limit, this is the caller's own timeout passing through.
            if timeout.total is None:
                raise
            raise self._unreachable("no answer in time") from error

    @contextlib.asynccontextmanager
    async def websocket(
        self,
        path: str,
        protocols: Sequence[str],
        options: Mapping[str, Any] | None = None,
        /,
        **query: Query,
    ) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
        """`options` are those of aiohttp's `ws_connect`."""
        target, given = self._url(path, query), {"protocols": protocols, **(options or {})}
        try:
            async with await self._send(
                lambda how: self._session.ws_connect(target, **given, **how), {}
            ) as connection:
                yield connection
        except aiohttp.WSServerHandshakeError as error:
            raise ApiError(error.status, f"{path} was refused: HTTP {error.status}") from error
        except aiohttp.ClientError as error:
            raise self._unreachable(error) from error

    async def _send(
        self, attempt: Callable[[dict[str, Any]], Awaitable[T]], headers: Mapping[str, str]
    ) -> T:
        identity = await self._identify(None)
        retries, refreshed = 0, False
        while True:
            try:
                return await attempt(self._options(identity, headers))
            except _Refusal as refusal:
                error, wait = refusal.error, refusal.wait
            if error.status == 401 and not refreshed:
                rejected, identity, refreshed = identity, await self._identify(identity), True
                if identity == rejected:
                    raise error
            elif error.transient and wait is not None and retries < _MAX_RETRIES:
                retries += 1
                log.info("the API server asks us to wait %g s: %s", wait, error)
                await asyncio.sleep(wait)
                identity = await self._identify(None)
            else:
                raise error

    async def _identify(self, rejected: Identity | None) -> Identity:
        try:
            return await self.credentials.identify(rejected)
        except (OSError, ValueError) as error:
            raise Unreachable(0, f"getting credentials: {error}") from error

    def _options(self, identity: Identity, headers: Mapping[str, str]) -> dict[str, Any]:
        theirs = [header for header in identity.headers if header[0] not in headers]
        return {
            "headers": [*theirs, *headers.items()],
            "ssl": identity.tls,
            "server_hostname": self.credentials.server_name,
            "proxy": self.credentials.proxy,
            "proxy_headers": self.credentials.proxy_headers,
        }

    def _url(self, path: str, query: Mapping[str, Query]) -> URL:
        given = {key: value for key, value in query.items() if value is not None}
        return URL(self.credentials.server.rstrip("/") + path, encoded=True).extend_query(given)

    def _unreachable(self, cause: object) -> Unreachable:
        if isinstance(cause, aiohttp.ClientHttpProxyError):  # Its text has the proxy's password.
            cause = f"the proxy answered {cause.status} {cause.message}"
        return Unreachable(0, f"cannot reach the API server at {self.credentials.server}: {cause}")


class _Refusal(Exception):
    """`wait` is from the `Retry-After` header, which alone makes client-go send again."""

    def __init__(self, error: ApiError, wait: float | None = None) -> None:
        self.error = error
        self.wait = wait


async def _raise_refusals(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Sees each hop of a redirect, and the body of a refused WebSocket, which aiohttp drops."""
    response = await send(request)
    status, location = response.status, response.headers.get("Location")
    redirect = status in (301, 302, 303, 307, 308) and location
    if status < 300 or (redirect and _may_follow(request, status, str(location))):
        return response
    async with response:
        if redirect:
            raise _Refusal(ApiError(status, f"refused to follow a redirect to {location!r}"))
        wait = seconds(response.headers.get("Retry-After"))
        raise _Refusal(failure(status, await response.read(), wait), wait)


def _may_follow(request: aiohttp.ClientRequest, status: int, location: str) -> bool:
    """Credentials stay with their server, and a write never turns into a GET that succeeds."""
    try:
        here, there = request.url, request.url.join(URL(location))
        same = (here.scheme, here.host, here.port) == (there.scheme, there.host, there.port)
    except ValueError:
        return False
    return same and not there.user and (request.method == "GET" or status in (307, 308))


def _keepalive_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        with contextlib.suppress(AttributeError, OSError):  # No system has them all.
            made.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return made


def _encode(body: object) -> bytes:
    # The API server compares a claim's opaque parameters as bytes, with its own compact form.
    return json.dumps(body, separators=(",", ":")).encode()
