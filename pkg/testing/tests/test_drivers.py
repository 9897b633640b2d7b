"""The kubelet with DRA drivers and network pools."""

import asyncio
import contextvars
import queue
import threading
from dataclasses import dataclass

import pytest

from kubeletkit.core import KubeletKitError, Quantity, UsageError
from kubeletkit.dra import (
    Capacity,
    Condition,
    ContainerEdits,
    CounterSet,
    Device,
    DeviceStatus,
    Driver,
    NetworkPool,
    Taint,
)
from kubeletkit.testing import AsyncKubelet, Kubelet, Request

NAME = "cards.example.com"
CARD = CounterSet("card", {"memory": "8Gi"})
DEVICES = [
    Device("plain", attributes={"slot": 1}),
    Device("whole", consumes={CARD: {"memory": "8Gi"}}, shared=True),
    Device("half-a", consumes={CARD: {"memory": "4Gi"}}),
    Device("half-b", consumes={CARD: {"memory": "4Gi"}}),
    Device("listed", shared=True, capacity={"percent": Capacity(100, values=[25, 50])}),
    Device("stepped", shared=True, capacity={"ram": Capacity("9Gi", step="2Gi", max="4Gi")}),
    Device("any", shared=True, capacity={"ram": "8Gi"}),
    Device("hot", taints=[Taint("example.com/hot")]),
]


@dataclass
class Settings:
    mode: str = "safe"
    level: int = 0


class Hooks:
    def __init__(self):
        self.calls, self.errors = [], {}

    def note(self, hook, claim):
        self.calls.append((hook, dict(claim.state)))
        self.claim = claim
        if error := self.errors.pop(hook, None):
            raise error
        claim.state["runs"] = claim.state.get("runs", 0) + 1

    @property
    def hooks(self):
        return [hook for hook, _ in self.calls]


class Cards(Hooks, Driver):
    name = NAME
    config = Settings
    network_pools = ("fabric",)

    def devices(self):
        return DEVICES

    def prepare(self, claim):
        self.note("prepare", claim)
        ready = DeviceStatus(conditions=[Condition("Ready")])
        return {
            d: (ContainerEdits(env={d.name: f"{d.config.mode} {d.config.level}"}), ready)
            for d in claim.devices
        }

    def unprepare(self, claim):
        self.note("unprepare", claim)


class Fabric(Hooks, NetworkPool):
    driver = NAME
    name = "fabric"

    def devices(self):
        return [Device("link", attributes={"speed": 400})]

    def attach(self, claim):
        self.note("attach", claim)
        return dict.fromkeys(claim.devices, DeviceStatus(data={"for": claim.name}))

    def detach(self, claim):
        self.note("detach", claim)


@pytest.fixture
def kubelet():
    with Kubelet(timeout=60) as running:
        yield running


@pytest.fixture
def cards(kubelet):
    kubelet.start(driver := Cards())
    return driver


@pytest.fixture
def fabric(kubelet):
    kubelet.start(pool := Fabric())
    return pool


def test_a_claim_is_prepared_shown_and_unprepared(kubelet, cards):
    assert list(kubelet.devices(NAME).values()) == DEVICES
    claim = kubelet.prepare(NAME, "plain", "half-a", config={"mode": "fast"}, name="mine")
    assert claim.env == {"plain": "fast 0", "half-a": "fast 0"}
    assert claim.status["plain"] == DeviceStatus(conditions=[Condition("Ready")])
    assert (cards.claim.name, cards.claim.uid) == ("mine", claim.uid)
    kubelet.unprepare(claim)
    assert (cards.calls[-1], claim.status) == (("unprepare", {"runs": 1}), {})
    assert list(kubelet.paths.cdi.iterdir()) == []
    with pytest.raises(UsageError, match="mine is not prepared"):
        claim.container()
    with pytest.raises(UsageError, match="not a claim that is prepared"):
        kubelet.unprepare(claim)
    kubelet.prepare(NAME, "plain", name="mine")


def test_each_request_has_its_own_devices_and_configuration(kubelet, cards):
    own = Request("other/small", ["half-a"], config={"level": 3})
    claim = kubelet.prepare(
        NAME, "plain", own, config={"level": 2}, class_config={"mode": "fast", "level": 1}
    )
    assert claim.container("main").env == {"plain": "fast 2"}
    assert claim.container("other").env == {"half-a": "fast 3"}
    with pytest.raises(UsageError, match="no request 'third', only main, other"):
        claim.container("third")


@pytest.mark.parametrize(
    ("device", "asked", "given"),
    [
        ("listed", {}, 25),
        ("listed", {"percent": 26}, 50),
        ("stepped", {"ram": 1}, "2Gi"),
        ("stepped", {"ram": "3Gi"}, "4Gi"),
        ("any", {}, "8Gi"),
        ("any", {"ram": "3Gi"}, "3Gi"),
    ],
)
def test_a_share_is_rounded_as_the_scheduler_would(kubelet, cards, device, asked, given):
    kubelet.prepare(NAME, device, capacity=asked)
    (allocated,) = cards.claim.devices
    assert list(allocated.consumed_capacity.values()) == [Quantity(given)]
    assert allocated.share_id


