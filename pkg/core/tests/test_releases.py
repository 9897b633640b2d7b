import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubeletkit.core import UsageError
from kubeletkit.internal.releases import (
    GATES,
    apis,
    check_known,
    controllers,
    for_kubernetes,
    for_ours,
    gates_flag,
    is_on,
    parse_gates,
    parse_release,
    with_defaults,
)


@pytest.mark.parametrize(
    ("gate", "release", "told"),
    [
        ("DRAWorkloadResourceClaims", (1, 34), False),
        ("DRAWorkloadResourceClaims", (1, 36), True),
        ("KubeletAllocatedPodsEndpoint", (1, 36), False),
        ("KubeletAllocatedPodsEndpoint", (1, 37), True),
        ("KubeletPodResourcesGetAllocatable", (1, 34), False),
        ("ResourceHealthStatus", (1, 34), True),
        ("DRAConsumableCapacity", (1, 34), True),
    ],
)
def test_kubernetes_is_told_only_of_gates_that_its_release_knows(gate, release, told):
    assert for_kubernetes({gate: True}, release) == ({gate: True} if told else {})


@pytest.mark.parametrize(
    ("gate", "minor", "on"),
    [
        ("ResourceHealthStatus", 30, False),
        ("ResourceHealthStatus", 35, False),
        ("ResourceHealthStatus", 36, True),
        ("GenericWorkload", 37, False),
        ("SidecarContainers", 37, True),
    ],
)
def test_a_gates_default_follows_its_stage(gate, minor, on):
    assert GATES[gate].default((1, minor)) is on


def test_a_gate_brings_its_controller_and_its_releases_api():
    gates = {"DRADeviceTaints": True, "GenericWorkload": True}
    assert controllers(gates, (1, 34)) == ["device-taint-eviction-controller"]
    assert apis(gates, (1, 34)) == ["resource.k8s.io/v1alpha3"]
    assert apis(gates, (1, 37)) == ["scheduling.k8s.io/v1beta1"]


def test_stages_are_listed_in_order():
    assert all(list(gate.stages) == sorted(gate.stages) for gate in GATES.values())


def test_our_components_default_to_what_they_implement():
    assert is_on("KubeletPodResourcesGet")
    assert not is_on("KubeletPodResourcesGet", {"KubeletPodResourcesGet": False})
    assert not is_on("MemoryQoS")


def test_a_gate_that_only_kubernetes_can_offer_is_left_for_it_to_refuse():
    gates = {"InPlacePodLevelResourcesVerticalScaling": True}
    assert for_kubernetes(gates, (1, 34)) == gates


@pytest.mark.parametrize("version", ["1.34", "v1.34.3+k3s1", "1.34+"])
def test_a_version_gives_its_release(version):
    assert parse_release(version) == (1, 34)


def test_our_components_are_told_only_of_gates_that_they_act_on():
    gates = {"GenericWorkload": True, "DRAAdminAccess": False, "KubeletPodResourcesGet": False}
    assert set(for_ours(gates, "node")) == {"GenericWorkload", "KubeletPodResourcesGet"}
    assert set(for_ours(gates, "claim-controller")) == {"GenericWorkload", "DRAAdminAccess"}
    assert set(for_ours(gates, "podgroups")) == {"GenericWorkload"}


def test_allocated_pods_is_on_by_default_for_the_builtin_node_only():
    gate = "KubeletAllocatedPodsEndpoint"
    assert with_defaults({}, "builtin")[gate] is True
    assert with_defaults({gate: False}, "builtin")[gate] is False
    assert with_defaults({}, "kubelet") == {}


@pytest.mark.parametrize(
    "gates", [{"KubeletAllocatedPodsEndpoint": True}, {"KubeletPodResourcesGetAllocatable": False}]
)
def test_a_gate_that_would_silently_do_nothing_is_refused(gates):
    with pytest.raises(UsageError, match="1.34 has no feature gate Kubelet"):
        check_known(gates, (1, 34), "kubelet")
    check_known(gates, (1, 34), "builtin")
    check_known({name: not on for name, on in gates.items()}, (1, 34), "kubelet")


@pytest.mark.parametrize("text", ["A", "A=1", "=true", "A B=true", "A=true;B=true", "--x=true"])
def test_badly_written_gates_are_refused(text):
    with pytest.raises(UsageError, match="feature gate"):
        parse_gates(text)


@given(st.dictionaries(st.text("ABab", min_size=1), st.booleans()))
def test_the_flag_reads_back_as_the_same_gates(gates):
    assert parse_gates("".join(gates_flag(gates)).removeprefix("--feature-gates=")) == gates


@given(st.lists(st.sampled_from(["=", ",", "true", "False", "A"]) | st.text()).map("".join))
def test_any_text_gives_gates_or_a_usage_error(text):
    with contextlib.suppress(UsageError):
        gates = parse_gates(text)
        assert all(name.isalnum() and isinstance(on, bool) for name, on in gates.items())
