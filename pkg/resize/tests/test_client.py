import asyncio
import json

import pytest
from aiohttp import ServerTimeoutError, web
from aiohttp.test_utils import TestServer

from kubeletkit.core import KubeletKitError, UsageError
from kubeletkit.internal.tasks import Backoff
from kubeletkit.resize import ApiError, AsyncClient, Client, Outcome, _waiting, resized

from .fakes import condition, container, pod, reported

OLD, NEW = pod(container(cpu="20m")), pod(container(cpu="25m"), generation=2)
UNSEEN, DONE = reported(NEW, OLD, observed=1), reported(NEW)
DEFERRED = reported(NEW, OLD, condition("Pending", "Deferred"))


class Script:
    """An API server that answers each list with the next of `lists`, then sends `changes`.

    Watches take what `watches` holds first. A response among either is sent as it is.
    """

    def __init__(self):
        self.lists, self.changes, self.watches, self.writes = [UNSEEN], [], [], []
        self.reads, self.stored = [], UNSEEN
        self.version, self.refusal = "v1.34.3", None
        self.kubelet = web.HTTPNotFound(text="404 page not found\n")

    async def handle(self, request):
        if request.method != "GET":
            self.writes.append((request.method, request.path_qs, await request.json()))
            if self.refusal:
                return web.json_response({"kind": "Status", **self.refusal}, status=404)
            return web.json_response(self.stored)
        if request.path == "/version":
            return web.json_response({"gitVersion": self.version})
        if "/proxy/" in request.path:
            raise self.kubelet
        if "watch" in request.query:
            self.reads.append(f"watch from {request.query['resourceVersion']}")
            if self.watches:
                changes = self.watches.pop(0)
            else:
                changes, self.changes = self.changes, []
            if isinstance(changes, web.Response):
                return changes
            lines = (json.dumps({"type": kind, "object": obj}) + "\n" for kind, obj in changes)
            return web.Response(text="".join(lines))
        self.reads.append("list")
        state = self.lists.pop(0) if len(self.lists) > 1 else self.lists[0]
        if isinstance(state, web.Response):
            return state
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


async def test_a_watch_resumes_where_it_ended_without_a_new_list(server, client):
    bookmark = {"metadata": {"resourceVersion": "9"}}
    outage = web.json_response({"message": "down"}, status=503)
    server.watches = [[], [("BOOKMARK", bookmark)], outage, [("MODIFIED", DONE)]]
    assert await client.wait(UNSEEN)
    assert server.reads == ["list", *(f"watch from {version}" for version in "5599")]


async def test_a_watch_that_goes_silent_is_followed_by_a_new_read(server, client, monkeypatch):
    async def stall():
        raise ServerTimeoutError

    monkeypatch.setattr("kubeletkit.internal.kube.client._Changes.__anext__", lambda _: stall())
    server.lists = [UNSEEN, DONE]
    assert await client.wait(UNSEEN, timeout=30)
    assert server.reads == ["list", "watch from 5", "list"]


async def test_a_wait_pauses_for_as_long_as_the_server_asks(server, client, monkeypatch):
    pauses = []
    monkeypatch.setattr(Backoff, "next", lambda _, at_least: pauses.append(at_least) or 0)
    busy = {"code": 429, "details": {"retryAfterSeconds": 30}}
    server.watches = [[("ERROR", busy)], [("MODIFIED", DONE)]]
    assert await client.wait(UNSEEN)
    assert pauses[0] == 30


NOT_PODS = [
    {},
    {"kind": "Status", "metadata": {"resourceVersion": "6"}},
    DONE | {"metadata": {"name": "p", "resourceVersion": "6"}},
    DONE | {"spec": None},
    DONE | {"status": {"conditions": ["Ready"]}},
    DONE | {"status": {"observedGeneration": "two"}},
]


@pytest.mark.parametrize("junk", [*NOT_PODS, {"metadata": {"resourceVersion": "6"}, "items": [1]}])
async def test_a_wait_outlasts_replies_of_the_wrong_shape(server, client, junk):
    server.lists = [web.json_response(junk), UNSEEN, DONE]
    server.watches = [[("MODIFIED", junk)]]
    assert await client.wait(UNSEEN)


