"""`resources` from afar, against a small stand-in for the API server."""

import asyncio
import json
from types import SimpleNamespace

import pytest
import yaml
from aiohttp import web
from aiohttp.test_utils import TestServer

from kubeletkit.cli import main
from kubeletkit.internal.kube import connect
from kubeletkit.podresources import Claim, ClaimDevice, Container, Device, Pod, Resources, remote
from kubeletkit.podresources.numa import Cpu
from kubeletkit.podresources.report import Report

DRA = "/apis/resource.k8s.io/v1"
NIC = Device("e.io/nic", "eth\x1b[2J", (1,))
USED = tuple(Claim(c, "ml", (ClaimDevice("d.io", "a", c),)) for c in ("half", "link"))
REPORT = Report(
    (Pod("train", "ml", (Container("main", (NIC,), frozenset({1}), claims=USED),)),),
    Resources((NIC,), frozenset({0, 1})),
    (Cpu(0, 0, 0, 0), Cpu(1, 1, 1, 1)),
)


def node(name, system="Debian"):
    return {"metadata": {"name": name}, "status": {"nodeInfo": {"osImage": system}}}


def exporter(on, namespace="mon", **spec):
    spec |= {"nodeName": on, "containers": [{"ports": [{"name": "metrics", "containerPort": 80}]}]}
    metadata = {"name": f"e-{on}", "namespace": namespace}
    return {"metadata": metadata, "spec": spec, "status": {"phase": "Running"}}


def holdings(on, namespace="mon"):
    return f"/api/v1/namespaces/{namespace}/pods/e-{on}:80/proxy/holdings"


def offer(pool, *devices, **spec):
    pool = {"name": pool, "generation": 1, "resourceSliceCount": 1}
    spec |= {"driver": "d.io", "pool": pool, "devices": devices}
    return {"metadata": {"name": "s"}, "spec": spec}


def part(name, size):
    return {
        "name": name,
        "attributes": {"resource.kubernetes.io/numaNode": {"int": 0}},
        "consumesCounters": [{"counterSet": "card", "counters": {"m": {"value": size}}}],
    }


def claim(name, device, *consumers, **result):
    pool, device = device.split("/")
    results = [{"driver": "d.io", "pool": pool, "device": device, **result}]
    reserved = [dict(zip(("resource", "name"), c.split("/"), strict=True)) for c in consumers]
    status = {"allocation": {"devices": {"results": results}}, "reservedFor": reserved}
    return {"metadata": {"name": name, "namespace": "ml"}, "status": status}


def share(size):
    return {"shareID": size, "consumedCapacity": {"speed": size}}


CARD = [{"name": "card", "counters": {"m": {"value": "2"}}}]
LINK = {"name": "l0", "allowMultipleAllocations": True, "capacity": {"speed": {"value": "10G"}}}
SLICES = [
    offer("a", part("whole", "2"), part("h0", "1"), part("h1", "1"), nodeName="a"),
    offer("b", {"name": "g0"}, {"name": "g1"}, nodeName="b"),
    offer("net", LINK, allNodes=True),
]
SLICES[0]["spec"]["sharedCounters"] = CARD
CLAIMS = [
    claim("half", "a/h0", "pods/train"),
    claim("link", "net/l0", "pods/train", **share("1G")),
    claim("far", "net/l0", "pods/far", **share("2G")),
    claim("gang", "b/g0", "podgroups/team"),
    claim("watch", "b/g1", adminAccess=True),
]


@pytest.fixture
async def api(tmp_path):
    """`replies` has, by path, a list of objects, an object, a status code or a handler."""
    replies = {
        "/api/v1/nodes": [node("a"), node("b")],
        "/api/v1/pods": [exporter("a")],
        f"{DRA}/resourceslices": SLICES,
        f"{DRA}/resourceclaims": CLAIMS,
        holdings("a"): REPORT.to_json(),
    }

    async def answer(request):
        reply = replies.get(request.path, 404)
        if isinstance(reply, int):
            return web.json_response({"message": f"code {reply}"}, status=reply)
        if callable(reply):
            return await reply()
        return web.json_response({"items": reply} if isinstance(reply, list) else reply)

    app = web.Application()
    app.router.add_get("/{path:.*}", answer)
    async with TestServer(app) as server:
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c"}}],
            "clusters": [{"name": "c", "cluster": {"server": str(server.make_url(""))}}],
        }
        (kubeconfig := tmp_path / "kubeconfig").write_text(json.dumps(config))
        yield SimpleNamespace(replies=replies, kubeconfig=kubeconfig)


