import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubeletkit.core import KubeletKitError, Rejection
from kubeletkit.deviceplugin.kubelet import DeviceManager, DeviceRecord
from kubeletkit.deviceplugin.kubelet._choice import choose
from kubeletkit.internal.model import uid
from kubeletkit.internal.model.hints import Hint

from .fakes import WIDGET, Bare, admit, container, offers, pod, start, until, wire

NUMA = [wire("a0", numa=[0]), wire("a1", numa=[1]), wire("b1", numa=[1]), wire("free")]


async def cause(call):
    with pytest.raises(Rejection) as rejected:
        await call
    assert rejected.value.reason == "UnexpectedAdmissionError"
    message = rejected.value.message
    return message.removeprefix("Allocate failed due to ").removesuffix(", which is unexpected")


def hint(*nodes, preferred):
    return Hint(frozenset(nodes), preferred)


async def test_a_device_has_one_holder_until_it_is_released(manager, paths):
    async with Bare("a", "b").registered(paths):
        await offers(manager, 2, 2)
        first, second = pod(), pod()
        one, two = await asyncio.gather(admit(manager, first), admit(manager, second))
        assert one["main"] | two["main"] == {"a", "b"}
        assert manager.capacity()[WIDGET] == (2, 2)
        assert await cause(admit(manager, pod())) == (
            f"requested number of devices unavailable for {WIDGET}. Requested: 1, Available: 0"
        )
        manager.retain([uid(second)])
        assert await admit(manager, pod()) == one


async def test_unknown_resources_and_zero_counts_are_skipped(manager, paths):
    async with Bare("a").registered(paths) as plugin:
        await offers(manager, 1, 1)
        await admit(manager, pod(container("x", resource="other.com/x"), container("y", 0)))
        assert plugin.requests("Allocate") == []


async def test_init_containers_lend_their_devices_and_sidecars_do_not(manager, paths):
    async with Bare("a", "b", "c").registered(paths) as plugin:
        await offers(manager, 3, 3)
        init = [container("i1", 2), container("side", restartPolicy="Always"), container("i2")]
        held = await admit(manager, pod(container("x"), container("y"), init=init))
        assert held["side"] | held["i2"] == held["i1"]
        assert held["x"] == held["i2"]
        assert held["side"] | held["x"] | held["y"] == {"a", "b", "c"}
        assert plugin.requests("Allocate") == list(held.values())


async def test_a_shortage_is_counted_net_of_reuse(manager, paths):
    async with Bare("a", "b").registered(paths):
        await offers(manager, 2, 2)
        greedy = pod(container(count=3), init=[container("init")])
        assert (await cause(admit(manager, greedy))).endswith("Requested: 2, Available: 1")


async def test_a_preference_is_filtered_and_topped_up(manager, paths):
    async with Bare("a", "b", "c", "d", prefers=["nonsense", "d"]).registered(paths) as plugin:
        await offers(manager, 4, 4)
        held = await admit(manager, pod(container(count=3), init=[container("init")]))
        assert held["init"] == {"d"}
        assert len(held["main"]) == 3
        asked = plugin.requests("GetPreferredAllocation")[1]
        assert (list(asked.must_include_deviceIDs), asked.allocation_size) == (["d"], 3)
        assert sorted(asked.available_deviceIDs) == ["a", "b", "c", "d"]


@pytest.mark.parametrize(
    ("count", "offered", "held"),
    [
        (1, [{"a1", "b1"}], {"b1"}),
        (2, [], {"a1", "b1"}),
        (3, [{"a0", "a1", "b1", "free"}], {"a0", "a1", "b1"}),
    ],
)
async def test_aligned_devices_come_first(manager, paths, count, offered, held):
    async with Bare(*NUMA, prefers=["b1"]).registered(paths) as plugin:
        await offers(manager, 4, 4)
        got = await admit(manager, pod(container(count=count)), affinity=frozenset({1}))
        assert got["main"] == held
        asked = plugin.requests("GetPreferredAllocation")
        assert [set(request.available_deviceIDs) for request in asked] == offered


