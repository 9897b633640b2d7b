import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubeletkit.core import UsageError
from kubeletkit.internal.releases import (
    GATES,
    api_version,
    apis,
    controllers,
    declared_features,
    for_ours,
    gates_flag,
    has,
    is_on,
    lacks,
    parse_gates,
    parse_release,
    resolve_version,
)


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


@pytest.mark.parametrize("minor", [36, 37])
def test_a_controller_runs_when_its_gate_is_on_by_default(minor):
    assert controllers({}, (1, minor)) == ["device-taint-eviction-controller"]
    assert controllers({"DRADeviceTaints": False}, (1, minor)) == []


def test_a_feature_that_is_lacking_comes_with_the_reason():
    gate = "InPlacePodLevelResourcesVerticalScaling"
    assert lacks(gate, (1, 34), {gate: True}).startswith("needs Kubernetes 1.35 or later")
    assert lacks(gate, (1, 35)) == f"needs the feature gate {gate}, which is off"
    assert has(gate, (1, 35), {gate: True})
    assert [has("ResizeSubresource", (1, minor)) for minor in (31, 32)] == [False, True]


def test_a_kinds_newest_version_follows_the_release():
    versions = [api_version("PodGroup", (1, minor)) for minor in (35, 36, 37)]
    assert versions == [None, "scheduling.k8s.io/v1alpha2", "scheduling.k8s.io/v1beta1"]


def test_a_node_declares_what_it_has_with_its_gate_on_to_a_release_that_asks():
    init, guaranteed = "InPlacePodVerticalScalingInitContainers", "GuaranteedQoSPodCPUResize"
    assert declared_features([init, guaranteed], {}) == [init]
    assert declared_features([init, guaranteed], {}, (1, 35)) == [guaranteed]
    assert declared_features([init], {init: False}) == []
    assert declared_features([init], {"NodeDeclaredFeatures": False}) == []


@pytest.mark.parametrize(
    ("text", "version"), [("1.37", "1.37.3"), ("v1.33", "1.33.4"), ("v1.36.0", "1.36.0")]
)
def test_a_release_stands_for_one_patch(text, version):
    assert resolve_version(text) == version


@pytest.mark.parametrize("text", ["", "1.3", "1.99", "2.34", "latest", "1.37.03", "1.37.3/../x"])
def test_an_unknown_version_lists_the_known_ones(text):
    with pytest.raises(UsageError, match="known ones are .*1.33.4, 1.34.3, .*1.37.3"):
        resolve_version(text)


def test_a_gate_needs_only_listed_gates():
    assert {need for gate in GATES.values() for need in gate.needs} <= GATES.keys()


def test_stages_are_listed_in_order():
    assert all(list(gate.stages) == sorted(gate.stages) for gate in GATES.values())


def test_our_components_default_to_what_they_implement():
    assert is_on("KubeletPodResourcesGet")
    assert not is_on("KubeletPodResourcesGet", {"KubeletPodResourcesGet": False})
    assert not is_on("MemoryQoS")


@pytest.mark.parametrize("version", ["1.34", "v1.34.3+k3s1", "1.34+"])
def test_a_version_gives_its_release(version):
    assert parse_release(version) == (1, 34)


def test_the_node_is_not_told_of_gates_that_work_without_it():
    gates = dict.fromkeys(("DRADeviceTaints", "DRAExtendedResource", "PodsAPI"), True)
    assert set(for_ours(gates, "node")) == {"DRAExtendedResource", "PodsAPI"}


def test_our_components_are_told_only_of_gates_that_they_act_on():
    gates = {"GenericWorkload": True, "DRAAdminAccess": False, "KubeletPodResourcesGet": False}
    assert set(for_ours(gates, "node")) == {"GenericWorkload", "KubeletPodResourcesGet"}
    assert set(for_ours(gates, "claim-controller")) == {"GenericWorkload", "DRAAdminAccess"}
    assert set(for_ours(gates, "podgroups")) == {"GenericWorkload"}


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
