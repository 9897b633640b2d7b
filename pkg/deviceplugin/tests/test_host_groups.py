"""Groups of files as one device, and the files that a USB device brings."""

from pathlib import Path

import pytest

from kubeletkit.core import KubeletKitError, UsageError
from kubeletkit.deviceplugin.host import Group, HostResource, Member, UsbMatch, load_config
from kubeletkit.deviceplugin.host.scan import scan

from .fakes import WIDGET, container, offers, pod
from .hosts import BOTH_WAYS, ids, labels, write


def cameras(dev):
    def camera(n):
        members = (
            Member(f"{dev}/video{n}", "/dev/camera"),
            Member(f"{dev}/mic{n}*", "/dev/sound/", optional=True),
            Member(f"{dev}/control"),
        )
        return Group(f"cam{n}", members)

    return HostResource(WIDGET, groups=(camera(0), camera(1)))


@BOTH_WAYS
async def test_a_group_is_one_device_with_each_file_at_its_own_path(
    manager, machine, serving, files, cdi
):
    dev = machine.root / "dev"
    write(dev, video0="v0", mic0a="a", mic0b="b", control="c")
    async with serving(cameras(dev), 1, cdi):
        assert ids(manager) == ["group:cam0"]
        expected = {"camera": "v0", "sound/mic0a": "a", "sound/mic0b": "b", "control": "c"}
        assert labels(await files(first := pod())) == expected

        write(dev, video1="v1")
        await offers(manager, 2, 2)
        assert labels(await files(pod())) == {"camera": "v1", "control": "c"}
        assert labels(await files(first)) == expected  # It restarts, though a file is shared.

        (dev / "control").unlink()
        await offers(manager, 0, 0)


async def test_two_groups_cannot_put_different_files_at_one_path(machine, serving, files):
    write(dev := machine.root / "dev", video0="", video1="", control="")
    async with serving(cameras(dev), 2):
        with pytest.raises(KubeletKitError, match="would both be /dev/camera"):
            await files(pod(container(count=2)))


def bring(machine, port, folder, name):
    write(machine.root / "sys/bus/usb/devices" / port / folder, uevent=f"MAJOR=1\nDEVNAME={name}")
    path = machine.root / "dev" / name
    write(path.parent, **{path.name: name})


@BOTH_WAYS
async def test_a_usb_device_brings_the_kinds_of_file_that_are_named(
    manager, machine, serving, files, cdi
):
    machine.plug("stick", "1-2", 5)
    resource = HostResource(WIDGET, usb=(UsbMatch("1a6e", files=("tty", "event")),))
    assert scan(resource, machine.root) == []  # Its driver has made no file yet.
    bring(machine, "1-2", "1-2:1.0/ttyUSB3/tty/ttyUSB3", "ttyUSB3")
    bring(machine, "1-2", "1-2:1.1/0003:1A6E:089A.0001/input/input9/event7", "input/event7")
    bring(machine, "1-2", "1-2:1.1/0003:1A6E:089A.0001/hidraw/hidraw0", "hidraw0")
    bring(machine, "1-2", "1-2.1/1-2.1:1.0/tty/ttyACM0", "ttyACM0")  # Behind it, as on a hub.
    async with serving(resource, 1, cdi):
        assert ids(manager) == ["usb:1-2"]
        assert sorted(await files(pod())) == ["bus/usb/001/005", "input/event7", "ttyUSB3"]


def test_a_brought_file_is_not_also_a_device_of_its_own(machine):
    machine.plug("stick", "1-2", 5)
    bring(machine, "1-2", "1-2:1.0/tty/ttyACM0", "ttyACM0")
    write(machine.root / "dev", ttyACM1="")
    usb = (UsbMatch("1a6e", files=("tty",)),)
    units = scan(HostResource(WIDGET, (f"{machine.root}/dev/ttyACM*",), usb), machine.root)
    assert sorted(len(unit.files) for unit in units) == [1, 2]


def load(folder, entry):
    (file := folder / "config.yaml").write_text(f"resources:\n- name: {WIDGET}\n  {entry}\n")
    return load_config(file)[0]


def test_a_file_describes_groups(tmp_path):
    members = "[{path: /a, containerPath: /b}, {path: /c, optional: true}]"
    resource = load(tmp_path, f"groups: [{{name: g, members: {members}}}]")
    assert resource.groups == (Group("g", (Member("/a", "/b"), Member("/c", optional=True))),)


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("groups: [{name: G, members: [{path: /a}]}]", "lower-case"),
        ("groups: [{name: g, members: [{path: /a, optional: true}]}]", "not optional"),
        ("groups: [{name: g, members: [{path: a}]}]", r"members\[0\].*absolute"),
        ("groups: [{name: g, members: [{path: /a*, containerPath: /b}]}]", "end it with /"),
        (
            "groups: [{name: g, members: [{path: /a, containerPath: /b}, {path: /b}]}]",
            "two members",
        ),
        ("groups: [&g {name: g, members: [{path: /a}]}, *g]", "two groups"),
        ("usb: [{vendor: '0403', files: [serial]}]", "tty, event, hidraw, video"),
    ],
)
def test_a_wrong_group_or_kind_of_file_is_named(tmp_path, entry, words):
    with pytest.raises(UsageError, match=words):
        load(tmp_path, entry)


def test_a_file_of_a_group_is_not_also_offered_outside_it(machine):
    machine.plug("stick", "1-2", 5)
    bring(machine, "1-2", "1-2:1.0/video4linux/video1", "video1")
    write(dev := machine.root / "dev", video0="", video2="")
    usb = (UsbMatch("1a6e", files=("video",)),)
    resource = HostResource(WIDGET, (f"{dev}/video*",), usb, groups=cameras(dev).groups)

    def offered():
        return [Path(unit.name).name for unit in scan(resource, machine.root)]

    assert offered() == ["video2"]  # The groups may be complete later, when a pod has the file.
    write(dev, control="")
    assert offered() == ["video2", "group:cam0", "group:cam1"]


@BOTH_WAYS
async def test_a_file_that_two_members_match_is_at_both_places(machine, serving, files, cdi):
    write(dev := machine.root / "dev", control1="c", pcm1="p")
    members = (Member(f"{dev}/*1", "/dev/snd/"), Member(f"{dev}/control1", "/dev/snd/control0"))
    async with serving(HostResource(WIDGET, groups=(Group("card", members),)), 1, cdi):
        expected = {"snd/control0": "c", "snd/control1": "c", "snd/pcm1": "p"}
        assert labels(await files(first := pod())) == expected
        assert labels(await files(first)) == expected
