"""`spec.resources` in `resized`, `plan` and `views`, and what each release makes of them."""

import pytest

from kubeletkit.core import Quantity
from kubeletkit.resize import POD, CgroupLimits, Outcome, plan, resized, views
from kubeletkit.resize.changes import strategic_patch

from .fakes import MI, condition, container, pod, reported

POD_LEVEL = "InPlacePodLevelResourcesVerticalScaling"
INIT_CONTAINERS = "InPlacePodVerticalScalingInitContainers"


def block(cpu=None, memory=None):
    return container(cpu=cpu, memory=memory)["resources"]


def node(*features):
    status = {"allocatable": {"cpu": "2", "memory": "1Gi"}, "declaredFeatures": features}
    return {"metadata": {"name": "n"}, "status": status}


def test_the_pods_amounts_need_no_choice_of_container():
    before = pod(container("a"), container("b"), resources=block("1", "1Gi/2Gi"))
    patch = strategic_patch(before, resized(before, pod_cpu="2", pod_memory="1536Mi"))
    assert patch == {"spec": {"resources": block("2", "1536Mi/")}}


@pytest.mark.parametrize(("cpu", "added"), [("1", block("3", "2Gi")), ("1/2", block("3/"))])
def test_adding_pod_level_resources_keeps_the_class(cpu, added):
    before = pod(container("a", cpu, "1Gi"), container("b", "1", "1Gi"))
    desired = resized(before, pod_cpu="3")
    assert desired["spec"]["resources"] == added
    assert plan(before, desired, version="1.36").errors == ()


def test_a_container_that_inherits_the_limit_follows_it_under_its_own_policy():
    inherits, own = container("a", restart_on=["memory"]), container("b", None, "1Mi", ["memory"])
    before = pod(inherits, own, resources=block(memory="10Mi"))
    forecast = plan(before, resized(before, pod_memory="20Mi"))
    assert forecast.restarts == ("a",)
    assert forecast.pod_cgroup == forecast.cgroups["a"] == CgroupLimits(memory=20 * MI)


def test_taking_back_a_deferred_resize_of_the_pod_restarts_nothing():
    small, large = (pod(container(restart_on=["cpu"]), resources=block(cpu)) for cpu in "12")
    state = reported(large, small, condition("Pending", "Deferred"))
    state["status"]["resources"] = block("1")
    assert plan(state, small).restarts == ()


def test_the_containers_must_fit_in_the_pod():
    before = pod(container("a", "1/2"), container("b", "1/"), resources=block("2/3"))
    assert plan(before, resized(before, pod_cpu="1/1500m")).errors == (
        'spec.resources.requests[cpu]: Invalid value: "1": '
        "must be greater than or equal to aggregate container requests of 2",
        'spec.resources.containers[0][cpu].limits: Invalid value: "2": '
        "must be less than or equal to pod limits of 1500m",
    )


@pytest.mark.parametrize(("version", "quota"), [("1.36", 200_000), ("1.37", 300_000)])
def test_from_1_37_a_limit_is_filled_in_that_covers_the_request(version, quota):
    before = pod(container(cpu="1/2"))
    assert plan(before, resized(before, pod_cpu="3"), version=version).pod_cgroup.cpu_quota == quota


@pytest.mark.parametrize(("version", "refused"), [("1.36", True), ("1.37", False)])
def test_from_1_37_a_block_that_is_left_out_is_kept(version, refused):
    before = pod(container(cpu="1/2"), resources=block("2/3"))
    errors = plan(before, pod(container(cpu="1/2")), version=version).errors
    assert errors == ("spec.resources: Forbidden: pod-level resources cannot be removed",) * refused


@pytest.mark.parametrize(
    ("version", "gates", "needs"),
    [
        ("1.31", {"InPlacePodVerticalScaling": True}, "1.33"),
        ("1.32", {}, "1.33"),
        ("1.34", {}, "1.36"),
        ("1.35", {}, "1.36"),
        ("1.35", {POD_LEVEL: True}, None),
        ("1.36", {POD_LEVEL: False}, "1.36"),
    ],
)
def test_a_server_that_would_not_take_it_is_an_error(version, gates, needs):
    before = pod(container(cpu="1/"))
    errors = plan(before, resized(before, pod_cpu="2"), version=version, feature_gates=gates).errors
    assert [f"needs Kubernetes {needs}" in error for error in errors] == [True] * bool(needs)


def test_the_node_must_declare_what_the_resize_needs():
    before = pod(container(), initContainers=[container("i", "1/")], resources=block("1/"))
    desired = resized(before, "i", cpu="2", pod_cpu="2")
    assert plan(before, desired, version="1.36", node=node(POD_LEVEL)).errors == (
        f'pod update requires features {INIT_CONTAINERS} which are not available on node "n"',
    )
    assert not plan(before, desired, version="1.36", node=node(POD_LEVEL, INIT_CONTAINERS)).errors


@pytest.mark.parametrize(("cpu", "outcome"), [("1400m", Outcome.DONE), ("1401m", Outcome.DEFERRED)])
def test_a_neighbour_counts_with_what_it_was_allocated(cpu, outcome):
    other = pod(container(), name="other", resources=block("2/"), overhead={"cpu": "100m"})
    other["status"]["allocatedResources"] = {"cpu": "600m"}
    mine = pod(container(), resources=block("1/"))
    forecast = plan(mine, resized(mine, pod_cpu=cpu), node=node(), node_pods=[other])
    assert forecast.fit.outcome is outcome


def test_the_pods_own_views_come_first_when_asked_for():
    status = {"allocatedResources": {"cpu": "2"}, "resources": block("1")}
    state = pod(container(), resources=block("3"), status=status)
    assert (list(views(state)), list(views(state, pod_level=True))) == (["c1"], [POD, "c1"])
    whole = views(state, pod_level=True)[POD]
    sides = whole.desired, whole.allocated, whole.actual
    assert [side.requests["cpu"] for side in sides] == [Quantity(3), Quantity(2), Quantity(1)]
    assert list(views(pod(container()), pod_level=True)) == ["c1"]
