"""The API server through the official `kubernetes` client, so that the judge does not use ours.

Calls go by path and carry raw JSON. The typed models are several times slower, and drop the
fields that they do not know.
"""

import asyncio
import contextlib
import itertools
import json
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import aiohttp
from kubernetes.aio.client import ApiClient, Configuration
from kubernetes.aio.stream import ws_client

from kubeletkit.core import KubeletKitError
from kubeletkit.internal.kube import ApiError, Credentials, url
from kubeletkit.internal.kube.resolve import find_credentials
from kubeletkit.internal.model import Json

__all__ = ["ApiError", "Client", "ExecResult", "connect", "ignoring", "url"]

_RETRIES = 10
_PATCH_TYPES = {"merge": "merge-patch", "strategic": "strategic-merge-patch", "json": "json-patch"}


@dataclass(frozen=True)
class ExecResult:
    code: int
    stdout: str
    stderr: str


@contextlib.asynccontextmanager
async def connect(kubeconfig: Path, context: str | None = None) -> AsyncIterator["Client"]:
    # The official loader would drop a kubeconfig's impersonation, and let its token expire.
    async with Client(await asyncio.to_thread(find_credentials, kubeconfig, context)) as client:
        yield client


class Client:
    """Keyword arguments are query parameters, as in `labelSelector="a=b"`. Raises `ApiError`."""

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        configuration = Configuration(host=credentials.server.rstrip("/"))
        configuration.connection_pool_maxsize = 0  # Each watch holds a connection.
        configuration.proxy = credentials.proxy
        configuration.proxy_headers = dict(credentials.proxy_headers or {})
        # The session's own settings are the only ones that reach a WebSocket too.
        session = {"proxy": credentials.proxy, "trust_env": False, "middlewares": [self._send]}
        configuration.client_session_kwargs = session
        self._api: Any = ApiClient(configuration)
        self._websockets: Any = ws_client.WsApiClient(configuration)  # type: ignore[no-untyped-call]
        self._websockets.rest_client = self._api.rest_client

    async def __aenter__(self) -> Self:
        with self._reaching():
            self._api.rest_client.ssl_context = (await self._credentials.identify(None)).tls
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._api.close()

    async def get(self, path: str, **query: object) -> Json:
        return await self._json("GET", path, query)

    async def find(self, path: str) -> Json | None:
        with ignoring(404):
            return await self.get(path)
        return None

    async def list(self, path: str, **query: object) -> Sequence[Json]:
        return (await self.get(path, **query))["items"] or []

    async def create(self, path: str, body: Json, **query: object) -> Json:
        return await self._json("POST", path, query, body)

    async def patch(self, path: str, body: object, kind: str = "merge") -> Json:
        return await self._json("PATCH", path, {}, body, f"application/{_PATCH_TYPES[kind]}+json")

    async def update(self, path: str, change: Callable[[Json], object]) -> Json:
        """Read the object, change it in place and PUT it. Only a conflict is tried again."""
        for _ in range(_RETRIES):
            change(current := await self.get(path))
            with ignoring(409):
                return await self._json("PUT", path, {}, current)
        raise ApiError(409, f"{path} changed under each of {_RETRIES} updates")

    async def delete(self, path: str, options: Json | None = None, **query: object) -> None:
        """Delete with these `DeleteOptions`, if it is still there."""
        with ignoring(404):
            await self._json("DELETE", path, query, options)

    async def text(self, path: str, **query: object) -> str:
        async with self._open("GET", path, query) as response:
            return await response.text(errors="replace")

    @contextlib.asynccontextmanager
    async def watch(
        self, path: str, **query: object
    ) -> AsyncIterator[AsyncIterator[tuple[str, Json]]]:
        """One watch, as (type, object) pairs. `Watched` outlasts its end."""
        query = {"watch": True, "timeoutSeconds": 30, **query}
        async with self._open("GET", path, query) as response:
            changes = (_change(json.loads(line)) async for line in response.content)
            async with contextlib.aclosing(changes):
                yield changes

    async def exec(self, path: str, container: str, command: Sequence[str]) -> ExecResult:
        query = {"container": container, "command": list(command), "stdout": True, "stderr": True}
        channels: defaultdict[int, bytes] = defaultdict(bytes)
        with self._reaching():
            request = await self._serialize("GET", path, query)
            opening = await self._websockets.call_api(*request, _preload_content=False)
            async with opening.response as socket:
                async for message in socket:
                    if isinstance(message.data, bytes) and message.data:
                        channels[message.data[0]] += message.data[1:]
        output = channels[ws_client.STDOUT_CHANNEL], channels[ws_client.STDERR_CHANNEL]
        stdout, stderr = (data.decode(errors="replace") for data in output)
        return ExecResult(exit_code(channels[ws_client.ERROR_CHANNEL]), stdout, stderr)

    async def _json(self, method: str, path: str, query: Json, *body: Any) -> Json:
        async with self._open(method, path, query, *body) as response:
            return dict(await response.json())

    @contextlib.asynccontextmanager
    async def _open(
        self, method: str, path: str, query: Json, *body: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        # The API server itself gives up on a call after 60 s.
        limit = aiohttp.ClientTimeout(query.get("timeoutSeconds", 60) + 10)
        with self._reaching():
            request = await self._serialize(method, path, query, *body)
            reply = await self._api.call_api(*request, _request_timeout=limit)
            async with reply.response as response:
                yield response

    async def _serialize(
        self, method: str, path: str, query: Json, body: Any = None, kind: str = "application/json"
    ) -> Any:
        given = [(key, value) for key, value in query.items() if value is not None]
        headers, formats = {"Content-Type": kind}, {"command": "multi"}
        return await self._api.param_serialize(
            method, path, None, given, headers, body, collection_formats=formats
        )

    async def _send(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """Authenticates a request, obeys `Retry-After` as client-go does, and raises a refusal."""
        request.headers.extend((await self._credentials.identify(None)).headers)
        request.server_hostname = self._credentials.server_name
        for attempt in itertools.count():
            response = await send(request)
            if response.status < 300:  # A redirect is refused: the credentials would follow it.
                break
            text = await response.text(errors="replace")
            delay = response.headers.get("Retry-After", "")
            if not delay.isdecimal() or attempt == _RETRIES:
                status = json.loads(text) if response.content_type == "application/json" else {}
                raise ApiError(response.status, status.get("message", text.strip()), status)
            await asyncio.sleep(int(delay))
        return response

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, OSError, ValueError) as error:
            # The full text of a proxy's refusal has its password.
            cause = getattr(error, "message", error) or type(error).__name__
            server = self._credentials.server
            raise ApiError(0, f"cannot reach the API server at {server}: {cause}") from error


@contextlib.contextmanager
def ignoring(status: int) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.status != status:
            raise


def _change(event: Json) -> tuple[str, Json]:
    kind, obj = event["type"], event["object"]
    if kind == "ERROR":
        raise ApiError(obj["code"], obj["message"], obj)
    return kind, obj


def exit_code(status: bytes) -> int:
    try:
        return int(ws_client.WsApiClient.parse_error_data(status))  # type: ignore[no-untyped-call]
    except (LookupError, ValueError):
        told = status.decode(errors="replace") or "the stream ended without a status"
        raise KubeletKitError(f"exec failed: {told}") from None
