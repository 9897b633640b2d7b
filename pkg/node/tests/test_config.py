import contextlib
import json
from fractions import Fraction

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from kubeletkit.core import Quantity, UsageError
from kubeletkit.node.config import KubeletConfig, load_config, parse_config
from kubeletkit.node.config._read import _USED_KEYS
from kubeletkit.node.config._unused import UNUSED_KEYS

SAMPLE = """\
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cpuManagerPolicy: static  # pinned
cpuManagerPolicyOptions:
  full-pcpus-only: "true"
reservedSystemCPUs: "1"
topologyManagerPolicy: single-numa-node
maxPods: 250
kubeReserved: {cpu: "0.5", memory: 1Gi}
evictionHard: {memory.available: 5%}
nodeStatusUpdateFrequency: 1s
crashLoopBackOff: {maxContainerRestartPeriod: 1m30s}
featureGates: {KubeletAllocatedPodsEndpoint: true}
clusterDNS: [10.96.0.10]
cgroupDriver: cgroupfs
syncFrequency: 0s
staticPodPath: ""
"""
EXPECTED = KubeletConfig(
    cpu_manager_policy="static",
    full_pcpus_only=True,
    reserved_system_cpus=frozenset({1}),
    topology_manager_policy="single-numa-node",
    max_pods=250,
    cluster_dns=("10.96.0.10",),
    kube_reserved={"cpu": Quantity("500m"), "memory": Quantity("1Gi")},
    eviction_memory=Fraction(1, 20),
    max_container_restart_period=90,
    feature_gates={**KubeletConfig().feature_gates, "KubeletAllocatedPodsEndpoint": True},
)


@pytest.mark.parametrize(
    "saved",
    [
        pytest.param(SAMPLE.encode(), id="plain"),
        pytest.param(SAMPLE.replace("\n", "\r\n").encode("utf-8-sig"), id="notepad"),
        pytest.param(SAMPLE.encode("utf-16"), id="powershell"),
        pytest.param(f"# mine\n---\n{SAMPLE}---\n".encode(), id="markers"),
        pytest.param(json.dumps(yaml.safe_load(SAMPLE), indent="\t").encode(), id="json"),
        pytest.param(SAMPLE.replace('"1"', "1").replace('"0.5"', "0.5").encode(), id="numbers"),
        pytest.param(
            SAMPLE.replace('"true"', "true").replace("250", '"250"').encode(), id="quotes"
        ),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "config").write_bytes(saved)
    assert load_config(tmp_path / "config") == EXPECTED


def test_no_file_and_zero_values_give_the_defaults():
    zeros = {"maxPods": 0, "port": 0, "cpuManagerPolicy": "", "nodeStatusUpdateFrequency": "0s"}
    assert load_config(None) == parse_config(zeros) == KubeletConfig()


def test_an_empty_file_is_taken_for_a_mistake(tmp_path):
    (tmp_path / "c").touch()
    with pytest.raises(UsageError, match="is empty"):
        load_config(tmp_path / "c")


def test_relative_paths_start_at_the_file(tmp_path):
    (tmp_path / "c").write_text("tlsCertFile: a.crt\nauthentication: {x509: {clientCAFile: /ca}}")
    config = load_config(tmp_path / "c")
    assert (config.tls_cert_file, str(config.client_ca_file)) == (tmp_path / "a.crt", "/ca")


def test_given_gates_override_the_files():
    config = parse_config({"featureGates": {"GenericWorkload": True}}, {"GenericWorkload": False})
    assert config.feature_gates["GenericWorkload"] is False


@pytest.mark.parametrize("gate", ["ImageVolume", "DRAAdminAccess", "KubeletPSI"])
def test_a_gate_that_does_not_concern_the_node_is_only_logged(gate, caplog):
    assert parse_config({"featureGates": {gate: True}}) == KubeletConfig()
    assert gate in caplog.text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{}", Quantity("100Mi")),
        ("evictionHard: {nodefs.available: 10%}", Quantity(0)),
        ("{evictionHard: {}, mergeDefaultEvictionSettings: true}", Quantity("100Mi")),
        ("evictionHard: {memory.available: 100%}", 0),
    ],
)
def test_the_eviction_threshold_follows_the_kubelets_defaulting(text, expected):
    assert parse_config(yaml.safe_load(text)).eviction_memory == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kind: Pod", "kind: expected one of KubeletConfiguration"),
        ("cpuManagerPolcy: static", "unknown key; did you mean cpuManagerPolicy"),
        ("reservedSystemCpus: '0'", "did you mean reservedSystemCPUs"),
        ("cpuManagerPolicy: Static", "cpuManagerPolicy: expected one of none, static"),
        ("reservedSystemCPUs: 3-1", "reservedSystemCPUs: .*backwards"),
        ("maxPods: -1", "maxPods: expected a number from 0"),
        ("port: 70000", "port: expected a number from 0 to 65535"),
        ("address: localhost", "address: "),
        ("cgroupRoot: /a/../..", "cgroupRoot: "),
        ("nodeStatusUpdateFrequency: 10", "nodeStatusUpdateFrequency: .*with a unit"),
        ("kubeReserved: {memory: 1GB}", r"kubeReserved\.memory: "),
        ("systemReserved: {cpu: -1}", r"systemReserved\.cpu: cannot be negative"),
        ("systemReserved: {cpus: 1}", "did you mean cpu"),
        ("evictionHard: {memory.available: 101%}", "from 0% to 100%"),
        ("crashLoopBackOff: {maxContainerRestartPeriod: 10m}", "expected 1s to 300s"),
        ("cpuManagerPolicyOptions: {full-pcpus-only: 'true'}", "need cpuManagerPolicy: static"),
        ("featureGates: {GenericWorkloads: true}", "did you mean GenericWorkload"),
        ("featureGates: {GenericWorkload: maybe}", r"featureGates\.GenericWorkload: expected true"),
        ("failSwapOn: sometimes", "failSwapOn: expected true or false"),
        ("syncFrequency: soon", "syncFrequency: expected a duration"),
        ("memoryManagerPolicy: static", "expected one of None, Static"),
        ("reservedMemory: [{numaNode: 0, limits: {memory: 0}}]", "may not be zero for NUMA node 0"),
        ("reservedMemory: [{numaNode: 0, limits: {cpu: 1}}]", r"\[0\]\.limits\.cpu: only memory"),
        ("reservedMemory: [{node: 0}]", r"reservedMemory\[0\]\.node: unknown key"),
        ("reservedMemory: [&a {limits: {memory: 1}}, *a]", r"\[1\].* has a duplicate value"),
        ("cpuManagerPolicyOptions: {full-pcpu-only: 1}", "Policy option; did you mean full-pcpus"),
        ("topologyManagerPolicyOptions: {x: 1}", "unknown Topology Manager Policy option"),
        ("topologyManagerPolicyOptions: {max-allowable-numa-nodes: '7'}", "not be less than 8"),
        ("[a, b]", "expected keys and values"),
    ],
)
def test_a_wrong_value_names_its_key(text, message):
    with pytest.raises(UsageError, match=message):
        parse_config(yaml.safe_load(text))


