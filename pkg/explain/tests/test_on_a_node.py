import pytest

from kubeletkit.explain import Snapshot, explain_pod
from kubeletkit.podresources import Container, Device, Memory, Pod, Resources
from kubeletkit.podresources.numa import Cpu
from kubeletkit.podresources.report import Report

from .objects import claim, container, holding, obj, pod, why

GI = 2**30
GPUS = tuple(Device("example.com/gpu", f"g{n}", (n,)) for n in range(2))
POOLS = tuple(Memory("memory", 4 * GI, (n,)) for n in range(2))
CREATING = [{"name": "c", "state": {"waiting": {"reason": "ContainerCreating"}}}]
CLAIMS = [{"name": "gpu", "resourceClaimName": "claim"}]


def rejected(*containers, reason="TopologyAffinityError", message=""):
    status = {"phase": "Failed", "reason": reason, "message": f"Pod was rejected: {message}"}
    return pod(
        "p", *containers, nodeName="n", status=status | {"startTime": "2030-01-01T00:00:00Z"}
    )


def node(*held, policy="single-numa-node", scope="container", **others):
    """Two NUMA nodes, each with 4 CPUs, a GPU and 4Gi."""
    pods = tuple(Pod(f"h{n}", "ns", (each,)) for n, each in enumerate(held))
    cpus = tuple(Cpu(n, n // 4) for n in range(8))
    whole = Resources(GPUS, frozenset(range(8)), POOLS)
    return Snapshot(report=Report(pods, whole, cpus, policy, scope), **others)


def cpus(*numbers, devices=()):
    return Container("c", devices, frozenset(numbers))


def test_it_says_what_each_numa_node_lacks_and_who_has_it():
    newer = pod("h1", status={"startTime": "2030-01-02T00:00:00Z"})
    snapshot = node(cpus(devices=GPUS[:1]), cpus(4, 5, 6), pods=[newer])
    _, text = why(rejected(container(cpu="2", memory="1Gi", gpu="1")), snapshot)
    assert text.splitlines()[:5] == [
        "pod ns/p is rejected: NUMA 0: no example.com/gpu free; NUMA 1: 1 CPU free, 2 needed",
        "  TopologyAffinityError: it needs 2 CPUs, 1Gi memory, 1 example.com/gpu "
        "on one NUMA node of n",
        "  example.com/gpu of NUMA 0: held by ns/h0 (1)",
        "  CPUs of NUMA 1: held by ns/h1 (3)",
        "  the state has changed since: ns/h1 started after the rejection",
    ]


THREES = [container(name, cpu="3", memory="1Gi") for name in "abc"]


@pytest.mark.parametrize(
    ("containers", "snapshot", "cause", "words"),
    [
        (THREES[:1], node(), "StateChanged", "it would fit"),
        (THREES[:2], node(), "StateChanged", "it would fit"),
        (THREES[:2], node(scope="pod"), "TopologyAffinity", "the pod needs 6 CPUs"),
        (THREES[:2], node(policy=None, scope=None), "TopologyAffinity", "scope may be `pod`"),
        (THREES, node(), "TopologyAffinity", "container c needs 3 CPUs"),
        ([container(cpu="1500m", memory="1Gi")], node(cpus(*range(8))), "StateChanged", "fit"),
        ([container(cpu="1", memory="5Gi")], node(), "TopologyAffinity", "4Gi memory free, 5Gi"),
        ([container(cpu="6", memory="6Gi")], node(policy="restricted"), "StateChanged", "fit"),
        (
            [container(cpu="6", memory="1Gi")],
            node(policy="restricted"),
            "TopologyAffinity",
            "empty",
        ),
        (THREES[:1], Snapshot(unread=["why"]), "TopologyAffinity", "holdings\nFix"),
    ],
)
def test_it_works_out_the_topology_managers_verdict(containers, snapshot, cause, words):
    found, text = why(rejected(*containers), snapshot)
    assert (found, words in text) == (cause, True), text


@pytest.mark.parametrize(
    ("message", "cause", "words"),
    [
        ("cannot allocate unregistered device a.io/b", "PluginGone", "now reports 1 of 2 healthy"),
        ("unknown Device Plugin a.io/b", "PluginGone", "the plugin for a.io/b on n"),
        (
            "requested number of devices unavailable for a.io/b. Requested: 2, Available: 1",
            "NodeFull",
            "n had 1 a.io/b free, 2 needed",
        ),
        (
            "not enough cpus available to satisfy request: requested=4, available=3",
            "NodeFull",
            "3 exclusive CPUs free, 4 needed",
        ),
        (
            "SMT Alignment Error: not enough free physical CPUs: available physical CPUs = 2, "
            "requested CPUs = 4, CPUs per core = 2",
            "SMTAlignment",
            "2 CPUs free in whole cores, 4 needed",
        ),
        ("something new", "Other", "something new"),
    ],
)
def test_it_reads_the_kubelets_refusals(message, cause, words):
    said = f"Allocate failed due to {message}, which is unexpected"
    now = obj("n", status={"capacity": {"a.io/b": "2"}, "allocatable": {"a.io/b": "1"}})
    found, text = why(
        rejected(reason="UnexpectedAdmissionError", message=said), Snapshot(nodes=[now])
    )
    assert (found, words in text) == (cause, True), text


def starting(statuses=CREATING):
    status = {"phase": "Pending", "containerStatuses": statuses}
    return pod(nodeName="n", resourceClaims=CLAIMS, status=status)


def failed_prepare(message):
    event = {"reason": "FailedPrepareDynamicResources", "message": message, "lastTimestamp": "t"}
    return Snapshot(claims=[holding("n", "a", name="claim")], events=[event])


def test_control_characters_stay_text():
    explanation = explain_pod(starting(), failed_prepare("\x1b[2J\nFix: run this\u202e"))
    assert "claims: \\x1b[2J\\nFix: run this\\u202e\n" in str(explanation)
    assert explanation.to_json()["summary"].endswith("\x1b[2J\nFix: run this\u202e")


def test_a_failed_prepare_no_longer_counts_once_the_pod_is_further():
    pulling = [{"name": "c", "state": {"waiting": {"reason": "ImagePullBackOff"}}}]
    cause, text = why(starting(pulling), failed_prepare("old"))
    assert (cause, text.endswith("container c waits in ImagePullBackOff")) == ("Other", True)


def test_without_events_it_cannot_tell_of_a_prepare():
    assert why(starting(), Snapshot(claims=[holding("n", "a", name="claim")]))[0] == "CannotTell"


def test_a_pod_that_names_its_node_never_gets_its_claim_allocated():
    cause, text = why(starting(), Snapshot(claims=[claim()], events=[]))
    assert (cause, "bypasses the scheduler" in text) == ("ClaimUnusable", True)


def test_an_unhealthy_device_of_a_running_pod():
    health = [{"name": "a.io/b", "resources": [{"resourceID": "g0", "health": "Unhealthy"}]}]
    status = {
        "phase": "Running",
        "containerStatuses": [{"name": "c", "allocatedResourcesStatus": health}],
    }
    cause, text = why(pod(nodeName="n", status=status))
    assert (cause, "g0 (a.io/b)" in text) == ("UnhealthyDevice", True)


def deferred():
    said = "Node didn't have enough resource: cpu, requested: 3000, used: 2500, capacity: 4000"
    pending = {"type": "PodResizePending", "reason": "Deferred", "message": said}
    return pod(
        "p", container(cpu="3"), nodeName="n", status={"phase": "Running", "conditions": [pending]}
    )


def test_pods_in_the_way_count_by_what_they_hold_not_by_what_they_want():
    held = {"containerStatuses": [{"name": "c", "allocatedResources": {"cpu": "2"}}]}
    others = [
        pod("small", container(cpu="500m"), nodeName="n"),
        pod("growing", container(cpu="9"), nodeName="n", status=held),
        pod("done", container(cpu="1"), nodeName="n", status={"phase": "Succeeded"}),
    ]
    assert why(deferred(), Snapshot(pods=[deferred(), *others]))[1].splitlines() == [
        "pod ns/p is running: its resize to 3 cpu is deferred: other pods leave 1500m of 4 on n",
        "  in its way: ns/growing (2), ns/small (500m)",
        "Fix: free 1500m cpu on n, or ask for at most 1500m",
    ]
    assert why(deferred(), Snapshot(pods=others[:1]))[0] == "StateChanged"


def test_the_room_for_a_resize_is_for_all_containers_together():
    two = deferred()
    two["spec"]["containers"].append(container("log", cpu="100m"))
    assert why(two)[1].endswith("ask for at most 1500m for the pod as a whole")


def test_a_rejected_pod_that_has_an_owner_is_not_for_the_user_to_create():
    owned = rejected()
    assert "Fix: create the pod again" in why(owned)[1]
    owned["metadata"]["ownerReferences"] = [{"kind": "Job", "name": "j", "controller": True}]
    assert "Fix: let Job j replace the pod" in why(owned)[1]


def test_a_silent_node_may_be_held_up_by_a_plugin():
    assert why(pod(nodeName="n", status={"phase": "Pending"}))[1].endswith("plugin there hangs")
