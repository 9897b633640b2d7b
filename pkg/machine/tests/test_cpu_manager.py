import asyncio
from fractions import Fraction
from unittest import mock

import pytest

from kubeletkit.core import KubeletKitError, Quantity, Rejection, UsageError
from kubeletkit.internal.model import all_containers, quantities
from kubeletkit.internal.model.hints import Hint
from kubeletkit.internal.store import Checkpoint
from kubeletkit.machine._take import CpuPicker
from kubeletkit.machine.config import ResourceConfig, allocatable
from kubeletkit.machine.cpu_manager import CpuManager
from kubeletkit.machine.hardware import Machine, Place, discover, simulate

STATIC = {"cpu_manager_policy": "static", "reserved_system_cpus": frozenset({1})}
WHOLE_CORES = {"full_pcpus_only": True}
STRICT = {"strict_cpu_reservation": True}


def container(name, cpu, **fields):
    return {"name": name, "resources": {"limits": {"cpu": cpu, "memory": "1Mi"}}, **fields}


def pod(uid, *cpus, init=()):
    containers = [container(f"c{index}", cpu) for index, cpu in enumerate(cpus)]
    return {"metadata": {"uid": uid}, "spec": {"containers": containers, "initContainers": [*init]}}


def admit(manager, pod, affinity=None):
    for member in all_containers(pod):
        asyncio.run(manager.assign(pod, member, Hint(affinity, True)))
    return [manager.exclusive(pod["metadata"]["uid"], c["name"]) for c in all_containers(pod)]


@pytest.fixture
def start(tmp_path):
    return lambda config=STATIC, shape="1x4x2": CpuManager(
        simulate(shape), ResourceConfig(**config), tmp_path
    )


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ([2, 2, 1], [{0, 4}, {2, 6}, {5}]),
        ([1, 2, 1], [{5}, {0, 4}, {2}]),
        ([3], [{0, 4, 5}]),
    ],
)
def test_whole_cores_go_first_and_half_used_ones_are_filled(start, counts, expected):
    assert admit(start(), pod("a", *counts)) == expected


def test_a_whole_socket_is_taken_if_it_fits_and_otherwise_the_fullest_is_used(start):
    manager = start(shape="2x2x2")
    assert admit(manager, pod("a", 4, 2)) == [{2, 3, 6, 7}, {0, 4}]