@pytest.mark.parametrize(
    ("devices", "options", "text"),
    [
        (["plian"], {}, "no device 'plian' is published; did you mean plain"),
        (["zzz"], {}, "there are plain, whole"),
        ([], {}, "name one or more devices"),
        ([DEVICES[0]], {}, "by its name"),
        (["plain"], {}, "plain is not shared, and the claim first has it"),
        (["half-b", "half-b"], {}, "half-b is not shared"),
        (["whole"], {}, "counter memory of card, and 4Gi of 8Gi is taken by half-a in first"),
        (["any"], {"capacity": {"ram": 1}}, "too little ram left for 1: 8Gi of 8Gi"),
        (["listed"], {"capacity": {"percent": 51}}, "0 to 50 of percent, not 51"),
        (["stepped"], {"capacity": {"ram": "5Gi"}}, "0 to 4Gi of ram"),
        (["listed"], {"capacity": {"ram": 1}}, "no capacity 'ram'; it has percent"),
        (["hot"], {}, "has the taint example.com/hot"),
        (["half-b"], {"config": {"level": "high"}}, "invalid configuration.*level"),
        (["half-b"], {"config": Settings()}, "a dict of JSON"),
        (["half-b"], {"name": "first"}, "a claim named first already"),
        (["half-b", Request("main", ["listed"])], {}, "a name of its own"),
    ],
)
def test_a_mistake_is_named_and_reaches_no_hook(kubelet, cards, devices, options, text):
    kubelet.prepare(NAME, "plain", "half-a", "any", name="first")
    with pytest.raises(KubeletKitError, match=text):
        kubelet.prepare(NAME, *devices, **options)
    assert cards.hooks == ["prepare"]
    kubelet.prepare(NAME, "half-b")


def test_what_the_scheduler_allows_is_allowed(kubelet, cards):
    for device in ("whole", "whole", "plain", "listed", "listed"):
        kubelet.prepare(NAME, device)
    kubelet.prepare(NAME, Request("look", ["plain", "half-a"], admin_access=True))
    assert [device.admin_access for device in cards.claim.devices] == [True, True]
    assert kubelet.prepare(NAME, Request("brave", "hot", tolerate=True)).env == {"hot": "safe 0"}


def test_a_wrong_driver_is_named(kubelet, cards):
    for mistake, text in [
        (lambda: kubelet.prepare("x.io", "plain"), f"x.io is not running; .* are: {NAME}"),
        (lambda: kubelet.devices("x.io"), "x.io is not running"),
        (lambda: kubelet.start(Cards()), "running already"),
        (lambda: kubelet.start(Cards), r"such as Cards\(\)"),
        (lambda: kubelet.start(Driver()), "needs a name"),
        (lambda: kubelet.stop(Cards()), "this Cards is not running"),
        (lambda: kubelet.allocate(NAME), "is a DRA driver"),
        (lambda: kubelet.attach(NAME, "plain"), "use prepare"),
        (lambda: kubelet.reboot(Fabric()), "not a driver that runs on this node"),
    ]:
        with pytest.raises(UsageError, match=text):
            mistake()


def test_a_failed_prepare_is_undone_and_a_failed_unprepare_can_be_repeated(kubelet, cards):
    cards.errors["prepare"] = OSError("no firmware")
    with pytest.raises(KubeletKitError, match="OSError: no firmware"):
        kubelet.prepare(NAME, "plain")
    assert cards.hooks == ["prepare", "unprepare"]
    claim = kubelet.prepare(NAME, "plain")
    cards.errors["unprepare"] = OSError("busy")
    with pytest.raises(KubeletKitError, match="busy"):
        kubelet.unprepare(claim)
    with pytest.raises(UsageError, match="is not shared"):
        kubelet.prepare(NAME, "plain")
    kubelet.unprepare(claim)


def test_a_restart_calls_no_hook_and_a_reboot_prepares_again(kubelet, cards):
    claim = kubelet.prepare(NAME, "plain")
    kubelet.restart()
    kubelet.restart_driver(second := Cards())
    assert (cards.hooks, second.hooks, claim.env) == (["prepare"], [], {"plain": "safe 0"})
    kubelet.reboot()
    kubelet.reboot(third := Cards())
    kubelet.unprepare(claim)
    assert second.calls == [("prepare", {"runs": 1})]
    assert third.calls == [("prepare", {"runs": 2}), ("unprepare", {"runs": 3})]


def test_a_failed_device_is_tainted_and_stays_with_its_claim(kubelet, cards):
    claim = kubelet.prepare(NAME, "plain")
    kubelet.fail_device(NAME, "plain", "too hot")
    failed = kubelet.devices(NAME)["plain"]
    assert (failed.healthy, failed.message) == (False, "too hot")
    assert failed.taints == (Taint(f"{NAME}/unhealthy"),)
    assert claim.env
    kubelet.unprepare(claim)
    with pytest.raises(UsageError, match="unhealthy"):
        kubelet.prepare(NAME, "plain")
    kubelet.mend_device(NAME, "plain")
    kubelet.prepare(NAME, "plain")


