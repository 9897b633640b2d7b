"""Three NUMA nodes with 10Gi of memory each for pods. The last two have 2Gi of huge pages too."""

import asyncio
from unittest import mock

import pytest

from kubeletkit.core import KubeletKitError, Quantity, Rejection, UsageError
from kubeletkit.internal.model import all_containers, uid
from kubeletkit.internal.model.hints import Hint
from kubeletkit.internal.store import Checkpoint
from kubeletkit.machine.config import ResourceConfig, allocatable, capacity
from kubeletkit.machine.hardware import NumaNode, assemble
from kubeletkit.machine.memory_manager import MemoryManager
from kubeletkit.machine.topology_manager import UNALIGNED

GI, PAGES = 2**30, "hugepages-1Gi"
NODES = [NumaNode(11 * GI, {GI: 0}, ()), *[NumaNode(12 * GI, {GI: 2}, ())] * 2]
MACHINE = assemble(NODES, sockets=3, cores=1, threads=1)
STATIC = {
    "memory_manager_policy": "Static",
    "eviction_memory": Quantity("1Gi"),
    "reserved_memory": {(0, "memory"): Quantity("1Gi")},
}


def container(name, gibibytes, pages=0, **fields):
    limits = {"cpu": "100m", "memory": f"{gibibytes}Gi"} | ({PAGES: f"{pages}Gi"} if pages else {})
    return {"name": name, "resources": {"limits": limits}, **fields}


def pod(name, gibibytes, pages=0, init=()):
    spec = {"containers": [container("app", gibibytes, pages)], "initContainers": [*init]}
    return {"metadata": {"uid": name}, "spec": spec}


def on(*nodes, preferred=False):
    return Hint(frozenset(nodes), preferred)


def shown(blocks):
    """Such as `4@01 2@01`: the size in Gi, and the NUMA nodes."""
    return " ".join(f"{b.size // GI}@{''.join(map(str, sorted(b.numa_nodes)))}" for b in blocks)


def held(manager, pod):
    return [shown(manager.blocks(uid(pod), each["name"])) for each in all_containers(pod)]


def admit(manager, pod, hint=UNALIGNED):
    for each in all_containers(pod):
        asyncio.run(manager.assign(pod, each, hint))
    return held(manager, pod)


@pytest.fixture
def start(tmp_path):
    return lambda config=STATIC, machine=MACHINE: MemoryManager(
        machine, ResourceConfig(**config), tmp_path
    )


def test_huge_pages_are_a_resource_of_their_own_and_leave_allocatable_memory(start):
    config = ResourceConfig(**STATIC)
    for listed, memory in (capacity, "35Gi"), (allocatable, "30Gi"):
        assert [str(listed(MACHINE, config)[key]) for key in ("memory", PAGES)] == [memory, "4Gi"]
    assert shown(start().allocatable()) == "10@0 2@1 10@1 2@2 10@2"


def test_only_guaranteed_pods_without_pod_level_resources_get_blocks(start):
    burstable, pod_level = pod("a", 1, init=[{"name": "i"}]), pod("b", 1)
    pod_level["spec"]["resources"] = {"limits": {"cpu": 1, "memory": "1Gi"}}
    manager = start()
    assert [admit(manager, each) for each in (burstable, pod_level)] == [["", ""], [""]]


def test_the_policy_none_pins_nothing(start):
    manager = start({})
    assert (admit(manager, pod("a", 1)), manager.allocatable()) == ([""], [])


def test_all_types_come_from_the_fewest_and_lowest_nodes_that_have_them(start):
    manager = start()
    pods = [pod("a", 6), pod("b", 1, pages=2), pod("c", 5), pod("d", 1, pages=1)]
    assert [admit(manager, p) for p in pods] == [["6@0"], ["2@1 1@1"], ["5@1"], ["1@2 1@2"]]


def test_nodes_that_share_a_block_are_offered_only_together_until_it_has_gone(start):
    manager = start()
    assert admit(manager, pod("wide", 15)) == ["15@01"]
    assert manager.pod_hints(pod("a", 1)) == {"memory": [on(2, preferred=True), on(0, 1)]}
    assert admit(manager, pod("a", 9)) + admit(manager, pod("b", 2)) == ["9@2", "2@01"]
    manager.retain(["a"])
    assert admit(manager, pod("c", 10)) == ["10@0"]


def test_a_hint_that_has_too_little_is_extended(start):
    assert admit(start(), pod("a", 15), on(2)) == ["15@02"]


def test_like_the_kubelet_a_hint_for_one_node_of_a_group_is_followed(start):
    manager = start()
    admit(manager, pod("wide", 15))
    assert admit(manager, pod("a", 1), on(1)) == ["1@1"]


