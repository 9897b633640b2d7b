"""The machine file: what it describes, and how it is refused."""

import json

import pytest
import yaml

from kubeletkit.core import Quantity, UsageError
from kubeletkit.dra import Version
from kubeletkit.machine import file
from kubeletkit.machine.hardware import NumaNode, PciDevice, Place, physical_memory, simulate

GI, MI = 2**30, 2**20
BASE = {"version": 1, "sockets": 2, "coresPerSocket": 4, "memory": "8Gi"}
DRA = {"name": "gpu", "driver": "gpu.example.com", "capacity": {"memory": "8Gi"}}
HALF = {"name": "half", "count": 2, "capacity": {"memory": "4Gi"}}


def read(**keys):
    return file.parse(json.dumps(BASE | keys).encode(), "m.yaml")


def test_a_shape_is_the_shortest_file():
    written = file.parse(b"{version: 1, sockets: 2, coresPerSocket: 4, threadsPerCore: 2}", "m")
    assert written == file.load("2x4x2") == simulate("2x4x2")
    assert written.memory == sum(node.memory for node in written.numa.values()) == physical_memory()


def test_cores_fall_into_numa_nodes_and_caches_in_order():
    machine = read(threadsPerCore=2, numaNodes=4, caches=8)
    assert machine.places[5] == machine.places[13] == Place(numa_node=2, socket=1, core=5, cache=5)
    assert machine.cpus_on([1]) == {2, 3, 10, 11}
    assert machine.numa[1].distances == (12, 10, 21, 21)


def test_a_cache_of_exactly_one_numa_node_counts_as_its_socket_as_on_a_kubelet():
    assert [place.cache for place in read(numaNodes=4).places.values()] == [0] * 4 + [1] * 4


def test_an_amount_is_shared_evenly_and_a_list_has_one_for_each_numa_node():
    machine = read(
        memory=["6Gi", "2Gi"], hugepages={"2Mi": 5, "1Gi": [2, 0]}, distances=[[10, 20], [30, 10]]
    )
    assert machine.numa == {
        0: NumaNode(6 * GI, {2 * MI: 3, GI: 2}, (10, 20)),
        1: NumaNode(2 * GI, {2 * MI: 2, GI: 0}, (30, 10)),
    }
    assert (machine.memory, machine.hugepages) == (8 * GI, {2 * MI: 5, GI: 2})


def test_devices_are_spread_over_the_numa_nodes_each_with_its_own_root():
    groups = read(devices=[{"name": "a", "count": 3}, {"name": "b", "numaNodes": []}]).devices
    assert [member for group in groups for member in group.members] == [
        PciDevice("a-0", 0, "0001:00:00.0", "pci0001:00"),
        PciDevice("a-1", 0, "0001:01:00.0", "pci0001:00"),
        PciDevice("a-2", 1, "0002:00:00.0", "pci0002:00"),
        PciDevice("b-0", None, "0100:00:00.0", "pci0100:00"),
    ]


def test_numbers_that_yaml_would_misread_keep_their_spelling():
    text = """
        version: 1
        coresPerSocket: 010
        devices:
          - {name: vf, count: 2, pciAddress: 0000:11:02.7, vendor: 8086, device: 0x0010,
             class: 0200, driver: example.com,
             attributes: {firmware: 1.10, id: 0403, lanes: 16, ecc: true, api: {version: 1.2.0}}}
    """
    machine = file.parse(text.encode(), "m")
    (group,) = machine.devices
    assert len(machine.cpus) == 10
    assert [member.address for member in group.members] == ["0000:11:02.7", "0000:11:03.0"]
    assert (group.vendor, group.device, group.device_class) == (0x8086, 0x10, 0x020000)
    expected = {"firmware": "1.10", "id": "0403", "lanes": 16, "ecc": True, "api": Version("1.2.0")}
    assert group.attributes == expected


def test_a_large_machine_takes_a_few_lines():
    machine = read(
        coresPerSocket=128, threadsPerCore=2, numaNodes=8, devices=[{"name": "gpu", "count": 64}]
    )
    assert [len(machine.cpus_on([node])) for node in machine.numa] == [64] * 8
    assert [each.numa_node for each in machine.devices[0].members] == sorted([*range(8)] * 8)


