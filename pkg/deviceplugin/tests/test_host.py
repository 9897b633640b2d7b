import contextlib
import json
import os
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubeletkit.core import UsageError
from kubeletkit.deviceplugin.host import HostResource, UsbMatch, host_plugin, load_config
from kubeletkit.deviceplugin.host.scan import scan

from .fakes import WIDGET, admit, container, offers, pod, start


@pytest.fixture(autouse=True)
def _events_only(monkeypatch):
    monkeypatch.setattr("kubeletkit.deviceplugin.host.watch.RESCAN_PERIOD", None)


@pytest.fixture
def dev(short_tmp):
    (short_tmp / "dev").mkdir()
    return short_tmp / "dev"


def plug(root, port, address, vendor="0403", product="6001", serial="A1"):
    folder = root / "sys/bus/usb/devices" / port
    folder.mkdir(parents=True)
    facts = {"idVendor": vendor, "idProduct": product, "serial": serial, "devnum": address}
    for name, value in (facts | {"busnum": 1}).items():
        (folder / name).write_text(f"{value}\n")
    (root / "dev/bus/usb/001").mkdir(parents=True, exist_ok=True)
    (root / f"dev/bus/usb/001/{address:03}").touch()


async def test_a_shared_device_goes_to_several_pods_and_once_to_each(manager, paths):
    resource = HostResource(WIDGET, ("/dev/null",), count=3, permissions="r")
    async with host_plugin(resource).serve(paths=paths):
        await offers(manager, 3, 3)
        assert [device.id for device in manager.allocatable()] == ["null", "null::1", "null::2"]
        for count in (1, 2):
            options = await start(manager, pod(container(count=count)))
            assert [(d.path, d.permissions) for d in options.devices] == [("/dev/null", "r")]


async def test_shares_are_spread_over_the_devices(manager, paths):
    resource = HostResource(WIDGET, ("/dev/null", "/dev/zero"), count=3)
    async with host_plugin(resource).serve(paths=paths):
        await offers(manager, 6, 6)
        for pods in ([pod(container(count=2))], [pod(), pod()]):
            held = [id_ for each in pods for id_ in (await admit(manager, each))["main"]]
            assert sorted(id_[:4] for id_ in held) == ["null", "zero"]


async def test_files_come_and_go_even_in_folders_that_were_not_there(manager, paths, dev):
    async with host_plugin(HostResource(WIDGET, (f"{dev}/bus/*/tty*",))).serve(paths=paths):
        await offers(manager, 0, 0)
        (dev / "bus/1").mkdir(parents=True)
        (dev / "bus/1/tty 0").touch()
        await offers(manager, 1, 1)
        [mount] = (await start(manager, pod())).mounts
        assert mount.host_path == mount.container_path == f"{dev}/bus/1/tty 0"
        shutil.rmtree(dev / "bus")
        await offers(manager, 0, 0)


async def test_a_usb_device_keeps_its_id_over_a_replug(manager, paths, short_tmp):
    resource = HostResource(WIDGET, usb=(UsbMatch.parse("0403:6001"),))
    async with host_plugin(resource, short_tmp).serve(paths=paths):
        for address in (5, 6):
            await offers(manager, 0, 0)
            plug(short_tmp, "1-2", address)
            await offers(manager, 1, 1)
            assert manager.allocatable()[0].id == "usb:1-2"
            shutil.rmtree(short_tmp / "sys")
            (short_tmp / f"dev/bus/usb/001/{address:03}").unlink()


@pytest.mark.parametrize(
    ("text", "ports"),
    [("0403", "123"), ("0x0403:6001", "12"), ("0403:6001:B:2", "2"), ("1A86:7523", "4")],
)
def test_usb_devices_are_matched_by_vendor_product_and_serial(short_tmp, text, ports):
    plug(short_tmp, "1", 1)
    plug(short_tmp, "2", 2, serial="B:2")
    plug(short_tmp, "3", 3, product="6015")
    plug(short_tmp, "4", 4, vendor="1a86", product="7523")
    found = scan(HostResource(WIDGET, usb=(UsbMatch.parse(text),)), short_tmp)
    assert [unit.name for unit in found] == [f"usb:{port}" for port in ports]


