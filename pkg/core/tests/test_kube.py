"""The API adapter against a scripted HTTP server. The e2e suites run it against a real one."""

import asyncio
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from kubeletkit.core import UsageError
from kubeletkit.internal.kube import ApiError, Events, Informer, Unreachable, as_json, connect, url
from kubeletkit.internal.tasks import Tasks


class Server:
    def __init__(self):
        self.requests = asyncio.Queue()
        self.replies = asyncio.Queue()

    def reply(self, *documents, status=200):
        self.replies.put_nowait((status, "".join(json.dumps(d) + "\n" for d in documents)))

    async def handle(self, request):
        self.requests.put_nowait((request, await request.text()))
        status, text = await self.replies.get()
        return web.Response(status=status, text=text)


def kubeconfig(directory, address, **user):
    path = directory / "kubeconfig"
    config = {
        "current-context": "here",
        "contexts": [{"name": "here", "context": {"cluster": "c", "user": "u", "namespace": "ns"}}],
        "clusters": [{"name": "c", "cluster": {"server": str(address)}}],
        "users": [{"name": "u", "user": user}],
    }
    path.write_text(json.dumps(config))
    return path


@pytest.fixture
async def server():
    server = Server()
    async with RawTestServer(server.handle) as server.http:
        yield server


@pytest.fixture
async def client(server, tmp_path):
    async with connect(kubeconfig(tmp_path, server.http.make_url(""))) as client:
        yield client


def obj(uid, version):
    return {"metadata": {"uid": uid, "name": uid, "namespace": "ns", "resourceVersion": version}}


def listing(version, *items):
    return {"metadata": {"resourceVersion": version}, "items": items}


async def test_a_name_cannot_reach_another_path(server, client):
    server.reply(obj("a", "1"))
    await client.get(url("pods", client.namespace, "../secrets/x?y"))
    request, _ = await server.requests.get()
    assert request.raw_path == "/api/v1/namespaces/ns/pods/..%2Fsecrets%2Fx%3Fy"


@pytest.mark.parametrize("name", ["", ".", ".."])
def test_a_name_that_would_mean_the_collection_is_refused(name):
    with pytest.raises(UsageError):
        url("pods", "ns", name)


async def test_a_refusal_carries_the_servers_words(server, client):
    server.reply({"reason": "Invalid", "message": "no such thing"}, status=422)
    with pytest.raises(ApiError, match="^no such thing$") as raised:
        await client.create(url("pods"), {})
    assert (raised.value.status, raised.value.reason) == (422, "Invalid")


async def test_deleting_what_is_gone_is_no_error(server, client):
    server.reply({}, status=404)
    assert await client.delete(url("pods", "ns", "p")) is None


async def test_a_server_that_is_down_is_named(server, client):
    await server.http.close()
    with pytest.raises(Unreachable, match="cannot reach the API server at http://127.0.0.1"):
        await client.get(url("pods"))


async def test_an_informer_catches_up_after_an_expired_watch(server, client):
    server.reply(listing("2", obj("a", "1"), obj("b", "2")))
    server.reply(
        {"type": "MODIFIED", "object": obj("a", "3")}, {"type": "ERROR", "object": {"code": 410}}
    )
    server.reply(listing("5", obj("a", "3"), obj("c", "5")))
    changes = asyncio.Queue()
    informer = Informer(client, url("pods"), lambda *change: changes.put_nowait(change))
    async with Tasks() as tasks:
        tasks.spawn(informer.run())
        assert [await changes.get() for _ in range(5)] == [
            (None, obj("a", "1")),
            (None, obj("b", "2")),
            (obj("a", "1"), obj("a", "3")),
            (obj("b", "2"), None),
            (None, obj("c", "5")),
        ]


async def test_a_repeated_event_is_counted_and_an_outage_loses_none(server, client):
    events = Events(client, "kubelet")
    for status in (503, 201, 200):
        server.reply({}, status=status)
    for _ in range(2):
        events.emit(obj("a", "1"), "Warning", "Failed", "again")
    async with Tasks() as tasks:
        tasks.spawn(events.run())
        sent = [await server.requests.get() for _ in range(3)]
    assert [(request.method, json.loads(body)["count"]) for request, body in sent] == [
        ("POST", 1),
        ("POST", 1),
        ("PATCH", 2),
    ]


def test_a_model_of_the_official_client_becomes_its_json():
    from kubernetes.client import V1ObjectMeta, V1Pod

    model = V1Pod(metadata=V1ObjectMeta(resource_version="7"))
    assert as_json(model) == {"metadata": {"resourceVersion": "7"}}
