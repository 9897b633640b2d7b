import subprocess
import sys

import pytest

from kubeletkit.core import UsageError
from kubeletkit.resize import CgroupLimits, Outcome, plan, resized

from .fakes import MI, Node, condition, container, pod, reported

NODE = {"status": {"allocatable": {"cpu": "2", "memory": "1Gi"}}}


def test_names_restarts_and_cgroup_values():
    before = pod(
        container("a", "20m", "20Mi", restart_on=["memory"]),
        container("b", "20m", "20Mi", restart_on=["cpu"]),
    )
    forecast = plan(before, resized(resized(before, "a", memory="25Mi"), "b", memory="30Mi"))
    assert (forecast.errors, forecast.restarts, forecast.fit) == ((), ("a",), None)
    assert forecast.cgroups["b"] == CgroupLimits(20, 2000, 30 * MI)
    assert forecast.pod_cgroup == CgroupLimits(40, 4000, 55 * MI)


def test_taking_back_a_deferred_resize_restarts_nothing():
    small, large = (pod(container(cpu=cpu, restart_on=["cpu"])) for cpu in ("1", "2"))
    assert plan(reported(large, small, condition("Pending", "Deferred")), small).restarts == ()


def test_reports_every_error_in_the_servers_order():
    assert plan(pod(container("c1", "1", "1Mi")), pod(container("c1", "2/1", "1Mi/"))).errors == (
        'spec.containers[0].resources.requests: Invalid value: "2": '
        "must be less than or equal to cpu limit of 1",
        'spec: Invalid value: "Guaranteed": Pod QOS Class may not change as a result of resizing',
        "spec.containers[0].resources.limits: Forbidden: resource limits cannot be removed",
    )


def with_init(cpu):
    return pod(container(), initContainers=[container("i", cpu)])


def pod_level(cpu):
    return pod(container(), resources={"requests": {"cpu": cpu}})


def with_claim(cpu, **fields):
    user = container("user", cpu, **fields)
    user["resources"]["claims"] = [{"name": "card"}]
    return pod(container(), initContainers=[user]) if fields else pod(user)


@pytest.mark.parametrize("fields", [{}, {"restartPolicy": "Always"}], ids=["app", "sidecar"])
@pytest.mark.parametrize("minor", range(33, 38))
def test_a_pod_with_claims_is_refused_before_1_37(minor, fields):
    errors = plan(with_claim("1", **fields), with_claim("2", **fields), version=f"1.{minor}").errors
    assert ["only cpu and memory resources" in error for error in errors] == [True] * (minor < 37)


@pytest.mark.parametrize(
    ("before", "after", "last_to_refuse", "first_to_accept", "text"),
    [
        (pod(container(memory="2Mi")), pod(container(memory="1Mi")), "1.33", "1.34", "decreased"),
        (with_init("1"), with_init("2"), "v1.35.2+k3s1", "1.36", "are immutable"),
        (pod_level("1"), pod_level("2"), "1.35", "1.36", "feature gate is disabled"),
    ],
)
def test_rules_follow_the_version_and_are_lenient_without_one(
    before, after, last_to_refuse, first_to_accept, text
):
    [error] = plan(before, after, version=last_to_refuse).errors
    assert text in error
    assert plan(before, after, version=first_to_accept).errors == plan(before, after).errors == ()


def test_newer_servers_refuse_more_than_the_node_has():
    before = pod(container(cpu="1"))
    assert plan(before, resized(before, cpu=3), node=NODE, version="1.34").errors == ()
    assert plan(before, resized(before, cpu=2), node=NODE, version="1.36").errors == ()
    assert plan(before, resized(before, cpu=3), node=NODE, version="1.36").errors == (
        "node didn't have enough allocatable resources: cpu, requested: 3000, allocatable: 2000",
    )


@pytest.mark.parametrize(
    ("cpu", "outcome"),
    [("1500m", Outcome.DONE), ("1501m", Outcome.DEFERRED), ("2001m", Outcome.INFEASIBLE)],
)
async def test_fit_is_what_the_node_then_decides(tmp_path, cpu, outcome):
    mine, other = pod(container(cpu="1")), pod(container(cpu="500m"), name="other")
    waiting = reported(resized(other, cpu="9"), other)
    finished = pod(container(cpu="2"), name="old", status={"phase": "Succeeded"})
    fit = plan(mine, resized(mine, cpu=cpu), node=NODE, node_pods=[mine, waiting, finished]).fit
    node = Node(tmp_path)
    await node.add(mine)
    await node.add(other)
    await node.resize(resized(mine, cpu=cpu))
    assert fit.outcome is outcome
    assert [c["message"] for c in node.resizer.conditions("p")] == [fit.message] * (not fit)


def test_takes_the_official_clients_models():
    from kubernetes.client import V1Container, V1Pod, V1PodSpec, V1ResourceRequirements

    resources = V1ResourceRequirements(limits={"cpu": "1"})
    model = V1Pod(spec=V1PodSpec(containers=[V1Container(name="a", resources=resources)]))
    assert plan(model, resized(model, cpu="2")).cgroups == {"a": CgroupLimits(2048, 200_000)}


def test_what_is_not_a_pod_is_named():
    with pytest.raises(UsageError, match="got a Deployment"):
        plan({"kind": "Deployment", "spec": {"template": {}}}, {})


def test_imports_with_neither_linux_nor_grpc_nor_the_official_client():
    script = (
        "import sys, asyncio, aiohttp\n"
        "absent = 'fcntl pwd resource asyncinotify grpc kubernetes'.split()\n"
        "sys.modules.update(dict.fromkeys(absent))\n"
        "import kubeletkit.resize"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