@pytest.mark.parametrize(
    "line",
    ["<html>", "[]", "{}", '{"type": "ADDED", "object": 1}', '{"type": "ERROR", "object": null}'],
)
async def test_a_wait_outlasts_a_watch_that_sends_no_events(server, client, line):
    server.lists, server.watches = [UNSEEN, DONE], [web.Response(text=f"{line}\n")]
    assert await client.wait(UNSEEN)


@pytest.mark.parametrize("junk", NOT_PODS)
async def test_a_reply_that_is_no_pod_is_the_servers_fault(server, client, junk):
    server.stored = junk
    with pytest.raises(ApiError, match="API server") as raised:
        await client.apply(OLD, NEW)
    assert raised.value.transient


async def test_what_on_change_raises_reaches_the_caller(client):
    with pytest.raises(KeyError, match="mine"):
        await client.wait(UNSEEN, on_change=lambda _: {}["mine"])


def on_1_33(reason, message, **fields):
    """What a kubelet that reports no generations says of NEW, or of the resize before it."""
    if reason == "Error":
        return reported(NEW, NEW, condition("InProgress", reason, None, message), observed=0)
    return reported(NEW, OLD, condition("Pending", reason, None, message) | fields, observed=0)


UNCREATED = reported(NEW, observed=0)
UNCREATED["status"]["containerStatuses"] = [{"name": "c1", "state": {"waiting": {}}}]
TOO_LARGE = "Node didn't have enough capacity: cpu, requested: {}, capacity: 24"
DOUBTFUL = [
    (on_1_33("Infeasible", "the CPUs are pinned"), "infeasible"),
    (on_1_33("Infeasible", TOO_LARGE.format(99)), "infeasible"),
    (on_1_33("Deferred", ""), "deferred"),
    (on_1_33("Error", "the runtime refused"), "error"),
    (UNCREATED, "done"),
]


@pytest.mark.parametrize("before", [state for state, _ in DOUBTFUL])
async def test_a_verdict_that_may_be_older_than_the_resize_is_held_back(
    server, client, monkeypatch, before
):
    monkeypatch.setattr(_waiting, "GRACE_SECONDS", 3600)
    server.lists, server.changes = [before], [("MODIFIED", reported(NEW, observed=0))]
    assert str(await client.wait(before)) == "done"


@pytest.mark.parametrize(("state", "outcome"), DOUBTFUL)
async def test_a_verdict_that_stands_is_reported_in_the_end(
    server, client, monkeypatch, state, outcome
):
    monkeypatch.setattr(_waiting, "GRACE_SECONDS", 0)
    server.lists = [state]
    assert (await client.wait(state)).outcome == outcome


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (on_1_33("Infeasible", TOO_LARGE.format(25)), on_1_33("Infeasible", TOO_LARGE.format(25))),
        (on_1_33("Infeasible", "pinned"), on_1_33("Infeasible", "pinned", lastProbeTime="later")),
        (reported(NEW, OLD, observed=0), on_1_33("Infeasible", "pinned")),
    ],
    ids=["names this size", "renewed", "new"],
)
async def test_a_verdict_on_this_resize_needs_no_grace(server, client, monkeypatch, before, after):
    monkeypatch.setattr(_waiting, "GRACE_SECONDS", 3600)
    server.lists = [after]
    assert (await client.wait(before)).outcome == "infeasible"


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


@pytest.mark.parametrize(
    ("version", "details", "message"),
    [
        ("v1.32.3", {}, "resizing a pod needs Kubernetes 1.33 or later, and this is v1.32.3: no"),
        ("v1.32.3", {"name": "p"}, "no"),
        ("v1.34.3", {}, "no"),
    ],
)
async def test_a_server_without_the_subresource_is_named(server, client, version, details, message):
    server.version, server.refusal = version, {"message": "no", "details": details}
    with pytest.raises(ApiError) as raised:
        await client.apply(OLD, NEW)
    assert (raised.value.status, raised.value.message) == (404, message)


async def test_nothing_is_stored_if_the_server_would_drop_the_pod_level_part(server, client):
    desired = resized(OLD, cpu="25m", pod_cpu="1")
    with pytest.raises(ApiError, match=r"needs Kubernetes 1\.36"):
        await client.apply(OLD, desired)
    server.stored = desired
    assert await client.apply(OLD, desired) == desired
    assert ["dryRun" in path for _, path, _ in server.writes] == [True, True, False]
