"""When a change counts as having taken effect."""

from unittest.mock import AsyncMock

import pytest

from kubeletkit.podresources import Device, Resources, Unsupported
from kubeletkit.simdevices._effect import on_offer, plugins_shown

NIC = "example.com/nic"


def slice_of(*devices, generation=1, count=1):
    pool = {"generation": generation, "resourceSliceCount": count}
    return {"spec": {"pool": pool, "devices": list(devices)}}


@pytest.mark.parametrize(
    ("slices", "expected"),
    [
        ([], None),
        ([slice_of()], set()),
        ([slice_of({"name": "a"}, {"name": "b", "taints": [{"key": "k"}]})], {"a"}),
        ([slice_of({"name": "a"}, count=2)], None),
        ([slice_of(count=2), slice_of(count=2, generation=2)], None),
        ([slice_of({"name": "a"}, count=2), slice_of({"name": "b"}, count=2)], {"a", "b"}),
    ],
)
def test_only_a_whole_pools_untainted_devices_are_on_offer(slices, expected):
    assert on_offer(slices) == expected


@pytest.mark.parametrize(
    ("in_kubelet", "on_node", "shown"),
    [
        (["a"], {NIC: "1"}, True),
        ([], {NIC: "1"}, False),
        (["b"], {NIC: "1"}, False),
        (["a"], {NIC: "2"}, False),
        (["a"], {}, False),
        (None, {NIC: "1"}, True),
    ],
)
async def test_both_the_kubelet_and_its_node_must_show_a_plugins_devices(
    in_kubelet, on_node, shown
):
    api, kubelet = AsyncMock(), AsyncMock()
    api.get.return_value = {"status": {"allocatable": on_node}}
    devices = Device("example.com/other", "x"), *(Device(NIC, name) for name in in_kubelet or ())
    answer = Unsupported("the gate is off") if in_kubelet is None else Resources(devices)
    kubelet.allocatable.side_effect = [answer]
    assert await plugins_shown(api, kubelet, "node", {NIC: {"a"}}) == shown
