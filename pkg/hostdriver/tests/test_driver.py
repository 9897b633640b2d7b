"""`kubeletkit plugin --dra` on a made-up machine, where a device's file holds its label."""

import asyncio
import contextlib
import shutil
from pathlib import Path

import pytest

from kubeletkit.core import KubeletKitError, KubeletPaths, UsageError
from kubeletkit.deviceplugin.host import Group, HostResource, Member, UsbMatch
from kubeletkit.dra.embedded import Embedded, MemoryApi
from kubeletkit.hostdriver import HostDriver, host_drivers
from kubeletkit.internal.cdi import CdiError
from kubeletkit.internal.cdi.files import resolve

STICKS = HostResource("example.com/stick", usb=(UsbMatch("1a6e"),))
CONTROLLER = "sys/devices/pci0000:00/0000:00:14.0"


def write(folder, **facts):
    folder.mkdir(parents=True, exist_ok=True)
    for name, value in facts.items():
        (folder / name).write_text(str(value))


def plug(root, port, address, serial, **more):
    facts = {"idVendor": "1a6e", "idProduct": "089a", "busnum": 1, "devnum": address}
    write(folder := root / CONTROLLER / "usb1" / port, serial=serial, **facts, **more)
    write(root / "sys/bus/usb/devices")
    (root / "sys/bus/usb/devices" / port).symlink_to(folder)
    write(root / "dev/bus/usb/001", **{f"{address:03}": serial})


def unplug(root, port, address):
    (root / "sys/bus/usb/devices" / port).unlink()
    shutil.rmtree(root / CONTROLLER / "usb1" / port)
    (root / f"dev/bus/usb/001/{address:03}").unlink()


def scan(root, resource=STICKS):
    return HostDriver(resource, root / "cdi", root).scan()


@contextlib.asynccontextmanager
async def prepared(root, resource, names, *, requests="rr", boot=None):
    """Yields a function that tells what a container would get if it started now."""
    driver, api = HostDriver(resource, root / "cdi", root), MemoryApi()
    results = [
        {"driver": driver.name, "pool": "n", "device": name, "request": request}
        for name, request in zip(names, requests, strict=False)
    ]
    api.put(
        {
            "metadata": {"namespace": "default", "name": "c", "uid": "u"},
            "status": {"allocation": {"devices": {"results": results}}},
        }
    )
    paths = KubeletPaths(root / "kubelet", cdi=root / "cdi")
    async with Embedded(driver, paths, api, "n", boot=boot).alone() as running:
        cdi = [n for _, each in await running.preparer.prepare("default", "c", "u") for n in each]

        def files():
            with contextlib.suppress(CdiError, OSError):
                mounts = resolve(cdi, [root / "cdi"]).mounts
                return {Path(m.container_path).name: Path(m.host_path).read_text() for m in mounts}
            return None

        yield files


async def until(check):
    async with asyncio.timeout(60):
        while not check():
            await asyncio.sleep(0.01)


def test_a_device_has_the_facts_of_its_usb_device_and_its_pci_controller(short_tmp, caplog):
    plug(short_tmp, "1-2", 5, "A1", product="Stick", manufacturer="x" * 65)
    write(short_tmp / CONTROLLER, vendor="0x8086", device="0xa36d", numa_node=1)
    (device,) = scan(short_tmp)
    assert device.attributes == {
        "id": device.name,
        "path": f"{short_tmp}/dev/bus/usb/001/005",
        "usbVendor": "1a6e",
        "usbProduct": "089a",
        "usbSerial": "A1",
        "usbModel": "Stick",
        "usbPort": "1-2",
        "pciVendor": "8086",
        "pciDevice": "a36d",
        "resource.kubernetes.io/pciBusID": "0000:00:14.0",
        "resource.kubernetes.io/pcieRoot": "pci0000:00",
        "resource.kubernetes.io/numaNode": 1,
    }
    assert "usbManufacturer" in caplog.text


def test_a_name_stays_when_a_twin_comes_or_the_count_rises(short_tmp):
    plug(short_tmp, "1-2", 5, "same")
    (alone,) = scan(short_tmp)
    plug(short_tmp, "1-3", 6, "same")
    shares = scan(short_tmp, HostResource(STICKS.name, usb=STICKS.usb, count=2))
    assert len({device.name for device in shares}) == 4
    assert shares[0].name == alone.name == shares[1].attributes["id"]


async def test_a_container_restarts_with_its_own_hardware_or_not_at_all(short_tmp):
    plug(short_tmp, "1-2", 5, "ours")
    names = [scan(short_tmp)[0].name]
    async with prepared(short_tmp, STICKS, names) as files:
        assert files() == {"005": "ours"}
        unplug(short_tmp, "1-2", 5)
        plug(short_tmp, "1-3", 5, "other")
        await until(lambda: files() is None)
        plug(short_tmp, "1-2", 6, "ours")
        await until(lambda: files() == {"006": "ours"})
    async with prepared(short_tmp, STICKS, names) as files:  # The driver has restarted.
        assert files() == {"006": "ours"}


async def test_groups_are_devices_but_one_request_cannot_have_two_at_one_path(short_tmp):
    write(short_tmp / "dev", a="A", b="B")
    groups = tuple(Group(n, (Member(f"{short_tmp}/dev/{n}", "/dev/camera"),)) for n in "ab")
    resource = HostResource("example.com/camera", groups=groups)
    a, b = scan(short_tmp, resource)
    assert (a.attributes["group"], b.name[:2]) == ("a", "b-")
    with pytest.raises(KubeletKitError, match="would both be /dev/camera"):
        async with prepared(short_tmp, resource, [a.name, b.name]):
            pass
    shutil.rmtree(short_tmp / "kubelet")
    async with prepared(short_tmp, resource, [b.name]) as files:
        assert files() == {"camera": "B"}


async def test_two_requests_with_files_at_one_path_are_warned_of(short_tmp, caplog):
    write(short_tmp / "dev", a="A", b="B")
    groups = tuple(Group(n, (Member(f"{short_tmp}/dev/{n}", "/dev/camera"),)) for n in "ab")
    resource = HostResource("example.com/camera", groups=groups)
    names = [device.name for device in scan(short_tmp, resource)]
    async with prepared(short_tmp, resource, names, requests="xy"):
        assert "would both be /dev/camera" in caplog.text


async def test_a_held_group_is_not_offered_anew_when_its_first_file_changes(short_tmp):
    write(dev := short_tmp / "dev", video1="ours", mic="mic")
    group = Group("front", (Member(f"{dev}/video*"), Member(f"{dev}/mic")))
    resource = HostResource("example.com/camera", groups=(group,))
    (held,) = scan(short_tmp, resource)
    async with prepared(short_tmp, resource, [held.name]) as files:
        assert files() == {"video1": "ours", "mic": "mic"}
    (dev / "video1").unlink()
    write(dev, video2="other")
    assert [device.name for device in scan(short_tmp, resource)] == [held.name]
    async with prepared(short_tmp, resource, [held.name], boot="next") as files:
        assert files() is None


@pytest.mark.parametrize(
    ("names", "count", "words"),
    [
        (["example.com/a_b", "example.com/A.b"], 1, "would be the driver a-b.example.com"),
        ([f"example.com/{'x' * 60}"], 1, "63"),
        (["example.com/a"], 1001, "at most 1000"),
    ],
)
def test_a_resource_that_cannot_be_a_driver_is_refused(tmp_path, names, count, words):
    with pytest.raises(UsageError, match=words):
        host_drivers([HostResource(name, ("/dev/null",), count=count) for name in names], tmp_path)