def test_with_several_numa_nodes_a_socket_the_socket_is_the_upper_level():
    machine = Machine({n: Place(n // 2, n // 4, n) for n in range(8)}, 0, (0, 1, 2, 3))
    take = CpuPicker(machine, ResourceConfig()).take
    assert take(machine.cpus - {7}, 2) == {4, 5}
    assert take(machine.cpus - {0}, 5) == {1, 4, 5, 6, 7}


def test_a_reserved_amount_is_rounded_up_and_taken_in_the_same_order(start):
    amounts = {
        "kube_reserved": quantities({"cpu": "600m"}),
        "system_reserved": quantities({"cpu": "600m"}),
    }
    assert start({"cpu_manager_policy": "static"} | amounts).allocatable() == {1, 2, 3, 5, 6, 7}


def test_only_whole_cpus_of_guaranteed_pods_are_exclusive(start):
    manager = start()
    assert admit(manager, pod("a", "1500m", "2000m")) == [set(), {0, 4}]
    assert admit(manager, pod("burstable", 1, init=[{"name": "i"}])) == [set(), set()]
    pod_level = pod("b", 1)
    pod_level["spec"]["resources"] = {"limits": {"cpu": 1, "memory": "1Mi"}}
    assert admit(manager, pod_level) == [set()]
    assert manager.cpuset("a", "c0") == {1, 2, 3, 5, 6, 7}
    assert manager.cpuset("a", "c1") == {0, 4}


def test_the_policy_none_confines_nobody(start):
    manager = start({"reserved_system_cpus": frozenset({1})})
    assert admit(manager, pod("a", 2)) == [set()]
    assert (manager.cpuset("a", "c0"), manager.allocatable()) == (None, set())


def test_a_strict_reservation_leaves_the_shared_pool(start):
    assert start(STATIC | STRICT).cpuset("a", "c") == {0, 2, 3, 4, 5, 6, 7}


def test_an_init_containers_cpus_are_reused_but_a_sidecars_are_not(start):
    init = [container("init", 3), container("sidecar", 1, restartPolicy="Always")]
    first, sidecar, app = admit(start(shape="1x4x1"), pod("a", 2, init=init))
    assert (first, sidecar, app) == ({0, 2, 3}, {0}, {2, 3})


def test_the_hinted_node_is_used_as_far_as_it_goes(start):
    assert admit(start(shape="2x2x1"), pod("a", 1, 2), frozenset({1})) == [{2}, {0, 3}]


def test_a_hint_is_preferred_only_if_it_is_the_narrowest_on_an_empty_machine(start):
    manager = start(shape="2x2x1")
    admit(manager, pod("a", 1), frozenset({1}))
    two = pod("b", 2)
    assert manager.hints(two, all_containers(two)[0]) == {"cpu": [Hint(frozenset({0, 1}), False)]}


def test_a_shortage_is_worded_as_the_kubelet_words_it(start):
    with pytest.raises(Rejection, match="satisfy request: requested=8, available=7") as caught:
        admit(start(), pod("a", 8))
    assert caught.value.reason == "UnexpectedAdmissionError"


def test_a_shortage_counts_only_what_the_hinted_nodes_could_not_give(start):
    with pytest.raises(Rejection, match="requested=2, available=1"):
        admit(start(shape="2x2x1"), pod("a", 4), frozenset({1}))


@pytest.mark.parametrize(
    ("count", "message"),
    [
        (3, "requested 3 cpus not multiple cpus per core = 2"),
        (8, "available physical CPUs = 6, requested CPUs = 8, CPUs per core = 2"),
    ],
)
def test_whole_cores_only_refuses_a_part_of_a_core(start, count, message):
    with pytest.raises(Rejection, match=message) as caught:
        admit(start(STATIC | WHOLE_CORES), pod("a", count))
    assert caught.value.reason == "SMTAlignmentError"


def test_whole_cores_only_counts_the_siblings_of_reserved_cpus_out_but_may_use_them(start):
    manager = start(STATIC | WHOLE_CORES | {"reserved_system_cpus": frozenset({0, 1})}, "2x2x2")
    with pytest.raises(Rejection, match="available physical CPUs = 4"):
        admit(manager, pod("a", 6))
    assert admit(manager, pod("b", 2), frozenset({0})) == [{4, 5}]


def test_a_restart_does_not_move_a_container(start):
    manager = start()
    admit(manager, pod("a", 2))
    before = admit(manager, pod("b", 2))
    manager.release("a")
    restarted = start()
    assert admit(restarted, pod("b", 2)) == before
    assert admit(restarted, pod("c", 2)) == [{0, 4}]


@pytest.mark.parametrize(
    ("config", "shape", "cause"),
    [
        ({}, "1x4x2", 'configured policy "none" differs from state checkpoint policy "static"'),
        (
            STATIC | {"reserved_system_cpus": frozenset({0})},
            "1x4x2",
            'not all reserved cpus: "0" are present in defaultCpuSet: "1-3,5-7"',
        ),
        (
            STATIC | STRICT,
            "1x4x2",
            'some of strictly reserved cpus: "1" are present in defaultCpuSet: "1-3,5-7"',
        ),
        (
            STATIC,
            "1x2x2",
            'current set of available CPUs "0-3" doesn\'t match with CPUs in state "0-7"',
        ),
    ],
)
def test_a_change_stops_the_start_and_leaves_the_checkpoint(start, tmp_path, config, shape, cause):
    admit(start(), pod("a", 2))
    checkpoint = tmp_path / "cpu_manager_state"
    before = checkpoint.read_bytes()
    with pytest.raises(KubeletKitError) as caught:
        start(config, shape)
    assert str(caught.value) == (
        f"could not restore state from checkpoint: {cause}, please drain this node and delete "
        f'the CPU manager checkpoint file "{checkpoint}" before restarting Kubelet'
    )
    assert checkpoint.read_bytes() == before


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ([], "malformed .expected an object"),
        ({"policyName": "static", "defaultCpuSet": 7}, "defaultCpuSet: expected a string"),
        (
            {"policyName": "static", "defaultCpuSet": "0-7", "entries": {"a": {"c": "2"}}},
            'pod: a, container: c cpuset: "2" overlaps with default cpuset "0-7"',
        ),
    ],
)
def test_a_senseless_checkpoint_stops_the_start(start, tmp_path, saved, cause):
    Checkpoint(tmp_path / "cpu_manager_state", kind="cpu-manager", version=1).save(saved)
    with pytest.raises(KubeletKitError, match=cause):
        start()


def test_cpus_that_cannot_be_recorded_are_not_handed_out(start):
    manager = start()
    with (
        mock.patch.object(Checkpoint, "save", side_effect=OSError("No space left on device")),
        pytest.raises(Rejection, match="No space left"),
    ):
        admit(manager, pod("a", 2))
    assert admit(manager, pod("b", 2)) == [{0, 4}]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"cpu_manager_policy": "static"}, "to be greater than zero"),
        (
            STATIC | {"reserved_system_cpus": frozenset({8})},
            "8 is not a subset of online-cpus: 0-7",
        ),
        (
            {"cpu_manager_policy": "static", "kube_reserved": quantities({"cpu": 9})},
            "the machine has 8",
        ),
    ],
)
def test_a_reservation_must_suit_the_machine(start, config, message):
    with pytest.raises(UsageError, match=message):
        start(config)


