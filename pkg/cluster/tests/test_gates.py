import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubeletkit.cluster import Cluster, ClusterOptions
from kubeletkit.cluster._components.plan import plan
from kubeletkit.cluster._gates import check, complete, for_kubernetes
from kubeletkit.core import UsageError
from kubeletkit.internal.releases import GATES, has

from .fakes import make_setup

GROUP_CLAIMS = {"GenericWorkload": True, "DRAWorkloadResourceClaims": True}


def planned(version, gates=None, **options):
    return plan(make_setup(Path("/state"), version=version, feature_gates=gates or {}, **options))


def served(components):
    flags = (flag.partition("--runtime-config=")[2] for flag in components["apiserver"].command)
    return [flag.removesuffix("=true") for flag in flags if flag]


@pytest.mark.parametrize(
    ("gate", "minor", "node", "told"),
    [
        ("DRAWorkloadResourceClaims", 34, "builtin", False),
        ("DRAWorkloadResourceClaims", 36, "builtin", False),
        ("DRAWorkloadResourceClaims", 36, "kubelet", True),
        ("DRAWorkloadResourceClaims", 37, "builtin", True),
        ("GenericWorkload", 35, "builtin", False),
        ("KubeletAllocatedPodsEndpoint", 36, "builtin", False),
        ("KubeletAllocatedPodsEndpoint", 37, "builtin", True),
        ("KubeletPodResourcesGetAllocatable", 34, "builtin", False),
        ("ResourceHealthStatus", 34, "builtin", True),
        ("SomeOtherGate", 34, "builtin", True),
    ],
)
def test_kubernetes_is_not_told_of_gates_that_ours_stand_in_for(gate, minor, node, told):
    assert for_kubernetes({gate: True}, (1, minor), node) == ({gate: True} if told else {})


def test_allocated_pods_is_on_by_default_for_the_builtin_node_only():
    gate = "KubeletAllocatedPodsEndpoint"
    assert complete({}, (1, 34), "builtin")[gate] is True
    assert complete({gate: False}, (1, 34), "builtin")[gate] is False
    assert complete({}, (1, 34), "kubelet") == {}


@pytest.mark.parametrize(
    ("chosen", "minor", "added"),
    [
        ({"ResourceHealthStatus": False}, 35, {}),
        ({"ResourceHealthStatus": False}, 36, {"ResourceHealthStatusMessage": False}),
        ({"DRADeviceTaints": False}, 37, {"DRADeviceTaintRules": False}),
        ({"PodLevelResources": False}, 36, {"InPlacePodLevelResourcesVerticalScaling": False}),
        ({"DRADeviceTaintRules": True}, 35, {"DRADeviceTaints": True}),
        ({"WorkloadAwarePreemption": True}, 36, {"GangScheduling": True, "GenericWorkload": True}),
        ({"InPlacePodLevelResourcesVerticalScaling": True}, 35, {"NodeDeclaredFeatures": True}),
        ({"DynamicResourceAllocation": False}, 33, {}),
    ],
)
def test_what_follows_from_a_gate_is_added(chosen, minor, added):
    assert complete(chosen, (1, minor), "kubelet") == chosen | added


@pytest.mark.parametrize(
    ("chosen", "minor", "node", "cause"),
    [
        ({"InPlacePodVerticalScaling": False}, 35, "kubelet", "locked to true"),
        ({"KubeletPodResourcesGet": False}, 36, "builtin", "locked to true"),
        ({"DRAConsumableCapacity": True}, 33, None, "unrecognized .* it comes in 1.34"),
        ({"SidecarContainers": True}, 37, None, "unrecognized feature gate: SidecarContainers$"),
        ({"KubeletAllocatedPodsEndpoint": True}, 34, "kubelet", "the built-in node has it"),
        ({"KubeletPodResourcesGetAllocatable": False}, 34, "kubelet", "the built-in node has it"),
        ({"GangScheduling": True}, 36, "builtin", "PodGroup layer takes their place"),
        ({**GROUP_CLAIMS, "GenericWorkload": False}, 37, None, r"disabled: \[GenericWorkload]"),
    ],
)
def test_a_gate_that_cannot_be_honoured_is_refused(chosen, minor, node, cause):
    with pytest.raises(UsageError, match=cause):
        check(chosen, (1, minor), node)


async def test_a_locked_gate_is_not_blamed_on_the_builtin_node(short_tmp):
    gates = {"InPlacePodVerticalScaling": False}
    with pytest.raises(UsageError, match="locked to true"):
        await Cluster.up(short_tmp, ClusterOptions(kubernetes="1.36", feature_gates=gates))
    with pytest.raises(UsageError, match="locked to true"):
        await Cluster(make_setup(short_tmp, version="1.36.2")).set_feature_gates(gates)


def test_a_deprecated_gate_can_be_switched_off_until_it_is_locked():
    gates = {"DisableCPUQuotaWithExclusiveCPUs": False}
    check(gates, (1, 36), "kubelet")
    with pytest.raises(UsageError, match="locked to true"):
        check(gates, (1, 37), "kubelet")


@given(
    st.dictionaries(st.sampled_from(sorted(GATES)), st.booleans(), max_size=3),
    st.sampled_from([(1, 35), (1, 36), (1, 37)]),
    st.sampled_from(["builtin", "kubelet"]),
)
def test_gates_that_are_accepted_leave_kubernetes_no_unmet_dependency(chosen, release, node):
    try:
        check(chosen, release, node)
    except UsageError:
        return
    gates = for_kubernetes(complete(chosen, release, node), release, node)
    known = {name for name, gate in GATES.items() if gate.is_known_to(release)}
    on = {name for name in known if has(name, release, gates)}
    assert gates.keys() <= known
    assert {need for name in on for need in GATES[name].needs} & known <= on


def test_the_real_kubelets_own_gates_are_completed_too():
    config = {"featureGates": {"ResourceHealthStatus": False}}
    files = planned("1.36.2", node="kubelet", config=config)["node"].files
    (text,) = files.values()
    assert json.loads(text)["featureGates"]["ResourceHealthStatusMessage"] is False


@pytest.mark.parametrize(("on", "apis"), [(True, ["api/alpha", "api/beta"]), (False, [])])
def test_a_whole_stage_of_gates_brings_that_stages_apis(on, apis):
    assert served(planned("1.36.2", {"AllAlpha": on, "AllBeta": on}, node="kubelet")) == apis


def test_dra_is_switched_on_where_it_is_beta():
    components = planned("1.33.4")
    assert served(components) == ["resource.k8s.io/v1beta1", "resource.k8s.io/v1beta2"]
    assert "claim-controller" in components
    assert served(planned("1.34.3")) == []


@pytest.mark.parametrize(
    ("version", "node", "api"),
    [
        ("1.36.2", "builtin", None),
        ("1.36.2", "kubelet", "v1alpha2"),
        ("1.37.3", "builtin", "v1beta1"),
    ],
)
def test_groups_come_from_the_layer_or_from_kubernetes_and_never_both(version, node, api):
    components = planned(version, GROUP_CLAIMS, node=node)
    assert served(components) == ([f"scheduling.k8s.io/{api}"] if api else [])
    protected = "podgroup-protection" in " ".join(components["controller-manager"].command)
    assert (protected, "podgroups" in components) == (bool(api), not api)
