import asyncio
import contextlib

import pytest
from grpc import StatusCode
from hypothesis import given
from hypothesis import strategies as st

from kubeletkit.core import UsageError
from kubeletkit.podresources import (
    AsyncClient,
    Claim,
    ClaimDevice,
    Client,
    Container,
    Device,
    Event,
    Memory,
    Pod,
    Unavailable,
)
from kubeletkit.podresources._assignments import SETTLE, Holdings, events, holdings

from .fakes import GPU, LIST, entry, pod

QUICK = 0.1


def holder(name, *ids, cpus=(), claims=()):
    devices = tuple(Device(GPU, each) for each in ids)
    return Pod(name, "default", (Container("main", devices, frozenset(cpus), (), claims),))


def owners(known):
    return {(held.pod, held.id) for held in known.held}


def test_a_watch_reports_what_is_held_and_then_each_change(kubelet):
    kubelet.lists(pod("a", entry("0"), cpu_ids=[10, 2]))
    with Client(kubelet.paths) as client, contextlib.closing(client.watch(QUICK)) as watch:
        assert [next(watch), next(watch)] == [
            Event("default", "a", "main", "cpu", "cpu", ("2", "10"), "assigned"),
            Event("default", "a", "main", "device", GPU, ("0",), "assigned"),
        ]
        kubelet.lists(pod("a", cpu_ids=[2, 10]), pod("b", entry("0")))
        assert [next(watch), next(watch)] == [
            Event("default", "a", "main", "device", GPU, ("0",), "released"),
            Event("default", "b", "main", "device", GPU, ("0",), "assigned"),
        ]


@pytest.mark.parametrize("trouble", ["errors", "quick restart", "long restart"])
async def test_an_outage_and_the_empty_list_after_it_are_not_a_release(kubelet, trouble, caplog):
    kubelet.lists(pod("a", entry("0")))
    async with (
        AsyncClient(kubelet.paths, timeout=2) as client,
        contextlib.aclosing(client.watch(QUICK)) as watch,
    ):
        assert (await anext(watch)).type == "assigned"
        following = asyncio.ensure_future(anext(watch))
        kubelet.lists()
        if trouble == "errors":
            kubelet.replies[LIST] = [(StatusCode.INTERNAL, "oops"), kubelet.replies[LIST]]
        else:
            kubelet.stop()
            while trouble == "long restart" and "still trying" not in caplog.text:
                await asyncio.wait([following], timeout=QUICK)
            kubelet.start()
        await asyncio.to_thread(kubelet.await_polls, 4)
        kubelet.lists(pod("a", entry("0")), pod("b", entry("1")))
        assert await following == Event("default", "b", "main", "device", GPU, ("1",), "assigned")

        kubelet.lists()
        assert [(await anext(watch)).type for _ in "ab"] == ["released", "released"]


def test_a_watch_of_the_wrong_path_fails_at_once(short_tmp):
    with Client(short_tmp) as client, pytest.raises(Unavailable, match="does not exist"):
        next(client.watch())


def test_a_watch_cannot_use_up_the_rate_limit(kubelet):
    with Client(kubelet.paths) as client, pytest.raises(UsageError, match=r"must be 0\.1 to"):
        next(client.watch(0.01))


def test_an_empty_list_after_a_restart_is_never_believed():
    known = Holdings().updated((holder("a", "0"),), 0).interrupted()
    assert owners(known.updated((), 1).updated((), 1e6)) == {("a", "0")}


def test_a_pod_that_left_during_an_outage_is_released_once_the_kubelet_has_settled():
    rest = (holder("b"),)
    known = Holdings().updated((holder("a", "0"), *rest), 0).interrupted().updated(rest, 100)
    assert owners(known.updated(rest, 100 + SETTLE - 1)) == {("a", "0")}
    assert known.updated(rest, 100 + SETTLE) == Holdings()


def test_a_second_restart_starts_the_settling_again():
    rest = (holder("b"),)
    known = Holdings().updated((holder("a", "0"),), 0).interrupted().updated(rest, 1)
    assert owners(known.interrupted().updated(rest, 1 + SETTLE)) == {("a", "0")}


def test_a_new_holder_ends_the_doubt_about_a_device_but_not_about_a_claim():
    claims = (Claim("c", "default", (ClaimDevice("d", "p", "x"),)),)
    known = Holdings().updated((holder("a", "0", claims=claims),), 0).interrupted()
    after = known.updated((holder("b", "0", claims=claims),), 1)
    assert owners(after) == {("b", "0"), ("a", "d/p/x"), ("b", "d/p/x")}


def test_cpus_that_only_the_pod_holds_have_no_container():
    shared = Pod("a", "x", (Container("c", cpus=frozenset({1})),), frozenset({1, 2}))
    assert {(held.container, held.id) for held in holdings([shared])} == {("c", "1"), ("", "2")}


@given(st.lists(st.none() | st.dictionaries(st.sampled_from("012"), st.sampled_from("abc"))))
def test_replaying_the_events_never_gives_a_device_two_holders(lists):
    known, replayed = Holdings(), {}
    for now, owner_of in enumerate(lists):
        if owner_of is None:
            known = known.interrupted()
            continue
        pods = tuple(holder(owner, device) for device, owner in owner_of.items())
        before, known = known, known.updated(pods, now * 10)
        for event in events(before.held, known.held):
            for device in event.ids:
                if event.type == "released":
                    assert replayed.pop(device) == event.pod
                else:
                    assert replayed.setdefault(device, event.pod) == event.pod
        assert owner_of.items() <= replayed.items()


def test_memory_is_assigned_by_size_and_an_equal_block_is_no_sign_of_a_release():
    block = Memory("memory", 2**30, (0, 1))
    a, b = (Pod(name, "default", (Container("main", memory=(block,)),)) for name in "ab")
    known = Holdings().updated((a,), 0)
    assert list(events(frozenset(), known.held)) == [
        Event("default", "a", "main", "memory", "memory", ("1Gi@0,1",), "assigned")
    ]
    assert owners(known.interrupted().updated((b,), 1)) == {("a", "1Gi@0,1"), ("b", "1Gi@0,1")}


def test_a_pods_own_memory_is_what_its_containers_leave_of_it():
    main = Container("main", memory=(Memory("memory", 2**30, (0,)),))
    whole = Pod("a", "default", (main,), memory=(Memory("memory", 3 * 2**30, (0,)),))
    assert {(h.container, h.id) for h in holdings([whole])} == {("main", "1Gi@0"), ("", "2Gi@0")}
