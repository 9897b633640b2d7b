"""The node's side of resizing `spec.resources`."""

import pytest

from kubeletkit.internal.cgroups.limits import Limits
from kubeletkit.internal.store import Checkpoint
from kubeletkit.resize.kubelet import Resizer

from .fakes import MI, Node, container, pod

BARE = container("bare")
CAPPED = container("capped", "100m", "20Mi")


def sized(cpu, memory, *containers, **fields):
    resources = container(cpu=cpu, memory=memory)["resources"]
    return pod(*containers or [BARE, CAPPED], resources=resources, **fields)


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


async def test_the_pod_grows_before_the_containers_that_inherit_and_shrinks_after(node):
    await node.add(sized("500m", "100Mi"))
    assert await node.resize(sized("500m", "200Mi", generation=2))
    assert await node.resize(sized("250m", "200Mi", generation=3))
    assert [name for name, _ in node.writes] == [None, "bare", "bare", None, None]
    assert node.cgroups["p"] == {
        None: Limits(256, 25_000, 200 * MI),
        "bare": Limits(256, 25_000, 200 * MI),
        "capped": Limits(102, 10_000, 20 * MI),
    }
    assert (node.conditions(), node.restarts) == ({}, [])


@pytest.mark.parametrize(
    ("cpu", "memory", "restarts"),
    [("500m", "200Mi", ["bare"]), ("500m", "50Mi/100Mi", []), ("1", "100Mi", [])],
)
async def test_a_container_restarts_only_for_a_limit_that_it_inherits(node, cpu, memory, restarts):
    policy = {"resizePolicy": container(restart_on=["memory"])["resizePolicy"]}
    both = [BARE | policy, CAPPED | policy]
    await node.add(sized("500m", "100Mi", *both))
    assert await node.resize(sized(cpu, memory, *both, generation=2))
    await node.sync()
    assert (node.conditions(), node.restarts) == ({}, restarts)


async def test_a_limit_below_usage_restarts_once_and_leaves_the_pod_as_it_was(node):
    restarting = container("restarting", restart_on=["memory"])
    await node.add(sized("500m", "100Mi", BARE, restarting))
    node.usage[None] = 60 * MI
    assert not await node.resize(sized("500m", "50Mi", BARE, restarting, generation=2))
    node.restart()
    assert not await node.sync()
    assert f"set pod memory limit ({50 * MI}) below current usage ({60 * MI})" in node.message()
    assert node.restarts == ["restarting"]
    status = node.resizer.pod_status(node.pods["p"])
    assert status["allocatedResources"]["memory"] == "50Mi"
    assert status["resources"]["limits"]["memory"] == "100Mi"


async def test_the_pod_is_charged_its_own_request_and_keeps_it_while_deferred(node):
    await node.add(sized("1", "100Mi", name="other"))
    await node.add(sized("500m", "100Mi"))
    await node.resize(sized("1500m", "100Mi", generation=2))
    node.restart()
    assert node.conditions() == {"PodResizePending": "Deferred"}
    assert node.resizer.allocated(node.pods["p"])["spec"]["resources"]["limits"]["cpu"] == "500m"
    node.remove("other")
    await node.sync()
    assert node.resizer.pod_status(node.pods["p"])["resources"]["requests"]["cpu"] == "1500m"


async def test_a_pod_without_amounts_of_its_own_reports_its_containers_totals(node):
    await node.add(pod(container("a", "100m/1", "20Mi/"), container("b", "50m/1", "10Mi")))
    requests = {"cpu": "150m", "memory": "30Mi"}
    assert node.resizer.pod_status(node.pods["p"]) == {
        "allocatedResources": requests,
        "resources": {"requests": requests, "limits": {"cpu": "2"}},
    }


async def test_a_containers_status_shows_an_inherited_limit_only_beside_one_of_its_own(node):
    half = container("half", memory="20Mi")
    await node.add(sized("500m", "100Mi", BARE, half))
    bare, half = (node.resizer.container_status(node.pods["p"], c, True) for c in (BARE, half))
    assert bare == {"resources": {}}
    assert half["resources"]["limits"] == {"cpu": "500m", "memory": "20Mi"}


async def test_the_static_cpu_policy_does_not_hold_back_the_pods_own_cpu(node):
    node.static_cpu_policy = True
    await node.add(sized("1", "100Mi"))
    await node.resize(sized("2", "100Mi", generation=2))
    assert node.cgroups["p"][None].cpu_quota == 200_000


async def test_with_the_gate_off_it_is_infeasible_and_nothing_is_reported(node):
    node.resizer = Resizer(node.root, node, pod_level=False)
    await node.add(sized("1", "100Mi"))
    await node.resize(sized("2", "100Mi", generation=2))
    assert node.conditions() == {"PodResizePending": "Infeasible"}
    assert node.resizer.pod_status(node.pods["p"]) == {}


async def test_a_record_that_leaves_inherited_limits_implicit_restarts_nothing(node):
    restarting = container("c1", restart_on=["cpu", "memory"])
    before = sized("500m/1", "100Mi", restarting)
    await node.add(before)
    sizes = {"c1": {}, "": before["spec"]["resources"]}
    cgroup = {"cpu_shares": 512, "cpu_quota": 100_000, "memory": 100 * MI}
    checkpoint = Checkpoint(node.root / "allocated_pods/p.json", kind="PodAllocation", version=1)
    checkpoint.save({"allocated": sizes, "actuated": sizes, "pod_cgroup": cgroup})
    node.restart()
    assert await node.resize(sized("750m/1", "100Mi", restarting, generation=2))
    assert (node.restarts, node.cgroups["p"][None].cpu_shares) == ([], 768)