@pytest.mark.parametrize(
    ("gibibytes", "hint", "cause"),
    [
        (11, UNALIGNED, "failed to get the default NUMA affinity, no NUMA nodes with enough"),
        (3, on(2), "failed to find NUMA nodes to extend the current topology hint"),
        (3, Hint(None, True), "failed to find the default preferred hint"),
        (3, on(0, preferred=True), "failed to find the extended preferred hint"),
        (1, on(1, 2), "preferred hint violates NUMA node allocation"),
        (0.3, UNALIGNED, "failed to represent quantity as int64"),
    ],
)
def test_a_refusal_is_worded_as_the_kubelet_words_it(start, gibibytes, hint, cause):
    manager = start()
    admit(manager, pod("wide", 15))
    admit(manager, pod("narrow", 9))
    with pytest.raises(Rejection, match=rf"\[memorymanager\] {cause}") as caught:
        admit(manager, pod("a", gibibytes), hint)
    assert caught.value.reason == "UnexpectedAdmissionError"


def test_memory_that_fits_nowhere_has_no_say_in_the_alignment(start):
    assert start().pod_hints(pod("a", 1, pages=5)) == {"memory": None, PAGES: None}


def test_a_pods_hints_are_for_its_peak(start):
    init = [container("sidecar", 4, restartPolicy="Always"), container("init", 7)]
    hints = start().pod_hints(pod("a", 1, init=init))["memory"]
    assert {len(hint.numa) for hint in hints if hint.preferred} == {2}


def test_an_init_containers_memory_is_reused_and_its_rest_freed_once_it_has_ended(start):
    manager = start()
    reusing = pod("a", 3, init=[container("init", 9), container("side", 2, restartPolicy="Always")])
    assert admit(manager, reusing) == ["4@0", "2@0", "3@0"]
    manager.starting(reusing, "init")
    assert admit(manager, pod("b", 5)) == ["5@1"]
    manager.starting(reusing, "side")
    assert admit(manager, pod("c", 5)) == ["5@0"]
    assert admit(start(), reusing) == ["", "2@0", "3@0"]


def test_a_restart_keeps_blocks_and_groups(start):
    admit(start(), pod("wide", 15), on(2))
    restarted = start()
    assert restarted.hints(pod("wide", 15), {"name": "app"})["memory"] == [on(0, 2, preferred=True)]
    assert admit(restarted, pod("wide", 15)) == ["15@02"]
    assert admit(restarted, pod("a", 10)) + admit(restarted, pod("b", 5)) == ["10@1", "5@02"]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({}, 'configured policy "None" differs from state checkpoint policy "Static"'),
        (
            STATIC | {"reserved_memory": {(1, "memory"): Quantity("1Gi")}},
            "the expected machine state is different from the real one",
        ),
    ],
)
def test_a_change_stops_the_start_and_leaves_the_checkpoint(start, tmp_path, config, cause):
    admit(start(), pod("a", 2))
    checkpoint = tmp_path / "memory_manager_state"
    before = checkpoint.read_bytes()
    with pytest.raises(KubeletKitError) as caught:
        start(config)
    assert str(caught.value) == (
        f"could not restore state from checkpoint: [memorymanager] {cause}, please drain this node "
        f'and delete the memory manager checkpoint file "{checkpoint}" before restarting Kubelet'
    )
    assert checkpoint.read_bytes() == before


def test_memory_that_cannot_be_recorded_is_not_handed_out(start):
    manager = start()
    with (
        mock.patch.object(Checkpoint, "save", side_effect=OSError("No space left on device")),
        pytest.raises(Rejection, match="No space left"),
    ):
        admit(manager, pod("a", 10))
    assert admit(manager, pod("b", 10)) == ["10@0"]


@pytest.mark.parametrize(
    ("threshold", "reserved", "message"),
    [
        ("0", {}, "you should specify the system reserved memory"),
        ("1Gi", {}, 'total amount "0" of type "memory" is not equal to the value "1Gi"'),
        ("1Gi", {(0, "memory"): "1Gi", (1, PAGES): "1Gi"}, f'of type "{PAGES}" is not equal'),
        ("1Gi", {(3, "memory"): "1Gi"}, "references a NUMA node 3 that does not exist"),
        ("11Gi", {(1, "memory"): "11Gi"}, "NUMA node 1 has 10Gi of memory, so 11Gi cannot"),
    ],
)
def test_a_reservation_must_suit_the_machine(start, threshold, reserved, message):
    amounts = {pool: Quantity(amount) for pool, amount in reserved.items()}
    with pytest.raises(UsageError, match=message):
        start(STATIC | {"eviction_memory": Quantity(threshold), "reserved_memory": amounts})
