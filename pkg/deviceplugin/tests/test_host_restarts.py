"""What a container gets from `kubeletkit plugin` when it restarts after the hardware changed."""

import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kubeletkit.core import KubeletKitError, UsageError
from kubeletkit.deviceplugin.host import HostResource, UsbMatch, host_plugin
from kubeletkit.deviceplugin.host._grants import Grant, Host
from kubeletkit.deviceplugin.host.scan import scan

from .fakes import WIDGET, admit, pod, start
from .hosts import BOTH_WAYS, Machine, ids, labels, link

STICKS = HostResource(WIDGET, usb=(UsbMatch("1a6e"),))


@pytest.mark.parametrize("port", ["1-2", "1-4"], ids=["same port", "other port"])
@pytest.mark.parametrize("vendor", ["1a6e", "dead"], ids=["same model", "other model"])
@BOTH_WAYS
async def test_a_stick_that_moved_while_the_plugin_was_down_is_followed_or_refused(
    manager, machine, serving, files, cdi, vendor, port
):
    machine.plug("ours", "1-2", 5)
    holder = pod()
    async with serving(STICKS, 1, cdi):
        assert labels(await files(holder)) == {"bus/usb/001/005": "ours"}
    machine.unplug("1-2")
    machine.plug("other", "1-3", 5, vendor)
    machine.plug("ours", port, 6)
    shutil.rmtree(machine.root / "cdi", ignore_errors=True)  # As a reboot does.
    async with serving(STICKS, 1 + (vendor == "1a6e"), cdi):
        if cdi:
            assert labels(await files(holder)) == {"bus/usb/001/006": "ours"}
            assert "usb:1-2" in ids(manager)
            assert "usb:1-4" not in ids(manager)
        else:
            with pytest.raises(KubeletKitError, match="has moved"):
                await files(holder)


@BOTH_WAYS
async def test_another_stick_in_its_place_is_refused_until_it_is_back(
    manager, machine, serving, files, cdi
):
    machine.plug("ours", "1-2", 5)
    async with serving(STICKS, 1, cdi):
        names = (await start(manager, holder := pod())).cdi_devices
        machine.plug("other", "1-2", 5)
        with pytest.raises(KubeletKitError, match=r"usb:1-2 .* moved .* no longer .* serial ours"):
            await files(holder)
        assert len(names) == cdi
        assert not list(machine.root.glob("cdi/*"))
        machine.plug("ours", "1-2", 5)
        assert labels(await files(holder)) == {"bus/usb/001/005": "ours"}


@BOTH_WAYS
async def test_each_share_remembers_its_own_device(machine, serving, files, cdi):
    machine.plug("first", "1-2", 5)
    async with serving(HostResource(WIDGET, usb=STICKS.usb, count=2), 2, cdi):
        await files(early := pod())
        machine.plug("second", "1-2", 5)
        assert labels(await files(pod())) == {"bus/usb/001/005": "second"}
        with pytest.raises(KubeletKitError, match="has moved"):
            await files(early)


async def test_a_new_pod_gets_the_device_where_it_is_now(manager, machine, serving, files):
    machine.plug("ours", "1-2", 5)
    async with serving(STICKS, 1):
        await files(holder := pod())
        machine.plug("ours", "1-2", 6)
        manager.release(holder["metadata"]["uid"])
        assert labels(await files(pod())) == {"bus/usb/001/006": "ours"}


@BOTH_WAYS
async def test_a_serial_adapter_is_not_mistaken_for_the_one_that_took_its_name(
    machine, serving, files, cdi
):
    resource = HostResource(WIDGET, (f"{machine.root}/dev/ttyUSB*",))
    machine.adapter("A", "1-2", "ttyUSB0", "/dev/null")
    holder = pod()
    async with serving(resource, 1, cdi):
        assert await files(holder) == {"ttyUSB0": "/dev/null"}
    machine.adapter("B", "1-3", "ttyUSB0", "/dev/null")
    machine.adapter("A", "1-2", "ttyUSB1", "/dev/zero")
    async with serving(resource, 2, cdi):
        if cdi:
            assert await files(pod()) == {"ttyUSB0": "/dev/null"}
            assert await files(holder) == {"ttyUSB1": "/dev/zero"}
        else:
            with pytest.raises(KubeletKitError, match=r"moved from \S*ttyUSB0 to \S*ttyUSB1"):
                await files(holder)