@pytest.mark.parametrize(
    "text",
    [
        "cgroupDriver: systemd",
        "cpuCFSQuota: false",
        "cpuCFSQuotaPeriod: 10ms",
        "staticPodPath: /etc/kubernetes/manifests",
        "memorySwap: {swapBehavior: LimitedSwap}",
        "featureGates: {PodLevelResourceManagers: true}",
    ],
)
def test_an_option_that_is_not_implemented_is_refused(text):
    with pytest.raises(UsageError, match=f"{text.partition(':')[0]}.* does not implement"):
        parse_config(yaml.safe_load(text))


def with_options(*options, alpha=True, beta=True, **fields):
    gates = {"CPUManagerPolicyAlphaOptions": alpha, "CPUManagerPolicyBetaOptions": beta}
    on = dict.fromkeys(options, "true")
    return parse_config(
        {"cpuManagerPolicy": "static", "cpuManagerPolicyOptions": on, **fields}, gates
    )


def test_an_option_that_is_off_needs_no_gate():
    config = with_options(alpha=False, cpuManagerPolicyOptions={"align-by-socket": "false"})
    assert not config.align_by_socket


def test_the_options_and_the_memory_policy_are_read():
    config = with_options(
        "align-by-socket",
        "distribute-cpus-across-numa",
        memoryManagerPolicy="Static",
        reservedMemory=[{"numaNode": 1, "limits": {"memory": "1Gi"}}],
        topologyManagerPolicyOptions={
            "prefer-closest-numa-nodes": "true",
            "max-allowable-numa-nodes": "12",
        },
    )
    assert config == KubeletConfig(
        feature_gates=config.feature_gates,
        cpu_manager_policy="static",
        align_by_socket=True,
        distribute_cpus_across_numa=True,
        memory_manager_policy="Static",
        reserved_memory={(1, "memory"): Quantity("1Gi")},
        prefer_closest_numa_nodes=True,
        max_allowable_numa_nodes=12,
    )


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ("align-by-socket", {"alpha": False}, "Alpha-level Options not enabled"),
        ("distribute-cpus-across-numa", {"beta": False}, "Beta-level Options not enabled"),
        ("align-by-socket", {"topologyManagerPolicy": "single-numa-node"}, "is incompatible"),
        ("distribute-cpus-across-cores full-pcpus-only", {}, "only and distribute-cpus-across-c"),
        ("prefer-align-cpus-by-uncorecache distribute-cpus-across-numa", {}, "at the same time"),
    ],
)
def test_an_option_needs_its_gate_and_must_suit_the_others(options, settings, message):
    with pytest.raises(UsageError, match=f"cpuManagerPolicyOptions: .*{message}"):
        with_options(*options.split(), **settings)


_INNER_KEYS = st.sampled_from(["cpu", "memory.available", "x509", "GenericWorkload", "x"])
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.text("019.-,%msGi"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_INNER_KEYS, inner, max_size=2),
    max_leaves=3,
)


@settings(max_examples=500)
@given(st.sampled_from(_USED_KEYS.split()) | st.sampled_from(sorted(UNUSED_KEYS)), _VALUES)
def test_any_value_gives_a_configuration_or_our_error(key, value):
    with contextlib.suppress(UsageError):
        assert parse_config({key: value}).max_pods > 0