@pytest.fixture
def resources(api, capsys):
    def call(words):
        with pytest.raises(SystemExit) as end:
            main(["resources", *words, f"--kubeconfig={api.kubeconfig}"])
        return end.value.code

    async def run(*words, status=0):
        code, printed = await asyncio.to_thread(call, words), capsys.readouterr()
        assert code == status, printed.err
        return printed

    return run


def cells(text):
    return [line.split() for line in text.splitlines()]


async def test_list_joins_the_nodes_reports_with_the_apis_claims(resources):
    result = await resources("list")
    assert cells(result.out) == cells(
        r"""NODE NAMESPACE POD CONTAINER RESOURCE NUMA ASSIGNED
        - ml far            -    claim:far   - d.io/net/l0(speed=2G)
        a ml train          main cpu         1 1
        a ml train          main e.io/nic    1 eth\x1b[2J
        a ml train          main claim:half  0 d.io/a/h0
        a ml train          main claim:link  - d.io/net/l0(speed=1G)
        b ml -              -    claim:watch - d.io/b/g1(admin)
        b ml podgroups/team -    claim:gang  - d.io/b/g0"""
    )
    assert result.err == (
        "Could not see plugins' devices, CPUs and memory on b: "
        "no pod with the label app.kubernetes.io/name=kubeletkit-exporter runs there.\n"
    )


async def test_free_counts_partitions_shares_and_admin_access_as_the_scheduler_does(resources):
    result = await resources("free")
    assert cells(result.out) == cells(
        """NODE NUMA RESOURCE FREE ALLOCATABLE FREE-IDS
        - - d.io     1 1 net/l0(speed=7G)
        a 0 cpu      1 1 0
        a 0 d.io     1 3 h1
        a 1 cpu      0 1 -
        a 1 e.io/nic 0 1 -
        b - d.io     1 2 g1"""
    )
    assert "not free: 1 overlapping a held partition" in result.err


async def test_one_node_has_only_what_its_own_pods_hold_of_the_network(resources):
    result = await resources("list", "--node=a")
    assert ({(row[0], row[2]) for row in cells(result.out)[1:]}, result.err) == (
        {("a", "train")},
        "",
    )
    assert {row[0] for row in cells((await resources("free", "--node=b")).out)[1:]} == {"-", "b"}
    assert 'node "c" not found' in (await resources("list", "--node=c", status=1)).err


async def test_json_has_numa_nodes_states_and_what_was_not_seen(resources):
    listed = json.loads((await resources("list", "-ojson")).out)
    assert listed == yaml.safe_load((await resources("list", "-oyaml")).out)
    [pod] = listed["pods"]
    assert (pod["node"], pod["containers"][0]["cpuNumaNodes"]) == ("a", {"1": 1})
    assert [c["name"] for c in listed["claims"]] == ["far", "gang", "half", "link", "watch"]
    assert listed["claims"][0]["devices"][0]["consumedCapacity"] == {"speed": "2G"}
    assert [(gap["reason"], gap["nodes"]) for gap in listed["unseen"]] == [("NoExporter", ["b"])]
    free = json.loads((await resources("free", "-ojson")).out)
    assert free["nodes"][0]["cpuNumaNodes"] == {"0": 0}
    states = [device["state"] for device in free["draDevices"]]
    assert states == ["overlapped", "held", "free", "held", "free", "shared"]


async def test_map_draws_every_node_with_the_devices_that_it_reaches(resources):
    a, b = (await resources("map")).out.split("\n\n")
    assert all(text in a for text in ("NUMA 1", "~ whole", "Network", "ml/train", r"eth\x1b[2J"))
    assert all(text in b for text in ("ml/podgroups/team", "· g1", "net/l0"))


@pytest.mark.parametrize(
    ("path", "missing"),
    [
        ("/api/v1/nodes", "list nodes"),
        ("/api/v1/pods", "list pods in all namespaces"),
        (f"{DRA}/resourceslices", "list resourceslices"),
        (f"{DRA}/resourceclaims", "list resourceclaims"),
        (holdings("a"), "get pods/proxy in namespace mon"),
    ],
)
async def test_a_missing_permission_is_named_and_the_rest_is_shown(api, resources, path, missing):
    api.replies[path] = 403
    for command in ("list", "free", "map"):
        result = await resources(command)
        assert f"you may not {missing}" in result.err
        assert result.out