@BOTH_WAYS
async def test_a_device_under_two_names_has_both_and_one_owner(machine, serving, files, cdi):
    dev = machine.root / "dev"
    machine.adapter("A", "1-2", "ttyUSB0", "/dev/null")
    link(dev / "serial/by-id/a", "../../ttyUSB0")
    async with serving(HostResource(WIDGET, (f"{dev}/tty*", f"{dev}/serial/*/*")), 1, cdi):
        assert await files(pod()) == {"ttyUSB0": "/dev/null", "serial/by-id/a": "/dev/null"}


@BOTH_WAYS
async def test_a_link_that_appears_late_gives_a_held_device_no_second_id(
    manager, machine, serving, files, cdi
):
    dev = machine.root / "dev"
    resource = HostResource(WIDGET, (f"{dev}/serial/*/*", f"{dev}/tty*"))
    machine.adapter("A", "1-2", "ttyUSB0", "/dev/null")
    async with serving(resource, 1, cdi):
        await files(holder := pod())
        before = ids(manager)
    link(dev / "serial/by-id/a", "../../ttyUSB0")
    async with serving(resource, 1, cdi):
        assert ids(manager) == before
        assert (await files(holder))["ttyUSB0"] == "/dev/null"


@BOTH_WAYS
@pytest.mark.parametrize(("folder", "same"), [("by-id", True), ("by-path", False)])
async def test_where_sysfs_is_silent_only_a_link_by_id_may_lead_elsewhere(
    machine, serving, files, cdi, folder, same
):
    link(path := machine.root / "dev" / folder / "x", "/dev/null")
    async with serving(HostResource(WIDGET, (str(path),)), 1, cdi):
        await files(holder := pod())
        link(path, "/dev/zero")
        if same:
            assert await files(holder) == {f"{folder}/x": "/dev/zero"}
        else:
            with pytest.raises(KubeletKitError, match="has moved"):
                await files(holder)


@BOTH_WAYS
async def test_one_replaced_file_refuses_a_device_made_of_several(machine, serving, files, cdi):
    machine.plug("a", "1-2", 5)
    machine.plug("b", "1-3", 6)
    async with serving(HostResource(WIDGET, usb=STICKS.usb, together=True), 1, cdi):
        await files(holder := pod())
        machine.plug("newcomer", "1-4", 7)
        assert sorted(labels(await files(holder)).values()) == ["a", "b"]
        machine.plug("c", "1-3", 6)
        with pytest.raises(KubeletKitError, match="serial b"):
            await files(holder)


@pytest.mark.parametrize("serial", ["", "0001"])
async def test_a_stick_is_not_followed_to_a_twin(machine, serving, files, serial):
    machine.plug("ours", "1-2", 5, serial=serial)
    async with serving(STICKS, 1, cdi=True):
        await files(holder := pod())
        machine.plug("twin", "1-3", 6, serial=serial)
        machine.plug("ours", "1-2", 7, serial=serial)
        assert labels(await files(holder)) == {"bus/usb/001/007": "ours"}
        machine.unplug("1-2")
        with pytest.raises(KubeletKitError, match="has moved"):
            await files(holder)


async def test_a_pod_from_before_there_were_records_is_guarded_from_then_on(
    manager, paths, machine, serving, files
):
    machine.plug("ours", "1-2", 5)
    async with serving(STICKS, 1):
        await admit(manager, holder := pod())
    shutil.rmtree(paths.device_plugins / ".kubeletkit")
    async with serving(STICKS, 1):
        assert labels(await files(holder)) == {"bus/usb/001/005": "ours"}
    machine.plug("other", "1-2", 5)
    async with serving(STICKS, 1):
        with pytest.raises(KubeletKitError, match="has moved"):
            await files(holder)


async def test_damaged_records_are_kept_and_vouch_for_nothing(
    manager, paths, machine, serving, files
):
    machine.plug("ours", "1-2", 5)
    async with serving(STICKS, 1):
        await files(holder := pod())
    [records] = paths.device_plugins.glob(".kubeletkit/*/*/allocations")
    records.write_text("torn")
    async with serving(STICKS, 1):
        with pytest.raises(KubeletKitError, match="no record"):
            await files(holder)
        manager.release(holder["metadata"]["uid"])
        assert labels(await files(pod())) == {"bus/usb/001/005": "ours"}
    assert records.with_name("allocations.corrupt-1").read_text() == "torn"


