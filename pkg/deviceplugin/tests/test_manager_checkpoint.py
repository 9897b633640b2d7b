import contextlib
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubeletkit.core import Rejection
from kubeletkit.deviceplugin.kubelet import DeviceManager, DeviceRecord
from kubeletkit.deviceplugin.kubelet._pod_devices import PodDevices
from kubeletkit.internal.model import uid
from kubeletkit.internal.store import CorruptCheckpoint

from .fakes import WIDGET, Bare, admit, offers, pod, start, wire


@pytest.fixture
async def holder(paths):
    """A pod that got device "a" from a kubelet that has since stopped."""
    async with DeviceManager(paths) as manager, Bare(wire("a", numa=[1])).registered(paths):
        assert not manager.had_checkpoint
        await offers(manager, 1, 1)
        await admit(manager, holder := pod())
    return holder


async def test_a_running_container_keeps_its_devices_with_no_plugin(paths, holder):
    async with DeviceManager(paths) as manager:
        assert manager.had_checkpoint
        assert manager.capacity() == {WIDGET: (0, 0)}
        await admit(manager, holder, running=True)
        assert manager.assigned(uid(holder), "main") == [DeviceRecord(WIDGET, "a", (1,))]
        assert (await start(manager, holder)).env == {"SERVED_BY": "bare"}
        async with Bare("a", "b").registered(paths):
            await offers(manager, 2, 2)
            assert await admit(manager, pod()) == {"main": {"b"}}


async def test_after_a_reboot_a_pod_admitted_before_its_plugin_fails(paths, holder):
    async with DeviceManager(paths) as manager:
        with pytest.raises(Rejection) as rejected:
            await admit(manager, holder)
    assert rejected.value.reason == "UnexpectedAdmissionError"
    assert rejected.value.message == (
        "Allocate failed due to no healthy devices present; "
        f"cannot allocate unhealthy devices {WIDGET}, which is unexpected"
    )


async def test_a_release_and_a_forgotten_resource_are_remembered(paths, holder):
    async with DeviceManager(paths) as manager:
        manager.release(uid(holder))
        manager._timers[WIDGET].cancel()
        manager._forget(WIDGET)
    async with DeviceManager(paths) as manager:
        assert (manager.capacity(), manager.assigned(uid(holder), "main")) == ({}, [])


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: data.replace(b'"a"', b'"b"')],
    ids=["empty", "cut short", "altered"],
)
async def test_a_corrupt_checkpoint_is_reported_and_set_aside(paths, holder, damage, caplog):
    path = paths.device_plugins / "kubelet_internal_checkpoint"
    path.write_bytes(damaged := damage(path.read_bytes()))
    async with DeviceManager(paths) as manager, Bare("a").registered(paths):
        assert not manager.had_checkpoint
        await offers(manager, 1, 1)
        assert await admit(manager, pod()) == {"main": {"a"}}
    [kept] = paths.device_plugins.glob("*.corrupt-*")
    assert kept.read_bytes() == damaged
    assert str(kept) in caplog.text


async def test_a_grant_that_cannot_be_written_rejects_the_pod(manager, paths):
    (paths.device_plugins / "kubelet_internal_checkpoint").mkdir()
    async with Bare("a").registered(paths):
        await offers(manager, 1, 1)
        with pytest.raises(Rejection, match="failed to write checkpoint file"):
            await admit(manager, pod())


anything = st.recursive(
    st.none() | st.integers() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)
entry = st.fixed_dictionaries(
    {
        "container": st.just("c") | anything,
        "resource": st.just("r") | anything,
        "devices": st.dictionaries(st.just("a"), anything) | anything,
        "reply": st.sampled_from(["", "////"]) | anything,
    }
)
pods = st.dictionaries(st.just("p"), st.lists(entry | anything, max_size=2)) | anything


@given(anything | st.fixed_dictionaries({"resources": st.just(["r"]) | anything, "pods": pods}))
def test_any_content_is_restored_whole_or_refused_whole(data):
    with tempfile.TemporaryDirectory() as folder:
        pod_devices = PodDevices(Path(folder) / "checkpoint")
        pod_devices.checkpoint.save(data)
        restored = set()
        with contextlib.suppress(CorruptCheckpoint):
            if pod_devices.load() is not None:
                restored = {pod for pod, grants in data["pods"].items() if grants}
        assert pod_devices.pods() == restored
