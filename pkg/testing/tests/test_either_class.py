"""A plugin and a driver take each other's Mount and DeviceNode."""

import copy
import dataclasses
import warnings

import pytest

from kubeletkit import deviceplugin as plugin
from kubeletkit import dra
from kubeletkit.core import UsageError


def test_a_drivers_classes_keep_their_meaning_in_an_allocation():
    allocation = plugin.Allocation(
        mounts=iter([dra.Mount("/h", "/c"), dra.Mount("/h", "/d", ["rw", "rbind"])]),
        device_nodes=[dra.DeviceNode("/dev/c", host_path="/dev/h"), plugin.DeviceNode("/dev/a")],
    )
    assert allocation.mounts == (plugin.Mount("/h", "/c", read_only=True), plugin.Mount("/h", "/d"))
    assert allocation.device_nodes == (
        plugin.DeviceNode("/dev/h", container_path="/dev/c", permissions="rwm"),
        plugin.DeviceNode("/dev/a"),
    )


def test_a_plugins_classes_keep_their_meaning_in_container_edits():
    edits = dra.ContainerEdits(
        mounts=[plugin.Mount("/h"), plugin.Mount("/h", "/c", read_only=True)],
        device_nodes=[
            plugin.DeviceNode("/dev/h", container_path="/dev/c"),
            plugin.DeviceNode("/a"),
        ],
    )
    assert edits.mounts == (dra.Mount("/h", "/h", ["rbind", "rw"]), dra.Mount("/h", "/c"))
    assert edits.device_nodes == (
        dra.DeviceNode("/dev/c", host_path="/dev/h", permissions="rw"),
        dra.DeviceNode("/a", permissions="rw"),
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"mounts": [dra.Mount("tmpfs", "/c", type="tmpfs")]},
        {"mounts": [dra.Mount("/h", "/c", ["rbind", "ro", "nosuid"])]},
        {"mounts": [dra.Mount("/h", "/c", ["bind"])]},
        {"device_nodes": [dra.DeviceNode("/dev/a", type="c", major=1, minor=3)]},
        {"device_nodes": [dra.DeviceNode("/dev/a", uid=0)]},
    ],
)
def test_what_the_device_plugin_api_cannot_carry_is_refused(fields):
    with pytest.raises(UsageError, match="cannot send kubeletkit.dra.* cdi_devices"):
        plugin.Allocation(**fields)


@pytest.mark.parametrize("holder", [plugin.Allocation, dra.ContainerEdits])
@pytest.mark.parametrize("wrong", ["/a", ["/a"], [plugin.DeviceNode("/a")], [dra.DeviceNode("/a")]])
def test_a_wrong_type_names_both_classes(holder, wrong):
    with pytest.raises(UsageError, match=r"Mount \(of kubeletkit.deviceplugin or kubeletkit.dra\)"):
        holder(mounts=wrong)


@pytest.mark.parametrize(
    ("kind", "first", "second"),
    [(plugin.DeviceNode, "host_path", "container_path"), (dra.DeviceNode, "path", "host_path")],
)
def test_two_positional_paths_warn_the_caller_and_keep_their_meaning(kind, first, second):
    with pytest.warns(UserWarning, match=f"{first}=a, {second}=b") as caught:
        node = kind("/a", "/b")
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings(action="error"):
        assert node == kind("/a", **{second: "/b"}) == dataclasses.replace(node) == copy.copy(node)
        kind("/a", "/a")