def test_a_file_is_offered_once_and_what_cannot_be_used_is_not(dev):
    (dev / "a-link").symlink_to("/dev/null")
    (dev / "dangling").symlink_to("nowhere")
    (dev / "folder").mkdir()
    (dev / os.fsdecode(b"\xff")).touch()
    [unit] = scan(HostResource(WIDGET, (f"{dev}/*", "/dev/null")))
    assert unit.device_files == (f"{dev}/a-link", "/dev/null")


def test_long_paths_get_distinct_ids_that_fit(dev):
    for letter in "ab":
        (dev / (letter + "x" * 100)).touch()
    names = {unit.name for unit in scan(HostResource(WIDGET, (f"{dev}/*",)))}
    assert [len(f"{name}::99999") for name in names] == [63, 63]


def test_files_can_be_offered_together_with_their_numa_nodes(short_tmp):
    (short_tmp / "sys/dev/char/1:3/device").mkdir(parents=True)
    (short_tmp / "sys/dev/char/1:3/device/numa_node").write_text("1\n")
    [unit] = scan(HostResource(WIDGET, ("/dev/null", "/dev/zero"), together=True), short_tmp)
    assert (unit.device_files, unit.numa_nodes) == (("/dev/null", "/dev/zero"), (1,))


def test_usb_ids_are_read_as_spelled_whatever_number_yaml_sees(tmp_path):
    (path := tmp_path / "c.yaml").write_text(
        "resources:\n"
        "- {name: a.com/x, paths: /dev/x*, count: '2'}\n"
        "- name: a.com/y\n"
        "  usb:\n"
        "  - {vendor: 0403, product: 1e10, serial: 007}\n"
        "  - {vendor: 0x1A86}\n"
    )
    assert load_config(path) == [
        HostResource("a.com/x", ("/dev/x*",), count=2),
        HostResource("a.com/y", usb=(UsbMatch("0403", "1e10", "007"), UsbMatch("1a86"))),
    ]


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("resources: []", "list at least one"),
        ("version: 2", "reads version 1"),
        ("resources: [{name: a/b, path: /x}]", r"resources\[0\].path: .*did you mean paths"),
        ("resources: [{name: b, paths: /x}]", r"resources\[0\]: .*needs a domain"),
        ("resources: [{name: a/b}]", "at least one path"),
        ("resources: [{name: a/b, paths: x}]", "must be absolute"),
        ("resources: [{name: a/b, paths: /**/x}]", r"write a \* for each level"),
        ("resources: [{name: a/b, paths: /x, count: 0}]", "from 1 to 100000"),
        ("resources: [{name: a/b, paths: /x, permissions: x}]", "r, w and m"),
        ("resources: [{name: a/b, usb: {vendor: 403}}]", r"usb\[0\].vendor: .*four hexadecimal"),
        ("resources: [{name: a/b, usb: {vendor: 0403, product: }}]", "product: has no value"),
        ("resources: [{name: a/b, paths: /x}, {name: a/b, paths: /y}]", "listed twice"),
    ],
)
def test_a_bad_file_is_refused_with_the_key_and_the_cause(tmp_path, text, error):
    (path := tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UsageError, match=error):
        load_config(path)


@given(st.text("0x1aF:g "))
def test_any_usb_text_is_a_match_or_a_clear_error(text):
    with contextlib.suppress(UsageError):
        assert len(UsbMatch.parse(text).vendor) == 4


KEYS = st.sampled_from(["name", "paths", "usb", "count", "permissions", "together", "vendor"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["", "a/b", "/x", "0403", "\0"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner),
    max_leaves=6,
)


@given(KEYS, VALUES)
def test_any_value_in_a_file_gives_a_resource_or_a_clear_error(tmp_path_factory, key, value):
    path = tmp_path_factory.mktemp("config") / "c.json"
    path.write_text(json.dumps({"resources": [{"name": "a/b", "paths": ["/x"], key: value}]}))
    with contextlib.suppress(UsageError):
        [resource] = load_config(path)
        assert resource.paths or resource.usb
        assert resource.count >= 1