@BOTH_WAYS
async def test_a_pod_is_judged_by_how_it_was_allocated(machine, serving, files, cdi):
    machine.plug("ours", "1-2", 5)
    async with serving(STICKS, 1, cdi):
        await files(holder := pod())
    machine.plug("ours", "1-2", 6)
    async with serving(STICKS, 1, not cdi):
        with pytest.raises(KubeletKitError, match="run the plugin with it" if cdi else "has moved"):
            await files(holder)


async def test_a_cdi_folder_that_cannot_be_written_stops_the_plugin(paths):
    with pytest.raises(UsageError, match="--cdi needs to write to /dev/null/cdi"):
        async with host_plugin(STICKS, cdi=Path("/dev/null/cdi")).serve(paths=paths):
            pass


@pytest.mark.parametrize(
    ("before", "after", "same"),
    [
        (("p/1/drm/card0", {"p/1/device": 1}), ("p/1/drm/card1", {"p/1/device": 1}), True),
        (("p/1/drm/card0", {"p/1/device": 1}), ("p/2/drm/card0", {"p/2/device": 1}), False),
        (("p/1/drm/card0", {"p/1/device": 1}), ("p/1/drm/card0", {"p/1/device": 2}), False),
        (("h/1/block/sda", {"h/1/wwid": "x"}), ("h/2/block/sdb", {"h/2/wwid": "x"}), True),
        (("h/1/block/sda", {"h/1/wwid": "x"}), ("h/1/block/sda", {"h/1/wwid": "y"}), False),
        (("s/tty/ttyS0", {"s/tty/ttyS1/x": 1}), ("s/tty/ttyS1", {"s/tty/ttyS0/x": 1}), False),
        (("u/u:1.0/t/t0", {"u/idVendor": 1}), ("u/u:1.0/t/t1", {"u/idVendor": 1}), True),
        (("u/u:1.0/t/t0", {"u/idVendor": 1}), ("u/u:1.1/t/t0", {"u/idVendor": 1}), False),
    ],
)
def test_hardware_is_known_by_its_serial_number_or_else_its_place(machine, before, after, same):
    resource = HostResource(WIDGET, (f"{machine.root}/dev/x",))
    machine.attach("x", "/dev/null", *before)
    [unit] = scan(resource, machine.root)
    shutil.rmtree(machine.root / "sys")
    machine.attach("x", "/dev/zero" if same else "/dev/null", *after)
    assert bool(Host(scan(resource, machine.root)).reach(Grant(unit.files))) == same


PLACES = st.tuples(st.permutations("abc-"), st.permutations([5, 6, 7, 8]))


@settings(max_examples=40)
@given(st.lists(st.tuples(PLACES, st.integers(0, 3)), max_size=6), st.booleans())
def test_through_any_replugs_a_stick_has_one_owner_who_gets_no_other(tmp_path_factory, steps, cdi):
    grants, owned = {}, {}
    machine = Machine(tmp_path_factory.mktemp("machine"))
    for (order, addresses), pick in steps:
        for folder in ("sys", "dev"):
            shutil.rmtree(machine.root / folder, ignore_errors=True)
        for port, (label, address) in enumerate(zip(order, addresses, strict=True)):
            machine.plug(label, f"1-{port}", address, vendor="dead" if label == "-" else "1a6e")
        host = Host(scan(STICKS, machine.root), cdi=cdi)
        offered = host.offers(grants)[0]
        assert len(offered) == 3
        id_, unit = list(offered.items())[pick % 3]
        grants.pop(id_, None)
        grants[id_] = Grant(unit.files, "a.com/b=c" if cdi else None)
        owned[id_] = Path(unit.other_files[0]).read_text()
        started = host.follow(grants)
        grants |= started
        assert id_ in started
        assert not cdi or started.keys() == grants.keys()
        files = {i: (host.reach(g) if cdi else g.files)[0] for i, g in started.items()}
        got = {i: Path(file.paths[0]).read_text() for i, file in files.items()}
        assert got.items() <= owned.items()
        assert len(set(got.values())) == len(got)
