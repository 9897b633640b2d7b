"""Serves the API by passing each request on to the custom resources that store it."""

import contextlib
import json
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import Any

import aiohttp
from aiohttp import web
from yarl import URL

from kubeletkit.core import UsageError
from kubeletkit.internal.documents import parse_documents
from kubeletkit.internal.kube import ApiError, Credentials, url
from kubeletkit.podgroups import translate
from kubeletkit.podgroups.names import API, GROUP, KINDS, STORED_API, STORED_GROUP

_JSON = "application/json"
_MERGE = "application/merge-patch+json"
_STRATEGIC = "application/strategic-merge-patch+json"
_VERBS = ["create", "delete", "deletecollection", "get", "list", "patch", "update", "watch"]
_MERGE_ATTEMPTS = 10
_OPENAPI = f"/openapi/v3/apis/{API}"


@contextlib.asynccontextmanager
async def routes(credentials: Credentials) -> AsyncIterator[list[web.RouteDef]]:
    connector = aiohttp.TCPConnector(limit=0, ssl=credentials.tls)
    timeout = aiohttp.ClientTimeout(connect=30)  # The caller decides how long a watch lasts.
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        relay = _Relay(session, credentials.server)
        resource = f"{{resource:{'|'.join(KINDS)}}}"
        collection = f"/apis/{API}/namespaces/{{namespace}}/{resource}"
        paths = (collection, collection + "/{name}", collection + "/{name}/{subresource:status}")
        yield [
            web.get(f"/apis/{API}", _discovery),
            web.get("/openapi/v3", _openapi_index),
            web.get(_OPENAPI, relay.openapi),
            web.get(f"/apis/{API}/{resource}", relay.handle),
            *(web.route("*", path, relay.handle) for path in paths),
        ]


async def _discovery(_: web.Request) -> web.Response:
    resources = [
        {"name": resource, "singularName": kind.lower(), "kind": kind, "verbs": _VERBS}
        for resource, kind in KINDS.items()
    ]
    status = {"name": "podgroups/status", "singularName": "", "kind": "PodGroup"}
    resources.append({**status, "verbs": ["get", "patch", "update"]})
    listed = [{**each, "namespaced": True} for each in resources]
    return web.json_response(
        {"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": API, "resources": listed}
    )


async def _openapi_index(_: web.Request) -> web.Response:
    return web.json_response({"paths": {f"apis/{API}": {"serverRelativeURL": _OPENAPI}}})


class _Relay:
    def __init__(self, session: aiohttp.ClientSession, server: str) -> None:
        self._session = session
        self._server = server

    async def openapi(self, _: web.Request) -> web.Response:
        async with self._send("GET", f"/openapi/v3/apis/{STORED_API}") as answer:
            text = (await answer.text()).replace(STORED_GROUP, GROUP)
        return web.Response(text=text, status=answer.status, content_type=_JSON)

    async def handle(self, request: web.Request) -> web.StreamResponse:
        # Built anew from its parts, so that no spelling of a name leads to another path.
        path = url(**request.match_info, api=STORED_API)
        body = await _body(request)
        if request.method in ("POST", "PUT") and isinstance(body, dict):
            # Only a custom resource has to say what it is.
            body = {"apiVersion": API, "kind": KINDS[request.match_info["resource"]], **body}
        if _content_type(request) != _STRATEGIC:
            async with self._forward(request, path, body, _content_type(request)) as answer:
                return await _respond(request, answer)
        for attempts_left in reversed(range(_MERGE_ATTEMPTS)):
            patch, pinned = await self._as_merge_patch(path, body)
            translate.refuse_directives(patch)
            async with self._forward(request, path, patch, _MERGE) as answer:
                if not (answer.status == 409 and pinned and attempts_left):
                    return await _respond(request, answer)
        raise AssertionError("the last attempt returns")

    async def _as_merge_patch(self, path: str, patch: Any) -> tuple[Any, bool]:
        """Also returns whether the result has a precondition that the caller did not ask for."""
        if not translate.needs_current(patch):
            return patch, False
        async with self._send("GET", path) as answer:
            current = await answer.json() if answer.ok else {}
        merged = translate.as_merge_patch(patch, current)
        metadata = merged.setdefault("metadata", {})
        if not current or not isinstance(metadata, dict) or "resourceVersion" in metadata:
            return merged, False
        metadata["resourceVersion"] = current["metadata"]["resourceVersion"]
        return merged, True

    def _forward(
        self, request: web.Request, path: str, body: Any, content_type: str
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        offered = request.headers.get("Accept", "").split(",")
        accepted = [each for each in offered if each.strip().startswith(_JSON)]
        headers = {
            "Accept": ",".join(accepted) or _JSON,
            "Content-Type": _JSON if body is None else content_type,
            "User-Agent": request.headers.get("User-Agent", ""),  # It names the field manager.
        }
        target = f"{path}?{request.rel_url.raw_query_string}"
        data = None if body is None else json.dumps(translate.inward(body)).encode()
        return self._send(request.method, target, data, headers)

    @contextlib.asynccontextmanager
    async def _send(
        self,
        method: str,
        target: str,
        data: bytes | None = None,
        headers: dict[str, str] | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(
                method,
                URL(self._server + target, encoded=True),
                data=data,
                headers={"Accept": _JSON, "Accept-Encoding": "identity", **(headers or {})},
                allow_redirects=False,
            ) as answer:
                yield answer
        except aiohttp.ClientError as error:
            raise ApiError(503, f"cannot reach the stored objects: {error}") from error


def _content_type(request: web.Request) -> str:
    """The Python client names none for a new object, and the API server then assumes JSON."""
    return request.content_type if request.headers.get("Content-Type") else _JSON


async def _body(request: web.Request) -> Any:
    data, content_type = await request.read(), _content_type(request)
    if data and not content_type.endswith(("json", "yaml")):
        raise ApiError(415, f"{API} is served as JSON here, not as {content_type}")
    documents = parse_documents(data, "the request")
    if len(documents) > 1:
        raise UsageError(f"expected one document in the request, found {len(documents)}")
    return documents[0] if documents else None


async def _respond(request: web.Request, answer: aiohttp.ClientResponse) -> web.StreamResponse:
    if not answer.content_type.endswith("json"):
        raise ApiError(answer.status if not answer.ok else 502, (await answer.text()).strip())
    passed = ("Content-Type", "Retry-After", "Warning")
    headers = [(key, value) for key in passed for value in answer.headers.getall(key, ())]
    # The API server reads any value but these two as true.
    watching = request.query.get("watch", "0").lower() not in ("0", "false")
    if not (
        watching and answer.ok and request.method == "GET" and "name" not in request.match_info
    ):
        body = _translated(await answer.read())
        return web.Response(status=answer.status, headers=headers, body=body)
    response = web.StreamResponse(headers=headers)
    await response.prepare(request)
    rest = b""
    # Once the head is sent, all that can be said of a failure is that the watch has ended.
    with contextlib.suppress(aiohttp.ClientError, ConnectionError):
        async for chunk in answer.content.iter_any():
            *events, rest = (rest + chunk).split(b"\n")
            await response.write(b"".join(map(_translated, events)))
    return response


def _translated(document: bytes) -> bytes:
    return json.dumps(translate.outward(json.loads(document))).encode() + b"\n"
