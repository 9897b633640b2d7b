import pytest

from kubeletkit.core import Quantity
from kubeletkit.internal.model.devices import DeviceIndex, selects

NODE = {"metadata": {"name": "n", "labels": {"rack": "7"}}}


def offer(*devices, generation=1, count=1, **spec):
    pool = {"name": "p", "generation": generation, "resourceSliceCount": count}
    return {
        "spec": {"driver": "d", "pool": pool, "devices": devices, **(spec or {"nodeName": "n"})}
    }


def claim(device, **result):
    results = [{"driver": "d", "pool": "p", "device": device, **result}]
    status = {"allocation": {"devices": {"results": results}}}
    return {"metadata": {"name": "c", "namespace": "x"}, "status": status}


def states(*arguments):
    index = DeviceIndex(*arguments)
    return {device.id.name: index.state(device) for device in index.devices.values()}


def part(name, size, **fields):
    counters = [{"counterSet": "card", "counters": {"memory": {"value": size}}}]
    return {"name": name, "consumesCounters": counters, **fields}


CARD = offer(count=2, sharedCounters=[{"name": "card", "counters": {"memory": {"value": "8"}}}])
LINK = {"name": "a", "allowMultipleAllocations": True, "capacity": {"speed": {"value": "10G"}}}


def test_only_the_newest_generation_of_a_pool_counts():
    old, new = offer({"name": "old"}), offer({"name": "new"}, generation=2)
    assert states([new, old], []) == states([old, new], []) == {"new": "free"}
    half = offer({"name": "new"}, generation=2, count=2)
    assert states([old, half], []) == {"new": "incomplete"}


def test_admin_access_and_a_pending_claim_hold_nothing():
    claims = [claim("a", adminAccess=True), claim("b"), {"status": {}}]
    assert states([offer({"name": "a"}, {"name": "b"})], claims) == {"a": "free", "b": "held"}


def test_a_shared_device_is_held_once_nothing_is_left_or_a_claim_has_all_of_it():
    share = claim("a", shareID="1", consumedCapacity={"speed": "5G"})
    index = DeviceIndex([offer(LINK)], [share])
    assert index.capacity_left(index.devices["d", "p", "a"]) == {"speed": Quantity("5G")}
    assert states([offer(LINK)], [share]) == {"a": "shared"}
    assert states([offer(LINK)], [share, share]) == {"a": "held"}
    assert states([offer(LINK)], [claim("a")]) == {"a": "held"}
    assert states([offer(LINK | {"capacity": {}})], [share, share]) == {"a": "shared"}


def test_partitions_draw_on_their_counters_once_however_many_claims_share_them():
    shared = part("a", "4", allowMultipleAllocations=True)
    slices = [CARD, offer(part("whole", "8"), shared, part("b", "4"), count=2)]
    claims = [claim("a", shareID="1"), claim("a", shareID="2"), claim("b", adminAccess=True)]
    assert states(slices, claims) == {"whole": "overlapped", "a": "shared", "b": "free"}
    index = DeviceIndex(slices, claims)
    assert len(index.counter_holders(index.pools["d", "p"], ("card", "memory"))) == 2


@pytest.mark.parametrize(
    ("selector", "effect", "state"),
    [
        ({}, "NoSchedule", "tainted"),
        ({"driver": "d", "device": "a"}, "NoExecute", "tainted"),
        ({"pool": "other"}, "NoSchedule", "free"),
        (None, "NoSchedule", "free"),
        ({}, "None", "free"),
    ],
)
def test_a_rule_taints_the_devices_that_it_selects(selector, effect, state):
    rule = {"spec": {"deviceSelector": selector, "taint": {"key": "k", "effect": effect}}}
    assert states([offer({"name": "a"})], [], [rule]) == {"a": state}


@pytest.mark.parametrize(
    ("attributes", "nodes"),
    [
        ({"resource.kubernetes.io/numaNode": {"int": 0}}, (0,)),
        ({"resource.kubernetes.io/numaNode": {"ints": [2, 3]}}, (2,)),
        ({"d/numa": {"int": 1}}, (1,)),
        ({"numaNode": {"int": -1}, "numa": {"string": "1"}}, ()),
    ],
)
def test_the_numa_node_comes_from_an_attribute(attributes, nodes):
    [device] = DeviceIndex([offer({"name": "a", "attributes": attributes})], []).devices.values()
    assert device.numa_nodes == nodes


def test_each_device_may_say_which_nodes_reach_it():
    rack = {"matchExpressions": [{"key": "rack", "operator": "In", "values": ["7"]}]}
    listed = offer(
        {"name": "here", "nodeName": "n"},
        {"name": "there", "nodeName": "m"},
        {"name": "all", "allNodes": True},
        {"name": "rack", "nodeSelector": {"nodeSelectorTerms": [rack]}},
        perDeviceNodeSelection=True,
    )
    found = [(d.node, d.reaches(NODE)) for d in DeviceIndex([listed], []).devices.values()]
    assert found == [("n", True), ("m", False), (None, True), (None, True)]


@pytest.mark.parametrize(
    ("key", "operator", "values", "matches"),
    [
        ("rack", "NotIn", ["7"], False),
        ("row", "NotIn", ["7"], True),
        ("rack", "Exists", None, True),
        ("rack", "DoesNotExist", None, False),
        ("rack", "Gt", ["6"], True),
        ("rack", "Lt", ["7"], False),
        ("row", "Lt", ["7"], False),
    ],
)
def test_node_selectors(key, operator, values, matches):
    term = {"matchExpressions": [{"key": key, "operator": operator, "values": values}]}
    assert selects({"nodeSelectorTerms": [{}, term]}, NODE) == matches