def test_the_shipped_machines_are_what_they_say():
    assert list(file.shipped()) == ["chiplets", "gpu-server", "telco"]
    gpus = file.load("gpu-server").devices[0]
    assert (len(gpus.members), gpus.partitions[0].capacity["memory"]) == (8, Quantity("40Gi"))
    assert file.load("telco").numa[1].hugepages == {GI: 16, 2 * MI: 1024}
    assert len({place.cache for place in file.load("chiplets").places.values()}) == 16


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_as_windows_saves_it_and_as_json(encoding):
    text = file.content("gpu-server").decode()
    for saved in (text.replace("\n", "\r\n"), json.dumps(yaml.safe_load(text), indent="\t")):
        assert file.parse(saved.encode(encoding), "m") == file.load("gpu-server")


@pytest.mark.parametrize(
    ("keys", "error"),
    [
        ({"version": None}, "version: is required"),
        ({"version": 2, "racks": 1}, "version: this release reads version 1"),
        ({"hugePages": {}}, "hugePages: unknown key; did you mean hugepages?"),
        ({"sockets": 0}, "sockets: must be from 1 to 64"),
        ({"sockets": "two"}, "sockets: expected a whole number"),
        ({"coresPerSocket": 10**15}, "coresPerSocket: must be from 1 to 1024"),
        ({"coresPerSocket": 513}, "coresPerSocket: 2x513x1 makes 1026 CPUs"),
        ({"numaNodes": 3}, "numaNodes: 2 sockets cannot share 3"),
        ({"numaNodes": 16}, "numaNodes: 16 cannot share the machine's 8 cores"),
        ({"numaNodes": 4, "caches": 2}, "caches: 4 NUMA nodes cannot share 2"),
        ({"memory": 512}, "memory: each NUMA node needs at least 128Mi"),
        ({"memory": "-8Gi"}, "memory: each NUMA node needs"),
        ({"memory": "8GB"}, "memory"),
        ({"memory": "1e900"}, "memory: is more than the limit of 64Ti"),
        ({"memory": ["8Gi"]}, "memory: lists 1, and needs one for each of 2"),
        ({"hugepages": {"2M": 1}}, "hugepages.2M: a page size is a power of two"),
        ({"hugepages": {"big": 1}}, "hugepages.big: "),
        ({"hugepages": {"2Mi": 1, "2048Ki": 1}}, "hugepages.2048Ki: this size is given twice"),
        ({"hugepages": {"2Mi": -1}}, "hugepages.2Mi: must not be negative"),
        ({"devices": [{"partitions": [{}] * 4096}]}, "devices: the limit is 4096"),
        ({"hugepages": {"1Gi": [0, 4]}}, "hugepages.1Gi: huge pages take 4096Mi of NUMA node 1"),
        ({"hugepages": {"1Gi": "9" * 19}}, "hugepages.1Gi: huge pages take"),
        ({"distances": [[10, 20]]}, "distances: lists 1"),
        ({"distances": [[10, 20], [20]]}, "distances[1]: lists 1"),
        ({"distances": [[10, 20], [20, 0]]}, "distances[1][1]: a node's distance to itself is 10"),
        ({"distances": [[10, 10], [20, 10]]}, "distances[0][1]: must be from 11 to 254"),
        ({"devices": [{"name": "a", "count": 600}] * 2}, "devices: there are 1200"),
        ({"devices": [{"name": "a"}] * 2}, "devices[1].name: two devices would be named a-0"),
    ],
)
def test_a_wrong_or_impossible_value_names_its_key(keys, error):
    with pytest.raises(UsageError) as caught:
        read(**keys)
    assert str(caught.value).startswith(f"m.yaml: {error}")


