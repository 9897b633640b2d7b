from dataclasses import replace

from kubeletkit.deviceplugin.kubelet import Counts
from kubeletkit.internal.model import quantities
from kubeletkit.node._node_status import NodeInfo, covers, node_status

NODE = NodeInfo("n", "192.0.2.1", 1, "b", quantities({"cpu": 2}), quantities({"cpu": 1}), True)
BY_HAND = {"capacity": {"a.b/hand": "5", "a.b/dev": "9"}, "allocatable": {"a.b/gone": "1"}}


def test_device_counts_win_and_resources_added_by_hand_become_allocatable():
    status = node_status(NODE, {"a.b/dev": Counts(2000, 1)}, BY_HAND)
    assert status["capacity"] == {"cpu": "2", "a.b/dev": "2k", "a.b/hand": "5"}
    assert status["allocatable"] == {"cpu": "1", "a.b/dev": "1", "a.b/hand": "5", "a.b/gone": None}


def test_a_node_without_device_state_zeroes_what_was_advertised():
    status = node_status(NODE, {}, BY_HAND, reset=True)
    assert status["capacity"] == {"cpu": "2", "a.b/dev": "0", "a.b/hand": "0"}


def test_a_page_size_that_the_machine_has_lost_is_removed():
    pages = quantities({"hugepages-2Mi": "4Mi"})
    before = {"hugepages-2Mi": "2Mi", "hugepages-1Gi": "1Gi"}
    node = replace(NODE, capacity=pages, allocatable=pages)
    status = node_status(node, {}, {"capacity": before, "allocatable": before})
    assert status["capacity"] == {"hugepages-2Mi": "4Mi", "hugepages-1Gi": None}
    assert status["allocatable"] == status["capacity"]


def test_a_node_without_cgroups_says_so():
    ready = node_status(replace(NODE, enforces_limits=False), {}, {})["conditions"][-1]
    assert "limits are not enforced" in ready["message"]


def test_a_patch_is_needed_only_for_what_we_own():
    published = {"a": 1, "theirs": 2, "list": [{"x": 1, "time": 0}, {"x": 2}]}
    assert covers(published, {"a": 1, "absent": None, "list": [{"x": 2}, {"x": 1}]})
    assert not covers(published, {"a": None})
    assert not covers(published, {"list": [{"x": 3}]})
