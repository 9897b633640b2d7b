"""What a machine's devices add to a cluster."""

import pytest

from kubeletkit.cluster import ClusterOptions
from kubeletkit.cluster._components.plan import plan
from kubeletkit.cluster._handle.devices import with_their_gates
from kubeletkit.core import UsageError

from .fakes import make_setup

PLUGIN = "resource: example.com/card"
DRIVER = "driver: card.example.com, capacity: {memory: 2Gi}"
PARTITIONS = DRIVER + ", partitions: [{name: half, count: 2, capacity: {memory: 1Gi}}]"
MANY = ", partitions: [&a {name: a, count: 64, capacity: {memory: 1Mi}}, {<<: *a, name: b}]"


@pytest.fixture
def machine(tmp_path):
    def write(keys):
        path = tmp_path / "machine.yaml"
        path.write_text(f"{{version: 1, coresPerSocket: 2, devices: [{{name: card, {keys}}}]}}")
        return str(path)

    return write


def servers(setup):
    return {name: c.follows for name, c in plan(setup).items() if name.startswith("devices")}


def test_nothing_runs_for_a_machine_with_no_device_to_serve(tmp_path, machine):
    for spec in (None, "2x4x2", machine("count: 2")):
        assert not servers(make_setup(tmp_path, machine=spec))


def test_each_node_with_devices_has_one_program_for_them(tmp_path, machine):
    options = {"machine": machine(PLUGIN), "machines": {"kubeletkit-2": None}}
    setup = make_setup(tmp_path, nodes=3, **options)
    assert servers(setup) == {"devices": "node", "devices-3": "node-3"}


@pytest.mark.parametrize(
    ("keys", "minor", "gates"),
    [
        (PLUGIN, 30, []),
        (DRIVER, 34, []),
        (PARTITIONS, 34, ["DRAPartitionableDevices"]),
        (PARTITIONS, 36, []),
        (DRIVER + ", shared: true", 34, ["DRAConsumableCapacity"]),
        (DRIVER + ", attributes: {links: [1, 2]}", 36, ["DRAListTypeAttributes"]),
    ],
)
def test_gates_that_the_devices_need_are_switched_on(machine, keys, minor, gates):
    options = with_their_gates(ClusterOptions(machine=machine(keys)), (1, minor))
    assert options.feature_gates == dict.fromkeys(gates, True)


@pytest.mark.parametrize(
    ("keys", "minor", "gates", "cause"),
    [
        (DRIVER, 31, {}, "card with a DRA driver needs Kubernetes 1.32"),
        (DRIVER + MANY, 34, {}, "card with so many partitions needs Kubernetes 1.35"),
        (PARTITIONS, 32, {}, "card with partitions needs Kubernetes 1.33"),
        (
            PARTITIONS,
            36,
            {"DRAPartitionableDevices": False},
            "DRAPartitionableDevices, which is off",
        ),
    ],
)
def test_devices_that_cannot_be_served_are_refused(machine, keys, minor, gates, cause):
    with pytest.raises(UsageError, match=cause):
        with_their_gates(ClusterOptions(machine=machine(keys), feature_gates=gates), (1, minor))