def test_a_drivers_own_news_can_be_waited_for(kubelet):
    lists = queue.Queue()

    class Changing(Cards):
        def devices(self):
            yield [Device("a"), Device("b")]
            yield lists.get()

    kubelet.start(driver := Changing())
    claim = kubelet.prepare(NAME, "a")
    lists.put([Device("a", healthy=False), Device("b")])
    kubelet.wait_for(NAME, capacity=2, healthy=["b"])
    driver.set_status("a", DeviceStatus(conditions=[Condition("Ready", False)]))
    kubelet.wait_for_status(claim, "a", conditions={"Ready": False})
    kubelet.timeout = 0.01
    with pytest.raises(TimeoutError, match="a has DeviceStatus.*Ready"):
        kubelet.wait_for_status(claim, "a", data={"x": 1})
    kubelet.timeout = 60


def test_a_driver_that_cannot_list_its_devices_does_not_start(kubelet):
    class Broken(Cards):
        def devices(self):
            return [Device("a"), Device("a")]

    with pytest.raises(KubeletKitError, match="lists a twice"):
        kubelet.start(Broken())
    kubelet.start(Cards())


def test_a_hook_that_hangs_ends_in_a_timeout(kubelet):
    free = threading.Event()

    class Stuck(Cards):
        def prepare(self, claim):
            free.wait()

    kubelet.start(Stuck())
    kubelet.timeout = 0.05
    with pytest.raises(TimeoutError, match=r"after 0.05 s, prepare\(\) has not ended"):
        kubelet.prepare(NAME, "plain")
    kubelet.timeout = 60
    free.set()


def test_hooks_run_inside_the_lifespan():
    library, seen = contextvars.ContextVar("library"), []

    class Opening(Cards):
        async def lifespan(self):
            library.set("open")
            yield
            seen.append("closed")

        def prepare(self, claim):
            seen.append(library.get())

    with Kubelet(timeout=60) as kubelet:
        kubelet.start(Opening())
        assert kubelet.prepare(NAME, "plain").env == {}
    assert seen == ["open", "closed"]


def test_a_pools_device_is_attached_before_it_is_prepared(kubelet, cards, fabric):
    with pytest.raises(UsageError, match="did you mean fabric/link"):
        kubelet.prepare(NAME, "link")
    claim = kubelet.prepare(NAME, "fabric/link", name="job")
    (link,) = cards.claim.devices
    assert (link.attributes, link.status.data) == ({"speed": 400}, {"for": "job"})
    kubelet.reboot()
    kubelet.restart_driver(second := Fabric())
    kubelet.unprepare(claim)
    assert (fabric.hooks, second.calls) == (["attach"], [("detach", {"runs": 1})])


def test_a_pool_is_tested_alone_and_catches_up_after_a_stop(kubelet, fabric):
    claim = kubelet.attach(NAME, "fabric/link", config={"mtu": 9000})
    assert (fabric.claim.devices[0].config, fabric.claim.node) == ({"mtu": 9000}, None)
    assert claim.status["fabric/link"].data == {"for": claim.name}
    fabric.set_status("link", DeviceStatus(data={"up": True}))
    kubelet.wait_for_status(claim, "fabric/link", data={"up": True})
    kubelet.stop(fabric)
    kubelet.detach(claim)
    assert fabric.hooks == ["attach"]
    kubelet.start(fabric)
    assert fabric.hooks == ["attach", "detach"]


def test_a_failed_attach_is_undone_and_a_failed_detach_can_be_repeated(kubelet, cards, fabric):
    fabric.binds_to_node = True
    fabric.errors["attach"] = OSError("no route")
    with pytest.raises(KubeletKitError, match="no route"):
        kubelet.prepare(NAME, "fabric/link")
    assert (fabric.hooks, cards.hooks) == (["attach", "detach"], [])
    claim = kubelet.prepare(NAME, "fabric/link")
    assert fabric.claim.node == cards.claim.node
    fabric.errors["detach"] = OSError("busy")
    with pytest.raises(KubeletKitError, match="busy"):
        kubelet.unprepare(claim)
    kubelet.unprepare(claim)
    assert (fabric.hooks[3:], cards.hooks) == (["detach"] * 2, ["prepare", "unprepare"])


async def test_claims_are_prepared_side_by_side_on_the_tests_own_loop():
    both = asyncio.Barrier(2)

    class Parallel(Cards):
        serialize = False

        async def prepare(self, claim):
            await both.wait()
            return ContainerEdits(env={"CLAIM": claim.name})

    async with AsyncKubelet(timeout=60) as kubelet:
        await kubelet.start(Parallel())
        claims = await asyncio.gather(*(kubelet.prepare(NAME, d) for d in ("half-a", "half-b")))
        assert [claim.env["CLAIM"] for claim in claims] == ["claim-1", "claim-2"]