@given(
    places=st.lists(st.sampled_from([None, (), (0,), (1,), (0, 1)]), max_size=8),
    reused=st.integers(0, 2),
    affinity=st.none() | st.frozensets(st.integers(0, 1)),
    preferred=st.lists(st.sampled_from("0123456789")),
    data=st.data(),
)
def test_a_choice_is_distinct_reuses_first_and_is_as_aligned_as_can_be(
    places, reused, affinity, preferred, data
):
    free = {place: [str(n) for n, p in enumerate(places) if p == place] for place in places}
    reusable = [f"r{n}" for n in range(reused)]
    count = data.draw(st.integers(0, len(places) + reused))
    chosen = choose(count, reusable, free, affinity).settle(preferred)
    assert len(set(chosen)) == len(chosen) == count
    assert chosen[:reused] == reusable[:count]
    aligned = {str(n) for n, p in enumerate(places) if set(p or ()) & (affinity or set())}
    fresh = set(chosen[reused:])
    assert fresh <= aligned or aligned <= fresh <= {str(n) for n in range(len(places))}


async def test_hints_follow_what_is_free_held_and_reusable(manager, paths):
    async with Bare(*NUMA).registered(paths) as plugin:
        await offers(manager, 4, 4)
        wide = hint(0, 1, preferred=False)
        two = pod(main := container(count=2), init=[init := container("init")])
        assert manager.hints(two, main, [0, 1]) == {WIDGET: [hint(1, preferred=True), wide]}
        assert manager.pod_hints(two, [0, 1]) == manager.hints(two, main, [0, 1])
        await manager.allocate(two, init, frozenset({0}))
        assert manager.hints(two, main, [0, 1]) == {WIDGET: [wide]}
        assert manager.hints(two, init, [0, 1]) == {WIDGET: [hint(0, preferred=True), wide]}
        assert manager.hints(pod(), container(count=3), [0, 1]) == {WIDGET: []}
        plugin.send("plain")
        await offers(manager, 1, 1)
        assert manager.hints(pod(), container(), [0, 1]) == {WIDGET: None}


async def test_records_tell_no_topology_from_an_empty_one(manager, paths):
    async with Bare("a", wire("b", numa=[]), wire("c", numa=[0, 1])).registered(paths):
        await offers(manager, 3, 3)
        assert [d.numa_nodes for d in manager.allocatable()] == [None, (), (0, 1)]
        await admit(manager, holder := pod(container(count=3)))
        assert set(manager.assigned(uid(holder), "main")) == {
            DeviceRecord(WIDGET, "a", None),
            DeviceRecord(WIDGET, "b", None),
            DeviceRecord(WIDGET, "c", (0, 1)),
        }


@pytest.mark.parametrize(
    ("method", "prefix"),
    [
        ("Allocate", ""),
        ("GetPreferredAllocation", "device plugin GetPreferredAllocation rpc failed with err: "),
    ],
)
async def test_a_failed_call_rejects_the_pod_and_frees_the_choice(manager, paths, method, prefix):
    async with Bare("a", prefers=[]).registered(paths) as plugin:
        await offers(manager, 1, 1)
        plugin.fail = {method}
        assert await cause(admit(manager, pod())) == (
            f"{prefix}rpc error: code = Unknown desc = {method} failed"
        )
        plugin.fail = set()
        assert await admit(manager, pod()) == {"main": {"a"}}


async def test_an_empty_reply_rejects_the_pod(manager, paths):
    async with Bare("a", reply=[]).registered(paths):
        await offers(manager, 1, 1)
        assert (await cause(admit(manager, pod()))).startswith("no containers return in allocation")


@pytest.mark.parametrize("interruption", ["the plugin leaves", "the pod is released"])
async def test_an_interrupted_allocation_is_a_rejection_and_leaks_nothing(
    manager, paths, interruption
):
    async with Bare("a").registered(paths) as plugin:
        await offers(manager, 1, 1)
        plugin.gate.clear()
        admission = asyncio.create_task(admit(manager, waiting := pod()))
        await until(lambda: plugin.requests("Allocate"))
        if interruption == "the plugin leaves":
            plugin.lists.put_nowait(None)
        else:
            manager.release(uid(waiting))
            plugin.gate.set()
        assert await cause(admission)
        assert manager.assigned(uid(waiting), "main") == []


async def test_a_second_admission_checks_the_record_without_calling(manager, paths):
    async with Bare("a").registered(paths) as plugin:
        await offers(manager, 1, 1)
        holder = pod()
        assert await admit(manager, holder) == await admit(manager, holder)
        assert len(plugin.requests("Allocate")) == 1
        assert await cause(manager.allocate(holder, container(count=2))) == (
            f'pod "{uid(holder)}" container "main" changed request for resource "{WIDGET}" '
            "from 1 to 2"
        )
        plugin.send(wire("a", "Unhealthy"), "b")
        await offers(manager, 2, 1)
        assert (await cause(admit(manager, holder))).startswith("previously allocated devices are")


