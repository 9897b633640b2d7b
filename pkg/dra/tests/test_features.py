"""Taints, and what is published to an API server that lacks a feature."""

import pytest

from kubeletkit.dra import Capacity, Device, Taint, _features, _publisher

from .fakes import DRIVER, until
from .publishing import ALL, LEFT, RIGHT, WHOLE, Bench, failed

HOT = Taint("example.com/hot", "90", effect="NoExecute")


@pytest.fixture
def bench(node, monkeypatch):
    monkeypatch.setattr(_publisher, "_INTERVAL", 0)
    return Bench(node)


def taints(bench, name):
    return bench.api.published()[name].get("taints")


def ever_stored(bench):
    return [d for event in bench.api.history for d in event["object"]["spec"].get("devices", ())]


async def test_an_unhealthy_partition_is_tainted_and_so_still_counted(bench):
    bench.api.gates.add("DRADeviceTaints")
    bench.prepare(LEFT)
    async with bench.publishing(ALL):
        await bench.offer(*ALL)
        assert await bench.offer(WHOLE, failed(LEFT), RIGHT) == ("80Gi", "whole", "left", "right")
        (taint,) = taints(bench, "left")
        assert (taint["key"], taint["effect"]) == (f"{DRIVER}/unhealthy", "NoSchedule")
        await bench.offer(*ALL)
        assert taints(bench, "left") is None


async def test_a_taint_keeps_its_time_for_as_long_as_it_stays(bench):
    bench.api.gates.add("DRADeviceTaints")
    hot = Device("a", taints=[HOT])
    async with bench.publishing([hot]):
        await bench.offer(hot)
        first = taints(bench, "a")
        assert first[0].items() > {"key": HOT.key, "value": "90", "effect": "NoExecute"}.items()
        bench.api.remove_slices()  # As a kubelet does when it starts.
        await bench.offer(hot)
        assert taints(bench, "a") == first
    async with bench.publishing([hot]):
        await bench.offer(hot, Device("b"))
        assert taints(bench, "a") == first
        await bench.offer(Device("a"))
        await bench.offer(hot)
        assert taints(bench, "a")[0]["timeAdded"] != first[0]["timeAdded"]


async def test_without_taints_a_tainted_device_is_never_on_offer(bench, caplog):
    noted = Device("noted", taints=[Taint("fyi", effect="None")])
    devices = [Device("hot", taints=[HOT]), Device("broken", healthy=False), noted]
    async with bench.publishing(devices):
        assert await bench.offer(*devices) == (None, "noted")
    assert not {"hot", "broken"} & {device["name"] for device in ever_stored(bench)}
    assert caplog.text.count("turn on the feature gate DRADeviceTaints") == 1


async def test_a_gate_that_goes_off_or_comes_on_is_noticed(bench, monkeypatch):
    bench.api.gates.add("DRADeviceTaints")
    hot = Device("a", taints=[HOT])
    async with bench.publishing([hot]):
        assert await bench.offer(hot) == (None, "a")
        bench.api.gates.remove("DRADeviceTaints")
        assert await bench.offer(hot) == (None,)
        bench.api.gates.add("DRADeviceTaints")
        monkeypatch.setattr(_features, "_TRUSTED_SECONDS", 0)
        assert await bench.offer(hot) == (None, "a")
        assert taints(bench, "a")


async def test_taints_that_1_34_refuses_do_not_hold_up_the_others(bench, caplog):
    bench.api.minor = "34"
    bench.api.gates.add("DRADeviceTaints")
    devices = [
        Device("a", taints=[HOT, Taint("fyi", effect="None")]),
        Device("many", taints=[Taint(f"t{n}") for n in range(5)]),
    ]
    async with bench.publishing(devices):
        assert await bench.offer(*devices) == (None, "a")
    assert [taint["key"] for taint in taints(bench, "a")] == [HOT.key]
    assert "1.35 or later" in caplog.text


async def test_without_counters_devices_that_overlap_are_never_on_offer_together(bench, caplog):
    bench.api.gates.remove("DRAPartitionableDevices")
    async with bench.publishing(ALL):
        assert await bench.offer(*ALL) == (None, "whole")
        assert await bench.offer(LEFT, RIGHT, WHOLE) == (None, "whole")
        assert await bench.offer(failed(WHOLE), LEFT, RIGHT) == (None,)
    assert not {"left", "right"} & {device["name"] for device in ever_stored(bench)}
    assert "turn on the feature gate DRAPartitionableDevices" in caplog.text


async def test_without_counters_a_held_half_keeps_the_whole_card_off_offer(bench):
    bench.api.gates.remove("DRAPartitionableDevices")
    bench.prepare(LEFT)
    async with bench.publishing(ALL):
        assert await bench.offer(*ALL) == (None, "left", "right")
        assert await bench.offer(WHOLE) == (None,)
        bench.release()
        await bench.shows(None, "whole")


async def test_lists_and_policies_are_left_out_and_the_gates_are_named(bench, caplog):
    bench.api.gates.clear()
    capacity = {"memory": Capacity("8Gi", step="1Gi")}
    device = Device("a", attributes={"x": [1], "y": 2}, capacity=capacity, shared=True)
    async with bench.publishing([device]):
        assert (await until(bench.api.published))["a"] == {
            "name": "a",
            "attributes": {"y": {"int": 2}},
            "capacity": {"memory": {"value": "8Gi"}},
        }
    assert "DRAListTypeAttributes" in caplog.text
    assert "DRAConsumableCapacity" in caplog.text
