"""What the client makes of busy, silent, redirecting and confused servers."""

import asyncio
import contextlib
import json
import socket
import ssl

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from hypothesis import given
from hypothesis import strategies as st

from kubeletkit.internal.kube import ApiError, Client, Credentials, Unreachable, url
from kubeletkit.internal.kube import client as _client
from kubeletkit.internal.kube import replies as _replies
from kubeletkit.internal.kube.credentials import Identity, bearer

POD = {"metadata": {"name": "p", "uid": "u", "resourceVersion": "1"}}
ONE, ALL = url("pods", "ns", "p"), url("pods", "ns")
TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def reply(status=200, body=POD, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return web.json_response(body, status=status, headers=headers)


@contextlib.asynccontextmanager
async def scripted(*replies, tokens=("t",)):
    """A client, and the requests that it made. A rejected token gives way to the next, if any."""
    seen, replies, tokens = [], iter(replies), list(tokens)

    async def handle(request):
        seen.append((request, await request.text()))
        answer = next(replies)
        return answer if isinstance(answer, web.Response) else await answer(request)

    async def identify(rejected):
        if rejected and tokens[1:]:
            del tokens[0]
        return Identity(TLS, bearer(tokens[0]))

    async with (
        RawTestServer(handle) as server,
        Client(Credentials(str(server.make_url("")), TLS, identify)) as client,
    ):
        yield client, seen


async def watch(client):
    async with client.watch(ALL) as changes:
        return [change async for change in changes]


@pytest.fixture
def waits(monkeypatch):
    waits, sleep = [], asyncio.sleep

    async def skip(seconds):
        if seconds >= 1:
            waits.append(seconds)
        await sleep(0)

    monkeypatch.setattr(asyncio, "sleep", skip)
    return waits


async def test_a_write_is_sent_again_after_the_time_that_the_server_names(waits):
    busy = reply(429, Retry_After="7"), reply(503, Retry_After="2")
    async with scripted(*busy, reply()) as (client, seen):
        assert await client.patch(ONE, {"a": 1}) == POD
    assert (waits, [body for _, body in seen]) == ([7, 2], ['{"a":1}'] * 3)


async def test_after_ten_retries_the_caller_is_told_how_long_to_wait(waits):
    async with scripted(*(reply(429, Retry_After="3") for _ in range(11))) as (client, seen):
        with pytest.raises(ApiError) as raised:
            await watch(client)
    assert (len(seen), raised.value.status, raised.value.retry_after) == (11, 429, 3)


@pytest.mark.parametrize(
    ("status", "body", "headers", "retry_after"),
    [
        (429, {}, {}, None),
        (429, {"details": {"retryAfterSeconds": 4}}, {}, 4),
        (503, {"details": []}, {"Retry_After": "soon"}, None),
        (409, {}, {"Retry_After": "1"}, 1),
    ],
)
async def test_other_refusals_are_the_callers_to_retry(status, body, headers, retry_after):
    async with scripted(reply(status, body, **headers)) as (client, seen):
        with pytest.raises(ApiError) as raised:
            await client.get(ONE)
    assert (len(seen), raised.value.status, raised.value.retry_after) == (1, status, retry_after)


@pytest.mark.parametrize(("tokens", "sent"), [("a", "a"), ("abc", "ab")])
async def test_a_401_is_tried_once_more_if_there_are_newer_credentials(tokens, sent):
    async with scripted(reply(401), reply(401), tokens=tokens) as (client, seen):
        with pytest.raises(ApiError, match="401"):
            await client.get(ONE)
    assert [r.headers["Authorization"] for r, _ in seen] == [f"Bearer {each}" for each in sent]


async def test_a_websocket_renews_its_credentials_too():
    async def accept(request):
        connection = web.WebSocketResponse()
        await connection.prepare(request)
        await connection.send_str(request.headers["Authorization"])
        return connection

    async with (
        scripted(reply(401), accept, tokens="ab") as (client, _),
        client.websocket(ONE, []) as connection,
    ):
        assert await connection.receive_str() == "Bearer b"


async def test_a_redirect_within_the_server_keeps_method_body_and_credentials():
    async with scripted(reply(307, Location="/moved"), reply()) as (client, seen):
        await client.replace(ONE, {})
    request, body = seen[1]
    assert (request.method, request.path, body) == ("PUT", "/moved", "{}")
    assert request.headers["Authorization"] == "Bearer t"


async def test_a_redirect_to_another_server_is_refused():
    async with (
        scripted(reply()) as (other, seen),
        scripted(reply(307, Location=other.credentials.server + ONE)) as (client, _),
    ):
        with pytest.raises(ApiError, match="refused to follow a redirect"):
            await client.get(ONE)
    assert not seen


async def test_a_redirect_cannot_turn_a_write_into_a_read():
    async with scripted(reply(302, Location=ONE), reply()) as (client, _):
        with pytest.raises(ApiError, match="refused to follow a redirect"):
            await client.create(ALL, {})


async def falls_silent(request):
    await web.StreamResponse().prepare(request)
    await asyncio.Event().wait()


async def test_silence_ends_a_call_or_a_watch_within_45_seconds(monkeypatch):
    limits, request = [], aiohttp.ClientSession.request

    def hurried(session, *args, timeout, **options):
        limits.append(timeout.sock_read)
        return request(session, *args, timeout=aiohttp.ClientTimeout(sock_read=0.05), **options)

    monkeypatch.setattr(aiohttp.ClientSession, "request", hurried)
    async with scripted(falls_silent, falls_silent) as (client, _):
        for ask in (client.get(ONE), watch(client)):
            with pytest.raises(Unreachable):
                await ask
    assert all(max(_client.WATCH_SECONDS) < limit < 45 for limit in limits)


async def test_the_kernel_probes_an_idle_connection():
    async with scripted(falls_silent) as (client, _), client.stream("GET", ALL) as response:
        connection = response.connection.transport.get_extra_info("socket")
        assert connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        idle = getattr(socket, "TCP_KEEPIDLE", None) or socket.TCP_KEEPALIVE
        first, interval, count = (
            connection.getsockopt(socket.IPPROTO_TCP, option)
            for option in (idle, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT)
        )
    assert first + interval * count < 45


def listing(items):
    return {"metadata": {"resourceVersion": "1"}, "items": items}


ASK = {
    "get": lambda client: client.get(ONE),
    "create": lambda client: client.create(ALL, {}),
    "resize": lambda client: client.patch(ONE + "/resize", {}),
    "namespace": lambda client: client.get(url("namespaces", None, "ns", "status")),
    "version": lambda client: client.get("/version"),
    "collection": lambda client: client.get(ALL),
    "list": lambda client: client.list(ALL),
    "watch": watch,
}


@pytest.mark.parametrize(
    ("ask", "body"),
    [
        *((ask, body) for ask in ASK for body in ({}, [], "ok", {"metadata": None})),
        ("get", {"kind": "Status", "metadata": {}, "status": "Failure"}),
        ("get", {**POD, "spec": []}),
        ("list", POD),
        ("list", listing({})),
        ("list", listing([None])),
        ("collection", {"items": []}),
        ("collection", listing([{"metadata": {"name": "p"}}])),
        ("watch", {"type": "ADDED", "object": {}}),
        ("watch", {"type": "CHANGED", "object": POD}),
        ("watch", {"type": "BOOKMARK", "object": {"metadata": {}}}),
        ("watch", {"type": "ERROR", "object": "oops"}),
        ("watch", {"type": "ERROR", "object": {"code": "410"}}),
    ],
)
async def test_a_reply_of_the_wrong_shape_is_an_error_to_retry(ask, body):
    async with scripted(reply(body=body)) as (client, _):
        with pytest.raises(ApiError) as raised:
            await ASK[ask](client)
    assert raised.value.transient


async def test_what_is_rightly_empty_or_nameless_passes():
    bookmark = {"metadata": {"resourceVersion": "2"}}
    lines = web.Response(text="\n" + json.dumps({"type": "BOOKMARK", "object": bookmark}))
    async with scripted(reply(body=listing(None)), reply(body={}), lines) as (client, _):
        assert await client.list(ALL) == []
        assert await client.get(url("nodes", None, "n", "proxy/configz")) == {}
        assert await watch(client) == [("BOOKMARK", bookmark)]


KEYS = st.sampled_from(["type", "object", "metadata", "items", "uid", "resourceVersion", "code"])
VALUES = st.recursive(
    st.sampled_from([None, 1, "ADDED", "ERROR", POD]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner),
)


@given(st.dictionaries(KEYS, VALUES))
def test_whatever_passes_can_be_read(body):
    with contextlib.suppress(ApiError):
        assert _replies.change(json.dumps(body).encode())[1]["metadata"]["resourceVersion"]
    with contextlib.suppress(ApiError):
        passed = _replies.checked("GET", ALL, body)
        assert all(item["metadata"]["uid"] for item in passed["items"] or ())
