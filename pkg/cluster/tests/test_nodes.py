"""Several nodes, and what serves their network."""

import dataclasses
import ipaddress
import itertools
import json
from pathlib import Path

import pytest

from kubeletkit.cluster import Cluster, ClusterOptions
from kubeletkit.cluster._components.nodes import nodes
from kubeletkit.cluster._components.plan import plan
from kubeletkit.cluster._options import MAX_NODES, to_json, with_setting
from kubeletkit.cluster._supervisor import conditions, services
from kubeletkit.cluster._supervisor.host_ports import HostPorts, rules
from kubeletkit.cluster.folder import Folder
from kubeletkit.cluster.record import Setup
from kubeletkit.core import UsageError

from .fakes import make_setup

FOLDER = Path("/state")


def networked(**options):
    setup = make_setup(FOLDER, **options)
    programs = {name: f"/programs/bin/{name}" for name in ("kube-proxy", "coredns")}
    return dataclasses.replace(setup, programs={**setup.programs, **programs})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"nodes": 17}, "1 to 16 nodes, not 17"),
        ({"nodes": 0}, "1 to 16 nodes"),
        ({"nodes": "3"}, "1 to 16 nodes"),
        ({"nodes": 2, "node": None}, "control plane alone"),
        ({"machines": {"kubeletkit-2": "1x1x1"}}, "no node 'kubeletkit-2', only kubeletkit$"),
        ({"machine": "1x1x1", "node": None}, "no node to simulate a machine"),
        ({"machines": ["1x1x1"]}, "must be mappings"),
        ({"configs": {"kubeletkit": {"port": 1}}}, "sets port itself"),
        ({"config": {"clusterDomain": "a {"}}, "not a DNS name"),
    ],
)
def test_bad_options_are_refused_with_the_cause(options, cause):
    with pytest.raises(UsageError, match=cause):
        ClusterOptions(**options)


def test_the_most_nodes_have_ranges_that_do_not_overlap():
    ranges = [ipaddress.ip_network(n.pod_range) for n in nodes(make_setup(FOLDER, nodes=MAX_NODES))]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(ranges, 2))
    assert list(ipaddress.collapse_addresses(ranges)) == [ipaddress.ip_network("10.244.0.0/16")]


def test_the_first_node_keeps_the_clusters_folder_and_cgroup():
    cluster = Cluster(make_setup(FOLDER, nodes=2, cgroups={"cpu": "/cg/kubeletkit-0"}))
    first, second = cluster.nodes.values()
    assert (first.name, first.paths) == (cluster.node_name, cluster.paths)
    assert (second.name, second.paths.root) == ("kubeletkit-2", FOLDER / "node/2/kubelet")
    directories = [node.cgroup.directory("cpu") for node in (cluster, first, second)]
    assert [path.name for path in directories] == ["kubeletkit-0"] * 2 + ["kubeletkit-0-2"]


def test_a_folder_must_leave_room_for_the_last_nodes_sockets():
    folder = Folder(Path("/" + "x" * 70))
    folder.check_path()
    with pytest.raises(UsageError, match="7 bytes too long"):
        folder.check_path(nodes=2)


@pytest.mark.parametrize(("setting", "value"), [("machine", None), ("config", {"maxPods": 5})])
def test_a_nodes_setting_restarts_that_node_alone_and_is_recorded(setting, value):
    before = networked(nodes=3, machine="2x2x1")
    options = with_setting(before.options, "kubeletkit-2", setting, value)
    after = Setup.from_json(
        json.loads(json.dumps(dataclasses.replace(before, options=options).to_json()))
    )
    assert [name for name, each in plan(after).items() if each != plan(before)[name]] == ["node-2"]


def test_an_older_supervisor_is_sent_only_the_options_that_it_knows():
    options = with_setting(ClusterOptions(), "kubeletkit", "machine", "1x2x1")
    known = {"node", "config", "machine", "feature_gates", "kubernetes_bin", "timeout"}
    assert (to_json(options).keys(), options.machine) == (known, "1x2x1")


def test_kube_proxy_waits_for_demand_and_leaves_the_machines_settings_alone():
    components = plan(networked(nodes=2))
    lazy = {name for name, each in components.items() if each.network and each.demand}
    assert lazy == {"kube-proxy", "kube-proxy-2", "coredns"}
    settings = json.loads(components["kube-proxy"].files[FOLDER / "config/kube-proxy.json"])
    assert set(settings["conntrack"].values()) == {0, "0s"}


@pytest.fixture
def events(monkeypatch):
    created = []

    async def holds(_setup, condition):
        created.append(condition.body)
        return True

    monkeypatch.setattr(conditions, "holds", holds)
    return created


def subject(kind, uid, **fields):
    return {uid: {"kind": kind, "metadata": {"namespace": "n", "name": uid, "uid": uid}, **fields}}


@pytest.mark.parametrize("nft", ["/sbin/nft", None])
async def test_a_service_with_an_address_starts_kube_proxy_or_is_told_what_to_install(
    nft, events, monkeypatch
):
    monkeypatch.setattr(services, "find_nft", lambda: nft)
    started, known = [], {}
    watcher = services.Services(networked(), lambda: started.append(True))
    for uid, address in {"api": "10.96.0.1", "headless": "None", "external": ""}.items():
        await watcher.observe(known := known | subject("Service", uid, spec={"clusterIP": address}))
    assert (started, events) == ([], [])
    for _ in range(2):
        await watcher.observe(known | subject("Service", "web", spec={"clusterIP": "10.96.3.4"}))
    told = [(e["involvedObject"]["name"], "install nftables" in e["message"]) for e in events]
    assert (bool(started), told) == ((True, []) if nft else (False, [("web", True)]))


def pod(uid="p", **port):
    ports = [{"containerPort": 8080, "hostPort": 80, "protocol": "UDP", **port}]
    spec = {"nodeName": "kubeletkit", "containers": [{"ports": ports}]}
    return subject("Pod", uid, spec=spec, status={"phase": "Running", "podIP": "10.244.0.9"})


def test_a_host_port_leads_to_the_pod_unless_it_names_another_address():
    redirect = "ip daddr 192.0.2.1 udp dport 80 dnat to 10.244.0.9:8080;"
    assert redirect in rules("192.0.2.1", pod().values())
    assert "dnat" not in rules("192.0.2.1", pod(hostIP="127.0.0.1").values())


async def test_a_host_port_that_stays_closed_is_reported(events, monkeypatch):
    monkeypatch.setattr("kubeletkit.cluster._supervisor.host_ports.find_nft", lambda: None)
    await HostPorts(networked(), {}).observe(pod("a") | pod("b", hostIP="::1"))
    first, second = (event["message"] for event in events)
    assert "install nftables), and change or recreate the pod" in first
    assert "no hostIP, or with 192.0.2.1" in second