async def test_every_start_calls_pre_start_and_replays_the_reply(manager, paths):
    async with Bare("a", pre_start=True).registered(paths) as plugin:
        await offers(manager, 1, 1)
        holder = pod()  # Never admitted: the first start makes up for that.
        assert await start(manager, holder) == await start(manager, holder)
        assert plugin.requests("PreStartContainer") == [{"a"}, {"a"}]
        assert len(plugin.requests("Allocate")) == 1
        plugin.fail = {"PreStartContainer"}
        with pytest.raises(KubeletKitError, match="PreStartContainer rpc failed with err: rpc er"):
            await start(manager, holder)


async def test_a_start_that_needs_pre_start_waits_for_the_plugin_to_return(manager, paths):
    holder = pod()
    async with Bare("a", pre_start=True).registered(paths):
        await offers(manager, 1, 1)
        await admit(manager, holder)
    await offers(manager, 1, 0)
    with pytest.raises(KubeletKitError, match=r"PreStartContainer rpc failed .* has been stopped"):
        await start(manager, holder)
    async with Bare("a", name="next", pre_start=True).registered(paths) as successor:
        await start(manager, holder)
        assert successor.requests("PreStartContainer") == [{"a"}]


async def test_other_starts_need_no_plugin_until_the_resource_is_forgotten(manager, paths):
    holder = pod()
    async with Bare("a").registered(paths):
        await offers(manager, 1, 1)
        await admit(manager, holder)
    await offers(manager, 1, 0)
    assert (await start(manager, holder)).env == {"SERVED_BY": "bare"}
    manager._timers[WIDGET].cancel()
    manager._forget(WIDGET)
    with pytest.raises(KubeletKitError, match="endpoint not found in cache"):
        await start(manager, holder)


async def test_replies_are_merged_and_the_first_of_a_duplicate_is_kept(manager, paths, caplog):
    def reply(tag):
        return {
            "envs": {"BOTH": tag, tag: "1"},
            "annotations": {"both": tag},
            "mounts": [{"host_path": f"/{tag}", "container_path": "/m", "read_only": True}],
            "devices": [{"host_path": f"/{tag}", "container_path": "/d", "permissions": "r"}],
            "cdi_devices": [{"name": "v.com/c=both"}, {"name": f"v.com/c={tag}"}],
        }

    async with (
        Bare("a", name="x", reply=[reply("x")]).registered(paths, "a.com/x"),
        Bare("a", name="y", reply=[reply("y")]).registered(paths, "a.com/y"),
    ):
        await until(lambda: len(manager.capacity()) == 2)
        both = pod({"name": "c", "resources": {"limits": {"a.com/x": "1", "a.com/y": "1"}}})
        options = await start(manager, both)
    assert options.edits.env == {"BOTH": "x", "x": "1", "y": "1"}
    assert options.annotations == {"both": "x"}
    assert [(m.host_path, m.options) for m in options.mounts] == [("/x", ("rbind", "ro"))]
    assert [(d.path, d.host_path, d.permissions) for d in options.devices] == [("/d", "/x", "r")]
    assert options.cdi_devices == ("v.com/c=both", "v.com/c=x", "v.com/c=y")
    assert "disagree about the variable 'BOTH'" in caplog.text


async def test_health_reaches_the_holder_and_a_disconnect_does_not_change_it(paths):
    told = []
    async with DeviceManager(paths, on_health=told.append) as manager:

        def shown():
            [status] = manager.health(uid(holder), "main")
            assert status["name"] == WIDGET
            return status["resources"]

        async with Bare("a").registered(paths) as plugin:
            await offers(manager, 1, 1)
            await admit(manager, holder := pod())
            plugin.send(wire("a", "Unhealthy"))
            await offers(manager, 1, 0)
            assert shown() == [{"resourceID": "a", "health": "Unhealthy"}]
            plugin.send("b", "c")
            await offers(manager, 2, 2)
            assert shown() == [{"resourceID": "a", "health": "Healthy"}]
        await offers(manager, 2, 0)
        assert shown() == [{"resourceID": "a", "health": "Healthy"}]
        assert told == [uid(holder)] * 2
