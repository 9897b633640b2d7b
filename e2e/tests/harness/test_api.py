"""The harness's client and watches, against a server that answers from a script."""

import asyncio
import contextlib
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from kubeletkit.e2e.harness import Watched
from kubeletkit.e2e.harness.api import ApiError, ExecResult, connect
from kubeletkit.internal.tasks import Tasks


@pytest.fixture
def scripted(tmp_path):
    """Gives a client and the requests so far. After the last reply, the server is silent."""

    @contextlib.asynccontextmanager
    async def serve(*replies):
        left, requests = list(replies), []

        async def answer(request):
            requests.append(request)
            reply = left.pop(0) if left else await asyncio.Future()
            return await reply(request) if callable(reply) else reply

        async with RawTestServer(answer) as server:
            config = {
                "clusters": [{"name": "c", "cluster": {"server": str(server.make_url(""))}}],
                "contexts": [{"name": "c", "context": {"cluster": "c"}}],
            }
            (tmp_path / "config").write_text(json.dumps(config))
            async with connect(tmp_path / "config", "c") as client:
                yield client, requests

    return serve


def item(name, version):
    return {"metadata": {"name": name, "resourceVersion": str(version)}}


def ok(version=1):
    return web.json_response(item("p", version))


def refusal(status, **headers):
    return web.json_response({"message": "no"}, status=status, headers=headers)


async def test_an_update_reads_again_after_a_conflict(scripted):
    seen = []
    async with scripted(ok(1), refusal(409), ok(2), ok(3)) as (client, requests):
        assert await client.update("/p", seen.append) == item("p", 3)
    assert seen == [item("p", 1), item("p", 2)]
    assert requests[0].headers["User-Agent"].startswith("OpenAPI-Generator/")


@pytest.mark.parametrize("status", [302, 403, 422, 500])
async def test_an_update_retries_nothing_but_a_conflict(scripted, status):
    async with scripted(ok(), refusal(status), ok(), ok()) as (client, _):
        with pytest.raises(ApiError, match="^no$") as raised:
            await client.update("/p", lambda now: None)
    assert raised.value.status == status


async def test_a_server_that_asks_for_a_retry_gets_one(scripted):
    async with scripted(refusal(429, **{"Retry-After": "0"}), ok()) as (client, _):
        assert await client.create("/p", {"a": 1}) == item("p", 1)


async def test_a_command_keeps_its_words_and_its_channels_apart(scripted):
    async def stream(request):
        await (socket := web.WebSocketResponse(protocols=["v4.channel.k8s.io"])).prepare(request)
        status = b'\3{"details": {"causes": [{"reason": "ExitCode", "message": "7"}]}}'
        for frame in (b"\1\xc3", b"\2err", b"\1\xa9", status):
            await socket.send_bytes(frame)
        await socket.close()
        return socket

    words = ["sh", "-c", "a+b &c=%20;/é"]
    async with scripted(stream, refusal(400)) as (client, requests):
        assert await client.exec("/exec", "main", words) == ExecResult(7, "é", "err")
        with pytest.raises(ApiError, match="^no$"):
            await client.exec("/exec", "main", words)
    assert requests[0].query.getall("command") == words


async def test_a_broken_watch_resumes_and_an_expired_one_lists_again(scripted):
    def listing(name, version):
        return web.json_response(item("", version) | {"items": [item(name, version)]})

    def event(kind, obj):
        return web.Response(text=json.dumps({"type": kind, "object": obj}) + "\n")

    expired = event("ERROR", {"code": 410, "message": "too old"})
    script = listing("a", 1), event("ADDED", item("b", 2)), refusal(503), expired, listing("c", 9)
    async with scripted(*script) as (client, requests), Tasks() as tasks:
        tasks.spawn((watched := Watched(client, "/pods")).run())
        await watched.until(lambda all: all.keys() == {"a", "b"}, "the event")
        await watched.until(lambda all: all.keys() == {"c"}, "the second list")
    assert [r.query.get("resourceVersion") for r in requests[:5]] == [None, "1", "2", "2", None]
