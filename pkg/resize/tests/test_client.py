import asyncio
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from kubeletkit.core import KubeletKitError, UsageError
from kubeletkit.resize import ApiError, AsyncClient, Client, Outcome, resized

from .fakes import condition, container, pod, reported

OLD, NEW = pod(container(cpu="20m")), pod(container(cpu="25m"), generation=2)
UNSEEN, DONE = reported(NEW, OLD, observed=1), reported(NEW)
DEFERRED = reported(NEW, OLD, condition("Pending", "Deferred"))


class Script:
    """An API server that answers each list with the next of `lists`, then sends `changes`."""

    def __init__(self):
        self.lists, self.changes, self.writes = [UNSEEN], [], []
        self.kubelet = web.HTTPNotFound(text="404 page not found\n")

    async def handle(self, request):
        if request.method != "GET":
            self.writes.append((request.method, request.path_qs, await request.json()))
            return web.json_response(UNSEEN)
        if "/proxy/" in request.path:
            raise self.kubelet
        if "watch" in request.query:
            changes, self.changes = self.changes, []
            lines = (json.dumps({"type": kind, "object": obj}) + "\n" for kind, obj in changes)
            return web.Response(text="".join(lines))
        state = self.lists.pop(0) if len(self.lists) > 1 else self.lists[0]
        if isinstance(state, int):
            return web.json_response({"message": "refused"}, status=state)
        items = [state] if state else []
        return web.json_response({"metadata": {"resourceVersion": "5"}, "items": items})


@pytest.fixture
async def server(tmp_path):
    script, app = Script(), web.Application()
    app.router.add_route("*", "/{path:.*}", script.handle)
    async with TestServer(app) as running:
        script.address = str(running.make_url("")).rstrip("/")
        script.kubeconfig = tmp_path / "kubeconfig"
        config = {
            "current-context": "x",
            "contexts": [{"name": "x", "context": {"cluster": "x", "user": "x"}}],
            "clusters": [{"name": "x", "cluster": {"server": script.address}}],
            "users": [{"name": "x", "user": {}}],
        }
        script.kubeconfig.write_text(json.dumps(config))
        yield script


@pytest.fixture
async def client(server):
    async with AsyncClient(kubeconfig=server.kubeconfig) as opened:
        yield opened


@pytest.mark.parametrize(("method", "verb"), [("patch", "PATCH"), ("replace", "PUT")])
async def test_apply_names_the_pods_uid_and_the_precondition(server, client, method, verb):
    await client.apply(OLD, NEW, method=method, resource_version="7", dry_run=True)
    [(sent, path, body)] = server.writes
    assert (sent, path) == (verb, "/api/v1/namespaces/default/pods/p/resize?dryRun=All")
    assert (body["metadata"]["uid"], body["metadata"]["resourceVersion"]) == ("p", "7")


@pytest.mark.parametrize(
    ("through", "outcomes"),
    [((), ["waiting", "deferred"]), ([Outcome.DEFERRED], ["waiting", "deferred", "done"])],
)
async def test_the_caller_chooses_whether_a_deferral_ends_the_wait(
    server, client, through, outcomes
):
    server.changes = [("MODIFIED", state) for state in (DEFERRED, DEFERRED, DONE)]
    seen = []
    last = await client.wait(UNSEEN, through=through, on_change=seen.append)
    assert [each.outcome for each in seen] == outcomes
    assert last == seen[-1]


@pytest.mark.parametrize(
    ("state", "outcome"),
    [
        (None, "gone"),
        (DONE | {"metadata": DONE["metadata"] | {"uid": "its namesake"}}, "gone"),
        (reported(pod(container(cpu="30m"), generation=3)), "superseded"),
        (reported(pod(container(cpu="25m"), generation=3, tolerations=[{}])), "done"),
    ],
)
async def test_a_wait_follows_its_own_pod_and_its_own_values(server, client, state, outcome):
    server.lists = [state]
    assert (await client.wait(UNSEEN)).outcome == outcome


async def test_a_wait_outlasts_an_outage_and_an_expired_watch(server, client):
    server.lists, server.changes = [503, UNSEEN, DONE], [("ERROR", {"code": 410})]
    assert await client.wait(UNSEEN)


async def test_a_wait_without_the_right_to_watch_fails_at_once(server, client):
    server.lists = [403]
    with pytest.raises(ApiError, match="refused"):
        await client.wait(UNSEEN)


async def test_running_out_of_time_is_an_outcome(client):
    assert (await client.wait(UNSEEN, timeout=0.01)).outcome is Outcome.TIMED_OUT


async def test_a_missing_endpoint_is_told_from_a_missing_pod(server, client):
    with pytest.raises(KubeletKitError, match="KubeletAllocatedPodsEndpoint"):
        await client.allocated_pod(DONE)
    server.kubelet = web.HTTPNotFound(text="pod not found")
    assert await client.allocated_pod(DONE) is None


async def test_the_blocking_client_takes_an_official_one(server):
    from kubernetes.client import ApiClient, Configuration, CoreV1Api

    def script():
        with Client(CoreV1Api(ApiClient(Configuration(host=server.address)))) as client:
            return client.wait(client.apply(OLD, resized(OLD, cpu="25m")))

    server.lists = [DONE]
    assert await asyncio.to_thread(script)


async def test_the_blocking_client_opens_inside_an_event_loop_and_says_when_it_is_closed(server):
    with Client(kubeconfig=server.kubeconfig) as client:
        pass
    with pytest.raises(UsageError, match="not open"):
        client.get("p")
