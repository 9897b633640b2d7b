"""`pods` and `resize_all`."""

import asyncio
import signal
import threading

import pytest

from kubeletkit.core import UsageError
from kubeletkit.internal.blocking import Blocking
from kubeletkit.resize import ApiError, AsyncClient, Client, Outcome, resized

from .api_server import ApiServer, refusal, until

OLD = {"cpu": "10m", "memory": "1Mi"}
NEW = OLD | {"cpu": "600m"}


def grow(pod):
    return resized(pod, cpu="600m")


def defers(pod):
    return "Deferred" if pod["spec"]["containers"][0]["resources"]["limits"] == NEW else "done"


def outcomes(results):
    return [str(result.verdict.outcome) for result in results]


@pytest.fixture
async def api(tmp_path):
    async with ApiServer().serving(tmp_path / "kubeconfig") as server:
        yield server


@pytest.fixture
async def client(api):
    async with AsyncClient(kubeconfig=api.kubeconfig) as opened:
        yield opened


def owned_by(uid, controller=True):
    return {"ownerReferences": [{"uid": uid, "controller": controller}]}


@pytest.mark.parametrize(
    ("target", "path", "owned"),
    [
        ("deploy/w", "apps/v1/namespaces/default/deployments", ["old", "new"]),
        ("Deployment.apps/w", "apps/v1/namespaces/default/deployments", ["old", "new"]),
        ("sts/w", "apps/v1/namespaces/default/statefulsets", ["direct"]),
        ("ds/w", "apps/v1/namespaces/default/daemonsets", ["direct"]),
        ("replicasets.v1.apps/w", "apps/v1/namespaces/default/replicasets", ["direct"]),
        ("job/w", "batch/v1/namespaces/default/jobs", ["direct"]),
    ],
)
async def test_a_workloads_pods_are_those_that_it_controls(api, client, target, path, owned):
    terms = [
        {"key": "a", "operator": "NotIn", "values": ["x", "y"]},
        {"key": "b", "operator": "DoesNotExist"},
    ]
    selector = {"matchLabels": {"app": "web"}, "matchExpressions": terms}
    api.others[f"/apis/{path}/w"] = {"metadata": {"uid": "w"}, "spec": {"selector": selector}}
    sets = {"old": "w", "new": "w", "foreign": "another"}
    api.others["/apis/apps/v1/namespaces/default/replicasets"] = {
        "items": [{"metadata": {"uid": uid, **owned_by(owner)}} for uid, owner in sets.items()]
    }
    for name in sets:
        api.add(name, **owned_by(name))
    api.add("direct", **owned_by("w"))
    api.add("uncontrolled", **owned_by("w", controller=False))
    api.add("stray")
    assert [pod["metadata"]["name"] for pod in await client.pods(target)] == owned
    assert api.requests[-1][2] == "app=web,a notin (x,y),!b"


@pytest.mark.parametrize(("target", "selector"), [(None, None), (None, " "), ("p", "a=b")])
async def test_pods_needs_one_target_and_never_means_all(client, target, selector):
    with pytest.raises(UsageError):
        await client.pods(target, selector=selector)


async def test_many_pods_cost_a_patch_each_and_one_narrow_watch(api, client):
    names = [f"p{n}" for n in range(30)]
    results = await client.resize_all(api.add(*names), grow)
    assert [(r.pod["metadata"]["name"], bool(r)) for r in results] == [(n, True) for n in names]
    assert all(api.limits(name) == NEW for name in names)
    reads = [(verb, labels) for verb, _, labels in api.requests if verb != "PATCH"]
    assert (reads, len(api.patched)) == ([("GET", "app=web"), ("WATCH", "app=web")], 30)


async def test_a_pod_keeps_its_place_until_its_outcome_and_the_next_is_taken_as_it_is(api, client):
    api.node = lambda _: None
    batch = asyncio.create_task(client.resize_all(api.add(*"abcd"), grow, parallel=2))
    await until(lambda: len(api.patched) == 2)
    api.resize("c", memory="2Mi")
    api.put(api.pods["d"], deletionTimestamp="now")
    assert sorted(api.patched) == ["a", "b"]
    api.node = lambda _: "done"
    for name in "ab":
        api.grant(name)
    results = await batch
    assert outcomes(results) == ["done", "done", "done", "skipped"]
    assert results[2].pod["spec"]["containers"][0]["resources"]["limits"]["memory"] == "2Mi"


async def test_each_pod_has_its_own_outcome(api, client):
    pods = api.add("finished", "deleted", "refused", "odd", "broken", "fine")
    api.put(pods[0] | {"status": {"phase": "Succeeded"}})
    answers = {"refused": refusal(403), "broken": refusal(500)}

    def before(name):
        if name == "deleted":
            del api.pods[name]
        return answers.get(name)

    api.before_patch = before
    results = await client.resize_all(
        pods, lambda pod: resized(pod, "x" if pod["metadata"]["name"] == "odd" else None, cpu=1)
    )
    assert outcomes(results) == ["skipped", "skipped", "refused", "invalid", "failed", "done"]
    assert api.patched == ["fine"]


