"""How an informer that runs on every node spares the API server."""

import asyncio
import contextlib
import ssl
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from kubeletkit.internal.kube import Client, Credentials, Informer, url
from kubeletkit.internal.kube import client as _client
from kubeletkit.internal.kube import informer as _informer
from kubeletkit.internal.kube.credentials import Identity
from kubeletkit.internal.tasks import Backoff, Tasks

TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class Server:
    """Each watch sends one event, and then ends as the next step of the script says.

    The informer's clock moves only here, and its pauses are noted but not waited out.
    """

    def __init__(self):
        self.now, self.version, self.upgrades = 0.0, 1, True
        self.requests, self.terms, self.pauses, self.script = [], [], [], []
        self.spent, self.heard = asyncio.Event(), asyncio.Event()

    async def handle(self, request):
        if "watch" not in request.query:
            self.requests.append("list")
            metadata = {"resourceVersion": str(self.version)}
            return web.json_response({"metadata": metadata, "items": []})
        long = "Upgrade" in request.headers
        self.requests.append(f"{'long' if long else 'short'} {request.query['resourceVersion']}")
        if long and not (self.upgrades and request.headers.get("Origin")):
            return web.Response(status=400)
        if not self.script:
            self.spent.set()
            await asyncio.Event().wait()
        if isinstance(step := self.script.pop(0), int):
            return web.Response(status=step)
        self.terms.append(term := int(request.query["timeoutSeconds"]))
        response = web.WebSocketResponse(autoping=False) if long else web.StreamResponse()
        await response.prepare(request)
        self.version += 1
        metadata = f'{{"uid": "a", "resourceVersion": "{self.version}"}}'
        event = f'{{"type": "ADDED", "object": {{"metadata": {metadata}}}}}\n'
        self.heard.clear()
        await (response.send_str(event) if long else response.write(event.encode()))
        await self.heard.wait()
        self.now += term if step == "full term" else 5
        if step == "reset":
            request.transport.abort()
        elif step == "silence":
            await asyncio.Event().wait()
        return response


@pytest.fixture
def follow(monkeypatch):
    async def identify(_):
        return Identity(TLS, ())

    async def follow(*script, per_node=True, upgrades=True):
        server = Server()
        server.script, server.upgrades = list(script), upgrades

        async def sleep(backoff, at_least=0):
            server.pauses.append(backoff.next(at_least=at_least))

        monkeypatch.setattr(Backoff, "sleep", sleep)
        monkeypatch.setattr(_informer, "time", SimpleNamespace(monotonic=lambda: server.now))
        async with contextlib.AsyncExitStack() as stack:
            address = (await stack.enter_async_context(RawTestServer(server.handle))).make_url("")
            client = await stack.enter_async_context(
                Client(Credentials(str(address), TLS, identify))
            )
            tasks = await stack.enter_async_context(Tasks())
            informer = Informer(
                client, url("pods"), lambda *_: server.heard.set(), per_node=per_node
            )
            tasks.spawn(informer.run())
            await server.spent.wait()
        return server

    return follow


async def test_idle_it_only_renews_its_watch_at_once_and_minutes_apart(follow):
    server = await follow(*["full term"] * 3)
    assert server.requests == ["list", "short 1", "long 2", "long 3", "long 4"]
    assert min(server.terms[1:]) >= 300
    assert max(server.pauses) < 1


async def test_behind_a_proxy_without_websockets_it_keeps_short_watches(follow):
    server = await follow(*["full term"] * 3, upgrades=False)
    assert server.requests == ["list", "short 1", "long 2", "short 2", "short 3", "short 4"]


async def test_a_long_watch_whose_pings_go_unanswered_is_replaced_at_once(follow, monkeypatch):
    assert _client._PING_SECONDS * 1.5 < 40
    monkeypatch.setattr(_client, "_PING_SECONDS", 0.5)
    server = await follow("full term", "silence")
    assert server.requests[:3] == ["list", "short 1", "long 2"]
    assert server.requests[3].startswith("short")
    assert max(server.pauses) < 1


@pytest.mark.parametrize("before", [[], ["full term"]], ids=["short", "long"])
@pytest.mark.parametrize("ending", ["reset", "shutdown"])
async def test_after_a_restart_it_resumes_without_a_list_but_not_at_once(follow, before, ending):
    server = await follow(*before, ending)
    assert server.requests[1:].count("list") == 0
    assert server.requests[-1] == f"short {server.version}"
    assert 1 <= server.pauses[-1] <= 12.5


async def test_its_tries_after_a_break_are_spread_over_seconds(follow):
    server = await follow(*["reset"] * 50)
    assert len({int(pause) for pause in server.pauses}) > 4


async def test_each_try_during_an_outage_is_spread_and_the_list_that_ends_it_is_not(follow):
    server = await follow("reset", 503, 503, 410)
    assert server.requests[-2] == "list"
    assert [pause >= 1 for pause in server.pauses] == [True, True, True, False]


async def test_any_other_informer_comes_back_at_once(follow):
    server = await follow("full term", "reset", per_node=False)
    assert server.requests == ["list", "short 1", "short 2", "short 3"]
    assert max(server.pauses) < 1
