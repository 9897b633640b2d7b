import importlib
import json
from pathlib import Path

import pytest

from kubeletkit.cluster import ClusterOptions
from kubeletkit.cluster._components.component import Listens, Withdrawn
from kubeletkit.cluster._components.nodes import nodes
from kubeletkit.cluster._components.plan import plan
from kubeletkit.cluster.record import Setup
from kubeletkit.core import UsageError
from kubeletkit.node.config import parse_config

from .fakes import make_setup

FOLDER = Path("/state")
GROUPS = {"GenericWorkload": True}
GROUP_CLAIMS = {**GROUPS, "DRAWorkloadResourceClaims": True}
KUBERNETES = {"apiserver", "scheduler", "controller-manager"}


def node_configuration(**options):
    files = plan(make_setup(FOLDER, **options))["node"].files
    return json.loads(files[FOLDER / "config/kubelet.json"])


def restarted(before, after):
    old, new = plan(make_setup(FOLDER, **before)), plan(make_setup(FOLDER, **before | after))
    return {name for name in old | new if old.get(name) != new.get(name)}


def test_only_what_knows_a_gate_is_restarted_for_it():
    allocated_pods = {"feature_gates": {"KubeletAllocatedPodsEndpoint": False}}
    assert restarted({}, allocated_pods) == {"node"}
    assert restarted({"version": "1.37.0"}, allocated_pods) == {"node", *KUBERNETES}
    capacity = {"feature_gates": {"DRAConsumableCapacity": True}}
    assert restarted({"node": "kubelet"}, capacity) == {"node", *KUBERNETES}


def test_a_new_configuration_or_machine_restarts_only_the_node():
    assert restarted({}, {"machine": "2x4x2"}) == {"node"}
    assert restarted({"node": "kubelet"}, {"config": {"maxPods": 5}}) == {"node"}


def test_the_control_plane_alone_runs_nothing_in_namespaces():
    components = plan(make_setup(FOLDER, node=None))
    assert set(components) == {"etcd", *KUBERNETES}
    assert not any(each.on_node for each in components.values())


def test_the_modules_that_a_cluster_runs_come_with_it(tmp_path):
    """They are only named, so nothing else shows that the Bazel target lacks one."""
    machine = tmp_path / "machine.yaml"
    machine.write_text("{version: 1, coresPerSocket: 2, devices: [{name: a, resource: a.io/a}]}")
    commands = [
        component.command
        for options in ({"feature_gates": GROUPS}, {"node": "kubelet"})
        for component in plan(make_setup(FOLDER, machine=str(machine), **options)).values()
    ]
    modules = {command[command.index("-m") + 1] for command in commands if "-m" in command}
    assert {"kubeletkit.node", "kubeletkit.podgroups", "kubeletkit.simdevices"} < modules
    for module in modules:
        importlib.import_module(f"{module}.__main__")


def test_the_builtin_node_accepts_its_configuration_and_stays_on_loopback():
    config = parse_config(node_configuration(cgroups={"cpu": "/x"}, config={"maxPods": 7}))
    assert (config.address, config.max_pods, config.cgroup_root) == ("127.0.0.1", 7, "/")
    assert config.feature_gates["KubeletAllocatedPodsEndpoint"]


def test_without_cgroups_the_node_is_not_told_to_enforce_limits():
    assert "cgroupRoot" not in node_configuration()


def test_the_configurations_gates_beat_defaults_and_lose_to_explicit_ones():
    gate = "KubeletAllocatedPodsEndpoint"
    config = {"featureGates": {gate: False}}
    assert node_configuration(config=config)["featureGates"][gate] is False
    assert node_configuration(config=config, feature_gates={gate: True})["featureGates"][gate]


def test_a_setup_survives_its_record():
    setup = make_setup(FOLDER, machine="1x2x1", config={"maxPods": 3}, kubernetes_bin=Path("/k"))
    assert Setup.from_json(json.loads(json.dumps(setup.to_json()))) == setup


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"node": "docker"}, "builtin or kubelet"),
        ({"node": None, "machine": "1x1x1"}, "no node to simulate"),
        ({"config": {"address": "0.0.0.0"}}, "sets address itself"),
        ({"config": {"readOnlyPort": 10255}}, "sets readOnlyPort itself"),
        ({"config": {"kind": "Pod"}}, "not a KubeletConfiguration"),
        ({"config": ["maxPods"]}, "must be a mapping"),
        ({"config": {"maxPods": {1}}}, "not plain data"),
        ({"config": {"featureGates": {"A": "yes"}}}, "true or false"),
        ({"feature_gates": {"A=true,B": True}}, "not the name of a feature gate"),
        ({"config": {"clusterDomain": "x" * 40_000}}, "exceed 32 KiB"),
        ({"timeout": 0}, "must be positive"),
    ],
)
def test_bad_options_are_refused_with_the_cause(options, cause):
    with pytest.raises(UsageError, match=cause):
        ClusterOptions(**options)


def planned(gates=None, **options):
    return plan(make_setup(Path("/state"), feature_gates=gates or {}, **options))


def test_the_layer_runs_only_where_groups_are_wanted_and_not_native():
    assert "podgroups" in planned(GROUPS)
    assert "podgroups" not in planned()
    assert "podgroups" not in planned(GROUPS, version="1.37.0")


def test_switching_it_off_withdraws_what_would_block_pods_and_namespaces():
    def withdrawn(components):
        conditions = components["controller-manager"].after
        return [each.path.split("/")[-2] for each in conditions if isinstance(each, Withdrawn)]

    assert withdrawn(planned())[:2] == ["mutatingwebhookconfigurations", "apiservices"]
    assert not withdrawn(planned(GROUPS))
    assert not withdrawn(planned(version="1.37.0")), "that APIService is the API server's own"


def test_the_claims_gate_restarts_only_what_acts_on_it():
    before, after = planned(GROUPS), planned(GROUP_CLAIMS)
    changed = {name for name in after if before[name] != after[name]}
    assert changed == {"node", "claim-controller", "podgroups"}


@pytest.mark.parametrize(("node", "ours"), [("builtin", True), ("kubelet", False), (None, False)])
def test_exactly_one_claim_controller_runs(node, ours):
    components = planned(node=node)
    upstreams = "resourceclaim-controller" in " ".join(components["controller-manager"].command)
    assert ("claim-controller" in components, upstreams) == (ours, not ours)


@pytest.mark.parametrize("back_end", ["builtin", "kubelet"])
def test_a_nodes_components_share_no_name_file_or_address_with_another_nodes(back_end):
    setup = make_setup(FOLDER, node=back_end, nodes=2)
    first, second = nodes(setup)

    def taken(node):
        components = node.components(setup)
        assert {each.on_node for each in components} == {node.name}
        listeners = [c for each in components for c in each.ready if isinstance(c, Listens)]
        return {*listeners, *(thing for each in components for thing in (each.name, *each.files))}

    assert taken(first).isdisjoint(taken(second))
    assert "--node-ip=192.0.2.2" in second.components(setup)[-1].command
