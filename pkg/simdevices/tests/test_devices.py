"""What the plugins and drivers offer, and what a container gets."""

import contextlib

import pytest

from kubeletkit.core import Quantity
from kubeletkit.dra import AllocatedDevice, Claim, CounterSet, Version
from kubeletkit.machine.file import parse
from kubeletkit.simdevices._driver import SimulatedDriver
from kubeletkit.simdevices._health import Health
from kubeletkit.simdevices._plugin import SimulatedPlugin
from kubeletkit.simdevices._units import units_of

MACHINE = b"""
version: 1
sockets: 2
coresPerSocket: 2
devices:
  - name: gpu
    count: 2
    driver: gpu.example.com
    pciAddress: ["0000:17:00.0", "0000:97:00.0"]
    attributes: {model: big, firmware: {version: 1.2.0}}
    capacity: {memory: 8Gi}
    partitions: [{name: half, count: 2, capacity: {memory: 4Gi}, attributes: {model: small}}]
  - {name: link, driver: gpu.example.com, numaNodes: [], shared: true, capacity: {rate: 10G}}
  - {name: vf, count: 2, numaNodes: [1], resource: example.com/sr-iov, pciAddress: "0000:af:02.0"}
  - {name: far, numaNodes: [], resource: example.com/sr-iov}
  - {name: disk}
"""
UNITS = list(units_of(parse(MACHINE, "machine").devices))


@pytest.fixture
def health(tmp_path):
    return Health(UNITS, tmp_path / "failed")


async def offered(provider):
    async with contextlib.aclosing(provider.devices()) as lists:
        return {device.data.name: device for device in await anext(lists)}


async def test_a_plugin_offers_every_group_of_its_resource_with_numa_nodes(health):
    devices = await offered(SimulatedPlugin("example.com/sr-iov", UNITS, health))
    places = {device.id: device.numa_nodes for device in devices.values()}
    assert places == {"vf-0": (1,), "vf-1": (1,), "far-0": ()}


async def test_a_plugin_prefers_the_machines_order(health):
    plugin = SimulatedPlugin("example.com/sr-iov", UNITS, health)
    devices = list((await offered(plugin)).values())
    ranked = await plugin.prefer(devices[::-1], [], 2)
    assert [device.id for device in ranked] == ["vf-0", "vf-1", "far-0"]


async def test_a_plugins_container_learns_names_and_addresses(health):
    plugin = SimulatedPlugin("example.com/sr-iov", UNITS, health)
    devices = await offered(plugin)
    assert (await plugin.allocate([devices["vf-1"], devices["vf-0"]])).env == {
        "SIMULATED_DEVICE_VF_0": "0000:af:02.0",
        "SIMULATED_DEVICE_VF_1": "0000:af:02.1",
        "PCIDEVICE_EXAMPLE_COM_SR_IOV": "0000:af:02.0,0000:af:02.1",
    }


async def test_a_partition_has_its_cards_place_and_draws_on_its_counters(health):
    devices = await offered(SimulatedDriver("gpu.example.com", UNITS, health))
    assert list(devices)[:4] == ["gpu-0", "gpu-0-half-0", "gpu-0-half-1", "gpu-1"]
    whole, half = devices["gpu-1"], devices["gpu-1-half-0"]
    assert whole.attributes == {
        "partition": "",
        "resource.kubernetes.io/pciBusID": "0000:97:00.0",
        "resource.kubernetes.io/pcieRoot": "pci0000:97",
        "resource.kubernetes.io/numaNode": 1,
        "model": "big",
        "firmware": Version("1.2.0"),
    }
    assert half.attributes == {**whole.attributes, "partition": "half", "model": "small"}
    card = CounterSet("gpu-1", {"memory": "8Gi"})
    assert whole.consumes == {card: {"memory": Quantity("8Gi")}}
    assert half.consumes == {card: half.capacity} == {card: {"memory": Quantity("4Gi")}}


async def test_a_device_without_affinity_has_no_numa_attribute(health):
    link = (await offered(SimulatedDriver("gpu.example.com", UNITS, health)))["link-0"]
    assert "resource.kubernetes.io/numaNode" not in link.attributes
    assert (link.shared, link.consumes) == (True, {})


async def test_each_device_of_a_claim_has_a_variable_of_its_own(health):
    driver = SimulatedDriver("gpu.example.com", UNITS, health)
    devices = await offered(driver)
    names = "gpu-0-half-1", "gpu-1"
    given = [AllocatedDevice(n, request="r", config={}, data=devices[n].data) for n in names]
    edits = await driver.prepare(Claim(namespace="n", name="c", uid="u", devices=given))
    assert [edits[device].env for device in given] == [
        {"SIMULATED_DEVICE_GPU_0_HALF_1": "0000:17:00.0"},
        {"SIMULATED_DEVICE_GPU_1": "0000:97:00.0"},
    ]


async def test_a_change_reaches_every_list_even_one_that_is_not_being_read(health):
    plugin = SimulatedPlugin("example.com/sr-iov", UNITS, health).devices()
    driver = SimulatedDriver("gpu.example.com", UNITS, health).devices()
    await anext(plugin), await anext(driver)
    health.set("vf-1", healthy=False)
    health.set("link-0", healthy=False)
    assert [device.id for device in await anext(plugin) if not device.healthy] == ["vf-1"]
    assert [device.name for device in await anext(driver) if not device.healthy] == ["link-0"]


def test_a_card_takes_its_partitions_along_and_a_partition_fails_alone(health):
    health.set("gpu-0", healthy=False)
    health.set("gpu-1-half-0", healthy=False)
    assert health.failed == {"gpu-0", "gpu-0-half-0", "gpu-0-half-1", "gpu-1-half-0"}
    health.set("gpu-1", healthy=True)
    health.set("gpu-0-half-1", healthy=True)
    assert health.failed == {"gpu-0", "gpu-0-half-0"}


def test_failures_are_stored_with_a_version(health, tmp_path):
    health.set("vf-0", healthy=False)
    assert Health(UNITS, tmp_path / "failed").failed == {"vf-0"}
    assert '"kind": "FailedDevices", "version": 1' in (tmp_path / "failed").read_text()


def test_a_corrupt_file_is_set_aside(tmp_path):
    (tmp_path / "failed").write_text("junk")
    assert not Health(UNITS, tmp_path / "failed").failed
    assert (tmp_path / "failed.corrupt-1").read_text() == "junk"


def test_a_failure_that_cannot_be_saved_does_not_happen(health, tmp_path):
    (tmp_path / "failed").mkdir()
    with pytest.raises(IsADirectoryError):
        health.set("vf-0", healthy=False)
    assert not health.failed