@pytest.mark.parametrize(
    ("keys", "error"),
    [
        ({"name": "../x"}, "name: '../x' must be"),
        ({"count": 10**9}, "count: must be from 1 to 1024"),
        ({"numaNodes": 2}, "numaNodes: there is no NUMA node 2"),
        ({"numaNodes": [0, 1]}, "numaNodes: lists 2, but the count is 1"),
        ({"resource": "gpu"}, "resource: 'gpu' is no resource name: it needs a domain"),
        ({"pciAddress": "3b:20.0"}, "pciAddress: '3b:20.0' is not a PCI address"),
        ({"count": 2, "pciAddress": "3b:00.0"}, "pciAddress: the bus 0000:3b cannot be on two"),
        ({"count": 2, "pciAddress": ["3b:00.0"] * 2}, "pciAddress: two devices would be at"),
        ({"count": 3, "pciAddress": ["3b:00.0"] * 2}, "pciAddress: lists 2"),
        ({"vendor": "nvidia"}, "vendor: 'nvidia' is not four hexadecimal digits"),
        ({"class": 302}, "class: '302' is not four or six"),
        ({"capacity": {}}, "capacity: only DRA has this"),
        (DRA | {"resource": "example.com/gpu"}, "driver: give a resource"),
        (DRA | {"driver": "GPU"}, "driver: the name 'GPU' must be a DNS subdomain"),
        (DRA | {"attributes": {"a-b": 1}}, "attributes.a-b: "),
        (DRA | {"attributes": {"v": {"version": "1"}}}, "attributes.v: '1' is not a semantic"),
        (DRA | {"attributes": {"partition": "x"}}, "attributes.partition: the driver sets"),
        (DRA | {"attributes": {f"a{n}": n for n in range(29)}}, "attributes: "),
        (DRA | {"capacity": {"memory": "-1"}}, "capacity: "),
        (DRA | {"shared": True, "partitions": [HALF]}, "shared: "),
        (DRA | {"partitions": [HALF | {"count": 3}]}, "partitions[0].capacity.memory: 3 parts"),
        (DRA | {"partitions": [HALF | {"capacity": {"x": 1}}]}, "partitions[0].capacity.x: the"),
        (DRA | {"partitions": [HALF | {"capacity": {}}]}, "partitions[0].capacity: is required"),
        (DRA | {"partitions": [HALF, HALF]}, "name: two devices would be named gpu-0-half-0"),
        (DRA | {"capacity": {"vRam": 1}, "partitions": [HALF]}, "capacity.vRam: as a counter"),
        (
            DRA | {"count": 1024, "partitions": [HALF, HALF | {"name": "other"}]},
            "partitions: the limit is 4096",
        ),
    ],
)
def test_a_wrong_device_names_its_key(keys, error):
    with pytest.raises(UsageError) as caught:
        read(devices=[{"name": "gpu"} | keys])
    assert str(caught.value).startswith(f"m.yaml: devices[0].{error}")


def test_what_is_no_machine_is_refused_with_the_choices(tmp_path):
    with pytest.raises(UsageError, match="SOCKETSxCORESxTHREADS.*one of chiplets, gpu-server"):
        file.load("2x4")
    with pytest.raises(UsageError, match="Is a directory"):
        file.load(str(tmp_path))
    with pytest.raises(UsageError, match="larger than the limit of 1 MiB"):
        file.load("/dev/zero")
    with pytest.raises(UsageError, match="expected one machine, found 0"):
        file.load("/dev/null")


@pytest.mark.parametrize("order", [1, -1])
def test_default_addresses_keep_clear_of_those_that_the_file_gives(order):
    # A cloud's virtual machine has each GPU in a domain of its own.
    gpus = {"name": "gpu", "count": 2, "pciAddress": ["0002:00:00.0", "0001:00:00.0"]}
    machine = read(devices=[gpus, {"name": "nic", "count": 2}][::order])
    places = {m.name: (m.address, m.numa_node) for g in machine.devices for m in g.members}
    assert places == {
        "gpu-0": ("0002:00:00.0", 0),
        "gpu-1": ("0001:00:00.0", 1),
        "nic-0": ("0101:00:00.0", 0),
        "nic-1": ("0102:00:00.0", 1),
    }


@pytest.mark.parametrize(
    ("keys", "place"),
    [
        ({"memory": "64GB"}, "memory"),
        ({"memory": ["1Gi", "64GB"]}, "memory[1]"),
        ({"hugepages": {"2Mi": "1Gi"}}, "hugepages.2Mi"),
    ],
)
def test_an_error_has_a_position_only_where_the_file_has_a_list(keys, place):
    with pytest.raises(UsageError) as refusal:
        read(**keys)
    assert str(refusal.value).startswith(f"m.yaml: {place}: ")
