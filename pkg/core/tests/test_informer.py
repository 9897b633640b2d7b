"""How the informer and the event recorder treat an API server that is in trouble."""

import asyncio
import contextlib
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from kubeletkit.internal.kube import ApiError, Events, Informer, connect, url
from kubeletkit.internal.tasks import Backoff, Tasks


def obj(uid, version):
    return {"metadata": {"uid": uid, "name": uid, "resourceVersion": version}}


def listing(version, *items):
    return [{"metadata": {"resourceVersion": version}, "items": items}]


def added(uid, version):
    return {"type": "ADDED", "object": obj(uid, version)}


def failure(code, **status):
    return {"type": "ERROR", "object": {"code": code, **status}}


@pytest.fixture
def delays(monkeypatch):
    """The delays that were asked for. None is waited out."""
    asked = []

    async def sleep(self, at_least=0):
        asked.append(max(self.next(), at_least))
        await asyncio.sleep(0)

    monkeypatch.setattr(Backoff, "sleep", sleep)
    return asked


@pytest.fixture
def follow(tmp_path, delays):
    @contextlib.asynccontextmanager
    async def follow(*replies):
        """Run an informer until it asks for more than `replies`: each a status or JSON lines.

        Gives the informer, and for each request "list" or the version that it watched from.
        """
        script, requests, spent = list(replies), [], asyncio.Event()

        async def handle(request):
            requests.append(request.query.get("resourceVersion", "list"))
            if not script:
                spent.set()
                await asyncio.Event().wait()
            if isinstance(reply := script.pop(0), int):
                return web.json_response({"message": "no"}, status=reply)
            return web.Response(text="".join(json.dumps(line) + "\n" for line in reply))

        async with RawTestServer(handle) as server:
            config = {
                "current-context": "c",
                "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
                "clusters": [{"name": "c", "cluster": {"server": str(server.make_url(""))}}],
                "users": [{"name": "u", "user": {"token": "t"}}],
            }
            (tmp_path / "config").write_text(json.dumps(config))
            async with connect(tmp_path / "config") as client, Tasks() as tasks:
                informer = Informer(client, url("pods"))
                tasks.spawn(informer.run())
                await spent.wait()
                yield informer, requests

    return follow


@pytest.mark.parametrize("trouble", [500, 403, [failure(429)], [failure(504)], []])
async def test_a_broken_watch_resumes_from_the_last_version_without_a_list(follow, trouble):
    bookmark = {"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "9"}}}
    async with follow(listing("1"), [added("a", "2"), bookmark], trouble) as (informer, requests):
        assert requests == ["list", "1", "9", "9"]
        assert list(informer.objects) == ["a"]


@pytest.mark.parametrize(
    "trouble",
    [
        410,
        [failure(410)],
        [failure(504, message="Timeout: Too large resource version: 7, current: 3")],
        [failure(504, details={"causes": [{"reason": "ResourceVersionTooLarge"}]})],
    ],
)
async def test_a_version_that_is_too_old_or_too_new_needs_a_list(follow, trouble):
    async with follow(listing("7", obj("a", "7")), trouble, listing("3")) as (informer, requests):
        assert requests == ["list", "7", "list", "3"]
        assert (informer.objects, informer.error) == ({}, None)


async def test_the_informer_waits_as_long_as_the_server_asks(follow, delays):
    async with follow(listing("1"), [failure(429, details={"retryAfterSeconds": 77})]):
        assert delays == [77]


async def test_an_event_before_each_failure_does_not_reset_the_back_off(follow, delays):
    watches = ([added("a", str(n)), failure(500)] for n in range(2, 14))
    async with follow(listing("1"), *watches):
        assert delays[-1] > 10


@pytest.mark.parametrize(
    "odd",
    [
        {},
        {"metadata": {"resourceVersion": "5"}},
        {"metadata": None, "items": []},
        *listing("5", "text"),
        *listing("5", {}),
        *listing("5", {"metadata": {"uid": "b"}}),
    ],
)
async def test_a_list_of_the_wrong_shape_is_retried_and_changes_nothing(follow, odd):
    async with follow(listing("1", obj("a", "1")), 410, [odd]) as (informer, requests):
        assert requests == ["list", "1", "list", "list"]
        assert (list(informer.objects), informer.error.transient) == (["a"], True)


@pytest.mark.parametrize(
    "odd",
    [
        {"type": "ADDED", "object": []},
        {"type": "ADDED", "object": {"metadata": {"resourceVersion": "2"}}},
    ],
)
async def test_an_event_of_the_wrong_shape_is_asked_for_again(follow, odd):
    async with follow(listing("1"), [odd]) as (informer, requests):
        assert (requests, informer.objects) == (["list", "1", "1"], {})


async def test_a_refusal_is_kept_until_a_watch_opens(follow):
    async with follow(403, listing("1")) as (informer, _):
        assert informer.error.status == 403
    async with follow(403, listing("1"), []) as (informer, _):
        assert informer.error is None


async def test_an_event_waits_as_long_as_the_server_asks_and_an_expired_one_is_made_anew(delays):
    errors = [ApiError(429, "busy", retry_after=77), None, ApiError(404, "expired"), None]
    counts = asyncio.Queue()

    class Client:
        async def create(self, path, body):
            counts.put_nowait(body["count"])
            if error := errors.pop(0):
                raise error

        patch = create

    events = Events(Client(), "kubelet")
    for _ in range(2):
        events.emit(obj("a", "1"), "Warning", "Failed", "again")
    async with Tasks() as tasks:
        tasks.spawn(events.run())
        assert [await counts.get() for _ in range(4)] == [1, 1, 2, 1]
    assert delays == [77]