async def test_a_pod_that_loses_its_labels_is_still_followed(api, client):
    api.node = lambda _: None
    api.after_patch = lambda name: (api.put(api.pods[name], labels={}), api.grant(name))[1]
    assert outcomes(await client.resize_all(api.add("a", "b"), grow)) == ["done", "done"]


async def test_without_the_right_to_watch_nothing_is_changed(api, client):
    pods = api.add("a", "b")
    api.fail(403)
    with pytest.raises(ApiError):
        await client.resize_all(pods, grow)
    assert [verb for verb, *_ in api.requests] == ["GET"]


async def test_an_outage_pauses_the_batch(api, client):
    pods = api.add("a", "b")
    api.fail(503)
    batch = asyncio.create_task(client.resize_all(pods, grow))
    await until(lambda: len(api.requests) > 1)
    api.down = None
    assert outcomes(await batch) == ["done", "done"]


async def test_a_dry_run_counts_the_pods_of_a_node_together(api, client):
    api.others["/version"] = {"gitVersion": "v1.34.3"}
    allocatable = {"cpu": "1", "memory": "1Gi"}
    api.others["/api/v1/nodes/n"] = {
        "metadata": {"name": "n"},
        "status": {"allocatable": allocatable},
    }
    results = await client.resize_all(api.add("a", "b"), grow, dry_run=True, revert_on_failure=True)
    assert (sorted(outcomes(results)), api.patched) == (["deferred", "done"], [])
    assert [result.revert for result in results] == [None, None]


async def test_only_a_pod_that_did_not_complete_is_reverted(api, client):
    api.node = lambda pod: defers(pod) if pod["metadata"]["name"] == "b" else "done"
    done, deferred = await client.resize_all(api.add("a", "b"), grow, revert_on_failure=True)
    assert (done.revert, api.limits("a")) == (None, NEW)
    assert (bool(deferred), deferred.revert.outcome, api.limits("b")) == (False, "done", OLD)


@pytest.mark.parametrize(
    ("patches", "revert", "left"), [(0, "done", "20m"), (1, "superseded", "20m")]
)
async def test_a_change_that_slips_in_before_either_patch_survives(
    api, client, patches, revert, left
):
    def slip_in(name):
        if len(api.patched) == patches and api.limits(name)["cpu"] != left:
            api.resize(name, cpu=left)

    api.node, api.before_patch = defers, slip_in
    [result] = await client.resize_all(api.add("a"), grow, revert_on_failure=True)
    assert (result.revert.outcome, api.limits("a")["cpu"]) == (revert, left)


async def test_a_revert_that_is_refused_says_so(api, client):
    api.node = defers
    api.before_patch = lambda _: refusal(422, "cannot be removed") if api.patched else None
    [result] = await client.resize_all(api.add("a"), grow, revert_on_failure=True)
    assert (str(result.revert), api.limits("a")) == ("refused: cannot be removed", NEW)


async def test_patches_whose_replies_are_lost_are_still_reverted(api, client):
    api.after_patch = lambda _: refusal(504)
    [result] = await client.resize_all(api.add("a"), grow, revert_on_failure=True)
    assert (result.verdict.outcome, result.revert.outcome) == ("failed", "done")
    assert (api.limits("a"), api.patched) == (OLD, ["a", "a"])


@pytest.mark.parametrize(("revert", "left"), [(True, OLD), (False, NEW)])
async def test_a_cancellation_during_the_patch_loses_no_pod(api, client, revert, left):
    seen, pods = [], api.add("a", "b")
    options = {"parallel": 1, "revert_on_failure": revert, "on_result": seen.append}
    batch = asyncio.create_task(client.resize_all(pods, grow, **options))
    api.node = lambda _: None
    api.before_patch = lambda _: None if api.patched else batch.cancel() and None
    await asyncio.wait([batch])
    assert (batch.cancelled(), api.limits("a"), api.limits("b")) == (True, left, OLD)
    assert (outcomes(seen), bool(seen[0].applied)) == (["interrupted"], True)


def test_ctrl_c_in_the_blocking_client_reverts_before_it_has_closed(tmp_path, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    api, seen = ApiServer(), []

    def node(_):
        if len(api.patched) == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    api.node = node
    with (
        Blocking(api.serving(tmp_path / "kubeconfig")),
        pytest.raises(KeyboardInterrupt),
        Client(kubeconfig=api.kubeconfig) as client,
    ):
        client.resize_all(api.add("a"), grow, revert_on_failure=True, on_result=seen.append)
    assert (seen[0].revert.outcome, api.limits("a")) == (Outcome.INTERRUPTED, OLD)