async def test_without_nodes_it_says_that_their_holdings_are_missing(api, resources):
    api.replies["/api/v1/nodes"] = 403
    assert "CPUs and memory on nodes without DRA devices" in (await resources("list")).err


async def test_without_claims_no_dra_device_is_called_free(api, resources):
    api.replies[f"{DRA}/resourceclaims"] = 403
    assert ["b", "-", "d.io", "?", "2", "-"] in cells((await resources("free")).out)
    assert "claim:half" in (await resources("list")).out  # The kubelet still knows this one.


@pytest.mark.parametrize(("code", "text"), [(403, "nothing can be read"), (401, "code 401")])
async def test_seeing_nothing_is_a_failure(api, resources, code, text):
    api.replies.update(dict.fromkeys(api.replies, code))
    assert text in (await resources("list", status=1)).err


async def test_a_cluster_without_dra_lacks_nothing(api, resources):
    del api.replies[f"{DRA}/resourceslices"], api.replies[f"{DRA}/resourceclaims"]
    assert (await resources("free", "--node=a")).err == ""


@pytest.mark.parametrize(
    ("reply", "why"),
    [
        ({"status": 404, "text": "try /metrics"}, "does not serve /holdings: upgrade it"),
        ({"status": 503, "text": "no\x1b]0;route\a"}, r"no\x1b]0;route\x07"),
        ({"text": "<html>"}, "the reply of the exporter cannot be read"),
        ({"text": " " * (remote.MAX_REPLY + 1)}, "sent over 16 MiB"),
        ({"text": json.dumps(REPORT.to_json() | {"stale": True})}, "has just restarted"),
    ],
)
async def test_an_exporter_in_trouble_is_one_plain_line(api, resources, reply, why):
    async def answer():
        return web.Response(**reply)

    api.replies[holdings("a")] = answer
    [line] = (await resources("list", "--node=a")).err.splitlines()
    assert why in line


async def test_a_hung_node_times_out(api, resources):
    api.replies[holdings("a")] = asyncio.Event().wait
    assert "on a: the exporter did not answer in 0.05s" in (
        (await resources("list", "--timeout=50ms")).err
    )


async def test_a_slow_node_holds_up_no_other_and_only_so_many_are_asked_at_once(api, monkeypatch):
    monkeypatch.setattr(remote, "AT_ONCE", 3)
    names, others_done, open_now, seen = list("abcdefgh"), asyncio.Event(), [], []

    async def slow():
        await others_done.wait()
        return web.json_response(REPORT.to_json())

    async def quick():
        open_now.append(None)
        await asyncio.sleep(0)
        seen.append(len(open_now))
        open_now.pop()
        if len(seen) == len(names) - 1:
            others_done.set()
        return web.json_response(REPORT.to_json())

    api.replies["/api/v1/pods"] = [exporter(name) for name in names]
    api.replies |= {holdings(name): quick for name in names} | {holdings("a"): slow}
    async with connect(api.kubeconfig) as client:
        reports = await remote.read_reports(client, [node(name) for name in names], timeout=60)
    assert reports == dict.fromkeys(names, REPORT)
    assert max(seen) <= 2


async def test_the_built_in_node_is_asked_itself_and_an_exporter_if_that_is_forbidden(api):
    own = Report((), topology_policy="restricted")
    async with connect(api.kubeconfig) as client:
        api.replies["/api/v1/nodes/a"] = node("a", remote.BUILT_IN)
        for reply, expected in [(own.to_json(), own), (403, REPORT)]:
            api.replies["/api/v1/nodes/a/proxy/holdings"] = reply
            assert await remote.read_report(client, "a") == expected
        config = {"kubeletconfig": {"topologyManagerPolicy": "none", "topologyManagerScope": "pod"}}
        api.replies["/api/v1/nodes/a/proxy/configz"] = config
        assert (await remote.read_report(client, "a")).topology_scope == "pod"


async def test_a_pod_that_only_has_the_label_gives_way_to_one_that_mounts_the_host(api, resources):
    api.replies["/api/v1/pods"] = [exporter("a", "app"), exporter("a", volumes=[{"hostPath": {}}])]
    api.replies[holdings("a", "app")] = Report(()).to_json()
    assert "e.io/nic" in (await resources("list")).out


@pytest.mark.parametrize("flag", ["--kubelet-root=/k", "--timeout=0", "--timeout=nan"])
async def test_wrong_calls(resources, flag):
    assert flag[2:9] in (await resources("list", flag, status=2)).err
