"""Requests to the API server, by URL path, with JSON in and out."""

import contextlib
import json
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any, Literal, Self
from urllib.parse import quote

import aiohttp
from yarl import URL

from kubeletkit.core._errors import KubeletKitError, UsageError
from kubeletkit.core._kube._credentials import Credentials, find_credentials, from_configuration
from kubeletkit.core._model import Json
from kubeletkit.core._paths import StrPath

Query = str | int | Sequence[str] | None
PatchKind = Literal["merge", "strategic", "json", "apply"]

_PATCH_TYPES = {
    "merge": "application/merge-patch+json",
    "strategic": "application/strategic-merge-patch+json",
    "json": "application/json-patch+json",
    "apply": "application/apply-patch+yaml",
}
_CALL_TIMEOUT = aiohttp.ClientTimeout(total=70)  # the API server gives up after 60 s
_WATCH_SECONDS = 300


class ApiError(KubeletKitError):
    """The API server refused a request. `body` is its `Status` object, if it sent one.

    `retry_after` is how many seconds the server asked us to wait, or None.
    """

    def __init__(
        self, status: int, message: str, body: Json | None = None, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.body = body or {}
        self.reason = str(self.body.get("reason", ""))
        details = self.body.get("details")
        if retry_after is None and isinstance(details, dict):
            retry_after = _seconds(details.get("retryAfterSeconds"))
        self.retry_after: float | None = retry_after

    @property
    def transient(self) -> bool:
        """Whether the same request may succeed later."""
        return self.status in (0, 429) or self.status >= 500


class Unreachable(ApiError):
    """No answer came, so the request may or may not have taken effect. `status` is 0."""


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
    async with Client(await find_credentials(kubeconfig, context)) as client:
        yield client


class Client:
    """A connection pool to one API server. Every failure is an `ApiError`.

    Keyword arguments are query parameters under their API names, as in `labelSelector="a=b"`.
    """

    def __init__(self, credentials: Credentials) -> None:
        self.credentials = credentials
        self.namespace = credentials.namespace

    @classmethod
    def like(cls, api_client: Any) -> Self:
        """A client with the credentials of an official `ApiClient` or API class."""
        configuration = getattr(api_client, "api_client", api_client).configuration
        return cls(from_configuration(configuration))

    async def __aenter__(self) -> Self:
        # Each watch holds a connection, so a limit would let watches starve calls.
        connector = aiohttp.TCPConnector(limit=0, ssl=self.credentials.tls)
        self._session = aiohttp.ClientSession(
            connector=connector, headers={"User-Agent": "kubeletkit", "Accept-Encoding": "identity"}
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def get(self, path: str, **query: Query) -> Json:
        return await self.request("GET", path, **query)

    async def find(self, path: str) -> Json | None:
        """The object, or None if there is none."""
        return await self._unless_missing("GET", path, None, {})

    async def list(self, path: str, **query: Query) -> Sequence[Json]:
        return (await self.get(path, **query)).get("items") or []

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
        async with self.stream(
            method, path, body, content_type, query=query, limit=_CALL_TIMEOUT
        ) as response:
            return _decode(await response.read())

    @contextlib.asynccontextmanager
    async def watch(
        self, path: str, **query: Query
    ) -> AsyncIterator[AsyncIterator[tuple[str, Json]]]:
        """One watch, as (type, object) pairs. It ends within minutes; `Informer` outlasts that."""
        query = {"watch": "true", "timeoutSeconds": _WATCH_SECONDS, **query}
        limit = aiohttp.ClientTimeout(connect=30, sock_read=_WATCH_SECONDS + 30)
        async with self.stream("GET", path, query=query, limit=limit) as response:
            yield _Changes(response.content)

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
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A successful response whose body is yet to be read."""
        try:
            async with self._session.request(
                method,
                self._url(path, query or {}),
                data=None if body is None else _encode(body),
                headers={"Content-Type": content_type, **await self._headers()},
                timeout=limit or aiohttp.ClientTimeout(connect=30),
                proxy=self.credentials.proxy,
                server_hostname=self.credentials.server_name,
            ) as response:
                if not response.ok:
                    raise await _refusal(response)
                yield response
        except aiohttp.ClientError as error:
            raise self._unreachable(error) from error
        except TimeoutError as error:
            # Without a total limit, this is the caller's own timeout passing through.
            if limit is None or limit.total is None:
                raise
            raise self._unreachable("no answer in time") from error

    @contextlib.asynccontextmanager
    async def websocket(
        self, path: str, protocols: Sequence[str], **query: Query
    ) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
        try:
            async with self._session.ws_connect(
                self._url(path, query),
                protocols=protocols,
                headers=await self._headers(),
                proxy=self.credentials.proxy,
                server_hostname=self.credentials.server_name,
            ) as socket:
                yield socket
        except aiohttp.WSServerHandshakeError as error:
            raise ApiError(error.status, f"{path} was refused: HTTP {error.status}") from error
        except aiohttp.ClientError as error:
            raise self._unreachable(error) from error

    async def _unless_missing(
        self, method: str, path: str, body: Json | None, query: Mapping[str, Query]
    ) -> Json | None:
        try:
            return await self.request(method, path, body, **query)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    def _url(self, path: str, query: Mapping[str, Query]) -> URL:
        given = {key: value for key, value in query.items() if value is not None}
        return URL(self.credentials.server.rstrip("/") + path, encoded=True).extend_query(given)

    async def _headers(self) -> dict[str, str]:
        authorization = await self.credentials.authorization()
        return {"Authorization": authorization} if authorization else {}

    def _unreachable(self, cause: object) -> Unreachable:
        return Unreachable(0, f"cannot reach the API server at {self.credentials.server}: {cause}")


class _Changes:
    """The lines of a watch. A class and not a generator, so leaving early needs no clean-up."""

    def __init__(self, content: aiohttp.StreamReader) -> None:
        self._content = content
        self._buffer = bytearray()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[str, Json]:
        while (end := self._buffer.find(b"\n")) < 0:
            chunk = await self._content.readany()
            if not chunk:
                raise StopAsyncIteration
            self._buffer += chunk
        change = _decode(self._buffer[:end])
        del self._buffer[: end + 1]
        kind, obj = change["type"], change["object"]
        if kind == "ERROR":
            raise ApiError(obj.get("code", 500), obj.get("message", "the watch failed"), obj)
        return kind, obj


def _encode(body: object) -> bytes:
    # The API server compares a claim's opaque parameters as bytes, with its own compact form.
    return json.dumps(body, separators=(",", ":")).encode()


def _decode(data: bytes | bytearray) -> Json:
    try:
        decoded = json.loads(data)
    except ValueError:
        decoded = None
    if not isinstance(decoded, dict):
        raise ApiError(502, f"expected a JSON object from the API server, got {bytes(data[:80])!r}")
    return decoded


async def _refusal(response: aiohttp.ClientResponse) -> ApiError:
    data = await response.read()
    try:
        body = _decode(data)
        message = body.get("message")
    except ApiError:
        body, message = None, data[:1000].decode(errors="replace").strip()
    wait = _seconds(response.headers.get("Retry-After"))
    return ApiError(response.status, message or f"HTTP {response.status}", body, wait)


def _seconds(value: object) -> float | None:
    return float(str(value)) if str(value).isdecimal() else None
