"""Requests to the API server, by URL path, with JSON in and out."""

import asyncio
import contextlib
import functools
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import Any, Literal, Self
from urllib.parse import quote

import aiohttp

from kubeletkit.core import StrPath, UsageError
from kubeletkit.internal.kube import replies, resource_api
from kubeletkit.internal.kube.errors import ApiError
from kubeletkit.internal.kube.official import from_official
from kubeletkit.internal.kube.resolve import find_credentials
from kubeletkit.internal.kube.transport import CONNECT_SECONDS, SILENCE_SECONDS, Query, Transport
from kubeletkit.internal.model import Json

PatchKind = Literal["merge", "strategic", "json", "apply"]

_PATCH_TYPES = {
    "merge": "application/merge-patch+json",
    "strategic": "application/strategic-merge-patch+json",
    "json": "application/json-patch+json",
    "apply": "application/apply-patch+yaml",
}
# The API server gives up after 60 s.
_CALL_TIMEOUT = aiohttp.ClientTimeout(70, connect=CONNECT_SECONDS, sock_read=SILENCE_SECONDS)
# HTTP/1.1 has no ping, and a proxy answers TCP's even when the flow behind it is gone. So the
# server is asked to end each watch before its silence would count as death. The next watch uses
# the same connection.
WATCH_SECONDS = (SILENCE_SECONDS - 10, SILENCE_SECONDS - 5)
# A WebSocket has pings, which the API server itself answers. aiohttp waits half as long again.
_PING_SECONDS = SILENCE_SECONDS * 0.6


def url(
    resource: str,
    namespace: str | None = None,
    name: str | None = None,
    subresource: str | None = None,
    *,
    api: str = "v1",
) -> str:
    """The path of a collection or an object. Names are escaped, so none reaches another path."""
    for part in (namespace, name):
        if part in ("", ".", ".."):
            raise UsageError(f"{part!r} is not the name of a Kubernetes object")
    parts = ["/apis" if "/" in api else "/api", api]
    if namespace is not None:
        parts += ["namespaces", quote(namespace, safe="")]
    parts += [resource, quote(name or "", safe=""), subresource or ""]
    return "/".join(filter(None, parts))


@contextlib.asynccontextmanager
async def connect(
    kubeconfig: StrPath | None = None, context: str | None = None
) -> AsyncIterator["Client"]:
    """A client for `kubeconfig`, or else for the cluster that kubectl would use."""
    async with Client(await asyncio.to_thread(find_credentials, kubeconfig, context)) as client:
        yield client


