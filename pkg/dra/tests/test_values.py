"""Taints, policies, lists and statuses are checked as they are made, and have the API's form."""

import pytest

from kubeletkit.core import KubeletKitError, UsageError
from kubeletkit.dra import (
    Capacity,
    Condition,
    Device,
    DeviceStatus,
    NetworkData,
    Taint,
    Version,
    _attributes,
    _status,
    pci_attributes,
)
from kubeletkit.dra._slices import contents


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: Taint("too hot"), "must be like the name of a label"),
        (lambda: Taint("hot", "NoExecute!"), "the value 'NoExecute!' must be"),
        (lambda: Taint("hot", effect="PreferNoSchedule"), "is none of"),
        (lambda: Device("a", taints=Taint("hot")), "must be a list of Taint"),
        (lambda: Device("a", taints=[Taint(f"t{n}") for n in range(17)]), "the limit is 16"),
        (lambda: Device("a", attributes={"x": []}), "at least one value"),
        (lambda: Device("a", attributes={"x": [1, True]}), "all of one type"),
        (lambda: Device("a", attributes={"x": [[1]]}), "each item must be a bool"),
        (lambda: Device("a", attributes={"x": [0] * 48, "y": 1}), "49 attribute values"),
        (lambda: Device("a", capacity={"m": Capacity(8, default=1)}), "needs shared=True"),
        (lambda: Capacity(8), "give a default, values or a range"),
        (lambda: Capacity(8, values=[1], min=1), "not both"),
        (lambda: Capacity(8, values=[1, 9]), "9 is more than the total"),
        (lambda: Capacity(8, values=[1, 2], default=3), "not among the values"),
        (lambda: Capacity(20, values=list(range(11))), "at most 10"),
        (lambda: Capacity(8, min=2, default=1), "in this order"),
        (lambda: Capacity(8, step=0), "step must be above 0"),
        (lambda: Capacity(8, min=5, step=4), "at most the total"),
        (lambda: Capacity(8, min=1, step=2, max=6), "max must be min plus a multiple"),
        (lambda: Capacity(8, step="500m"), "whole numbers"),
        (lambda: Condition("Ready", "True"), "must be True, False or None"),
        (lambda: Condition("Ready", reason="link down"), "must be a word"),
        (lambda: Condition("Ready", message="\udcff"), "valid Unicode"),
        (lambda: DeviceStatus(conditions=[Condition("A")] * 2), "each of another type"),
        (lambda: DeviceStatus(data=[1]), "must be a mapping"),
        (lambda: DeviceStatus(data={"x": float("nan")}), "only JSON values"),
        (lambda: DeviceStatus(data={"x": "x" * 10240}), "at most 10240 bytes"),
        (lambda: NetworkData(ips=["192.0.2.5"]), "with a prefix"),
        (lambda: NetworkData(ips="192.0.2.5/24"), "must be a list"),
    ],
)
def test_what_the_api_server_would_refuse_is_refused_where_it_is_written(make, complaint):
    with pytest.raises(UsageError, match=complaint):
        make()


@pytest.mark.parametrize(
    ("options", "policy"),
    [
        ({"default": "1Gi"}, {"default": "1Gi"}),
        ({"values": ["4Gi", "1024Mi"]}, {"default": "1Gi", "validValues": ["1Gi", "4Gi"]}),
        ({"step": "2Gi"}, {"default": "2Gi", "validRange": {"min": "2Gi", "step": "2Gi"}}),
        (
            {"max": "4Gi", "default": "1Gi"},
            {"default": "1Gi", "validRange": {"min": "0", "max": "4Gi"}},
        ),
    ],
)
def test_a_request_policy_is_completed(options, policy):
    device = Device("a", shared=True, capacity={"memory": Capacity("8Gi", **options)})
    (published,) = contents([device])[0]["devices"]
    assert published["capacity"] == {"memory": {"value": "8Gi", "requestPolicy": policy}}


def test_lists_are_published_by_type_and_read_back():
    given = {"b": [False], "i": [0, 1], "s": ["x"], "v": [Version("1.0.0")], "one": False}
    device = Device("a", attributes=given)
    published = contents([device])[0]["devices"][0]["attributes"]
    assert published == {
        "b": {"bools": [False]},
        "i": {"ints": [0, 1]},
        "s": {"strings": ["x"]},
        "v": {"versions": ["1.0.0"]},
        "one": {"bool": False},
    }
    assert _attributes.from_json(published) == device.attributes


@pytest.mark.parametrize("rich", [{"taints": [Taint("t")]}, {"attributes": {"x": [1]}}])
def test_a_slice_with_taints_or_lists_has_64_devices(rich):
    devices = [Device("first", **rich), *(Device(f"d{n}") for n in range(99))]
    assert [len(each["devices"]) for each in contents(devices)] == [64, 36]


def test_a_status_is_read_back_with_canonical_addresses():
    network = NetworkData("eth1", ips=["2001:DB8:0::1/64", "192.0.2.5/255.255.255.0"])
    status = DeviceStatus(conditions=[Condition("Ready", None)], data={"a": (1,)}, network=network)
    assert network.ips == ("2001:db8::1/64", "192.0.2.5/24")
    assert _status.from_json(_status.to_json(status)) == status


@pytest.fixture
def sysfs(tmp_path):
    """A NIC behind a bridge, on the second of four NUMA nodes, of which three share a socket."""
    nic = tmp_path / "devices/pci0000:3a/0000:3a:00.0/0000:3b:00.1"
    (nic / "net/eth0").mkdir(parents=True)
    (nic / "numa_node").write_text("1\n")
    (tmp_path / "bus/pci/devices").mkdir(parents=True)
    (tmp_path / "bus/pci/devices/0000:3b:00.1").symlink_to(f"../../../{nic.relative_to(tmp_path)}")
    for node, socket in enumerate("0001"):
        folder = tmp_path / f"devices/system/node/node{node}"
        (folder / f"cpu{node}/topology").mkdir(parents=True)
        (folder / f"cpu{node}/topology/physical_package_id").write_text(socket)
        (folder / "distance").write_text("11 10 12 11\n")
    return tmp_path


@pytest.mark.parametrize(
    "device", ["0000:3b:00.1", "00000000:3B:00.1", "{}/bus/pci/devices/0000:3b:00.1/net/eth0"]
)
def test_the_standard_attributes_are_read_from_sysfs(sysfs, device):
    assert pci_attributes(device.format(sysfs), sysfs=sysfs) == {
        "resource.kubernetes.io/pciBusID": "0000:3b:00.1",
        "resource.kubernetes.io/pcieRoot": "pci0000:3a",
        "resource.kubernetes.io/numaNode": 1,
    }


def test_the_numa_node_may_be_a_list_or_unknown(sysfs):
    found = pci_attributes("0000:3b:00.1", numa_list=True, sysfs=sysfs)
    assert found["resource.kubernetes.io/numaNode"] == (1, 0)
    (sysfs / "bus/pci/devices/0000:3b:00.1/numa_node").write_text("-1\n")
    assert "resource.kubernetes.io/numaNode" not in pci_attributes("0000:3b:00.1", sysfs=sysfs)


@pytest.mark.parametrize(
    ("device", "complaint"),
    [("0000:00:00.0", "cannot read"), ("3b:00.1", "no PCI address"), ("{}/bus", "not on a PCI")],
)
def test_what_is_no_pci_device_is_named(sysfs, device, complaint):
    with pytest.raises(KubeletKitError, match=complaint):
        pci_attributes(device.format(sysfs), sysfs=sysfs)