def test_allocatable_is_capacity_less_what_is_reserved():
    machine = Machine(simulate("1x4x1").places, 10 * 2**30, (0,))
    config = {
        "reserved_system_cpus": frozenset({0}),
        "kube_reserved": quantities({"cpu": "3", "memory": "1Gi"}),
        "eviction_memory": Fraction(1, 10),
        "pods_per_core": 5,
    }
    assert allocatable(machine, ResourceConfig(**config)) == {
        "cpu": Quantity(3),
        "memory": Quantity("8Gi"),
        "pods": Quantity(20),
    }
    with pytest.raises(UsageError, match='"memory" has a reservation'):
        allocatable(machine, ResourceConfig(kube_reserved=quantities({"memory": "10Gi"})))


@pytest.mark.parametrize("shape", ["", "2x4", "0x1x1", "2x4x2x1", "64x64x2"])
def test_a_senseless_machine_is_refused(shape):
    with pytest.raises(UsageError, match=r"such as 2x4x2|the limit is 1024"):
        simulate(shape)


@pytest.fixture
def sysfs(tmp_path):
    files = {"cpu/online": "0-3", "node/node0/cpulist": "0,2", "node/node1/cpulist": "1,3,4"}
    files["node/node2/cpulist"] = ""
    for cpu in range(4):
        files[f"cpu/cpu{cpu}/topology/physical_package_id"] = cpu % 2
        files[f"cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu % 2},{cpu % 2 + 2}"
    for name, content in files.items():
        path = tmp_path / "sys/devices/system" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{content}\n")
    return tmp_path / "sys"


def test_the_machine_is_the_online_cpus_that_the_node_may_use(sysfs):
    machine = discover(sysfs, usable={1, 2, 3, 4})
    assert machine.places == {1: Place(1, 1, 1, 1), 2: Place(0, 0, 0, 0), 3: Place(1, 1, 1, 1)}
    assert (machine.numa_nodes, machine.simulated) == ((0, 1, 2), False)


def test_without_sysfs_the_way_out_is_named(tmp_path):
    with pytest.raises(KubeletKitError, match="--machine"):
        discover(tmp_path)