class Client(Transport):
    """A connection pool to one API server. Every failure is an `ApiError`.

    Keyword arguments are query parameters under their API names, as in `labelSelector="a=b"`.
    Callers use `resource.k8s.io/v1` with any server: for an older one, it is translated both ways.
    """

    _dra_version = "v1"

    @classmethod
    def like(cls, api_client: Any) -> Self:
        """A client with the credentials of an official `ApiClient` or API class."""
        return cls(from_official(api_client))

    async def get(self, path: str, **query: Query) -> Json:
        return await self.request("GET", path, **query)

    async def find(self, path: str) -> Json | None:
        """The object, or None if there is none."""
        return await self._unless_missing("GET", path, None, {})

    async def list(self, path: str, **query: Query) -> Sequence[Json]:
        return replies.items(await self._json("GET", path, None, "application/json", query))

    async def create(self, path: str, body: Json, **query: Query) -> Json:
        return await self.request("POST", path, body, **query)

    async def replace(self, path: str, body: Json, **query: Query) -> Json:
        return await self.request("PUT", path, body, **query)

    async def patch(
        self, path: str, body: object, kind: PatchKind = "merge", **query: Query
    ) -> Json:
        return await self.request("PATCH", path, body, _PATCH_TYPES[kind], **query)

    async def delete(self, path: str, options: Json | None = None, **query: Query) -> Json | None:
        """Delete with these `DeleteOptions`. Returns None if it was already gone."""
        return await self._unless_missing("DELETE", path, options, query)

    async def text(self, path: str, **query: Query) -> str:
        async with self.stream("GET", path, query=query, limit=_CALL_TIMEOUT) as response:
            return await response.text(errors="replace")

    async def request(
        self,
        method: str,
        path: str,
        body: object = None,
        content_type: str = "application/json",
        /,
        **query: Query,
    ) -> Json:
        reply = await self._json(method, path, body, content_type, query)
        return replies.checked(method, path, reply)

    @contextlib.asynccontextmanager
    async def watch(
        self, path: str, **query: Query
    ) -> AsyncIterator[AsyncIterator[tuple[str, Json]]]:
        """One watch, as (type, object) pairs. It ends within a minute; `Informer` outlasts that.

        With a longer `timeoutSeconds`, it may also be silent for that long.
        """
        query = {"watch": "true", "timeoutSeconds": random.randint(*WATCH_SECONDS), **query}
        silence = max(SILENCE_SECONDS, int(str(query["timeoutSeconds"] or 0)) + 5)
        limit = aiohttp.ClientTimeout(connect=CONNECT_SECONDS, sock_read=silence)
        async with self.stream("GET", path, query=query, limit=limit) as response:
            yield _Changes(response.content.readany, self._reader(path, response.url.raw_path))

    @contextlib.asynccontextmanager
    async def long_watch(
        self, path: str, **query: Query
    ) -> AsyncIterator[AsyncIterator[tuple[str, Json]]]:
        """A watch that may be silent for long. It needs a WebSocket, which not every proxy passes.

        Bookmarks could not stand in for its pings: a server need send none while nothing changes.
        Call it only after another request for `path`, which has found the version to speak.
        """
        where = path
        if resource_api.resource_of(path) and self._dra_version != "v1":
            where = resource_api.path_in(self._dra_version, path)
        options = {
            "origin": self.credentials.server,  # The server refuses a request without one.
            "heartbeat": _PING_SECONDS,
            "max_msg_size": 0,
            "timeout": aiohttp.ClientWSTimeout(ws_close=0.5),
        }
        async with self.websocket(where, (), options, watch="true", **query) as socket:

            async def receive() -> bytes:
                message = await socket.receive()
                if isinstance(message.data, str | bytes):
                    data = message.data
                    return (data.encode() if isinstance(data, str) else data) + b"\n"
                if message.type is aiohttp.WSMsgType.CLOSE:
                    return b""
                cause = socket.exception()
                raise self._unreachable(cause or "the connection was lost") from cause

            yield _Changes(receive, self._reader(path, where))

    @contextlib.asynccontextmanager
    async def stream(
        self,
        method: str,
        path: str,
        body: object = None,
        content_type: str = "application/json",
        **options: Any,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        resource, send = resource_api.resource_of(path), super().stream
        async with contextlib.AsyncExitStack() as stack:

            async def ask(version: str) -> aiohttp.ClientResponse:
                where, what = path, body
                if resource and version != "v1":
                    where = resource_api.path_in(version, path)
                    what = resource_api.from_v1(version, resource, body)
                request = send(method, where, what, content_type, **options)
                return await stack.enter_async_context(request)

            try:
                response = await ask(tried := self._dra_version)
            except ApiError as error:
                # A server names the object that it lacks. Otherwise it may lack the version.
                if not resource or error.status != 404 or '" not found' in error.message:
                    raise
                with replies.expected_shape():
                    group = await self.find(f"/apis/{resource_api.GROUP}")
                    served = resource_api.newest(group) if group else None
                if served is None or served == tried:
                    raise
                self._dra_version = served
                response = await ask(served)
            yield response

    def _reader(self, path: str, asked: str) -> Callable[[Json], Json]:
        """What turns the objects that were `asked` for into the version that `path` names."""
        if resource := resource_api.resource_of(path):
            for version in resource_api.VERSIONS[1:]:
                if f"/apis/{resource_api.GROUP}/{version}/" in asked:
                    return functools.partial(resource_api.to_v1, version, resource)
        return lambda obj: obj

    async def _json(
        self, method: str, path: str, body: object, content_type: str, query: Mapping[str, Query]
    ) -> Json:
        async with self.stream(
            method, path, body, content_type, query=query, limit=_CALL_TIMEOUT
        ) as response:
            read = self._reader(path, response.url.raw_path)
            return read(replies.decode(await response.read()))

    async def _unless_missing(
        self, method: str, path: str, body: Json | None, query: Mapping[str, Query]
    ) -> Json | None:
        try:
            return await self.request(method, path, body, **query)
        except ApiError as error:
            if error.status == 404:
                return None
            raise


class _Changes:
    """The lines of a watch. A class and not a generator, so leaving early needs no clean-up."""

    def __init__(
        self, receive: Callable[[], Awaitable[bytes]], read: Callable[[Json], Json]
    ) -> None:
        self._read = read
        self._receive = receive
        self._buffer = bytearray()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[str, Json]:
        while True:
            while (end := self._buffer.find(b"\n")) < 0:
                chunk = await self._receive()
                if not chunk and not self._buffer:
                    raise StopAsyncIteration
                self._buffer += chunk or b"\n"
            line = self._buffer[:end]
            del self._buffer[: end + 1]
            if line.strip():
                kind, obj = replies.change(line)
                return kind, self._read(obj)
