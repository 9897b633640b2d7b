"""Network pools: one writer, and `attach` and `detach` in step with the allocations."""

import asyncio
import contextlib
import itertools
import random

import pytest

from kubeletkit.core import UsageError
from kubeletkit.dra import Condition, Device, DeviceStatus, NetworkPool, _workers
from kubeletkit.internal.tasks import Backoff

from .drivers import card
from .fakes import DRIVER, opaque, until
from .objects import failure

ATTACHED, FAILED = "kubeletkit.dev/attached", "kubeletkit.dev/attach-failed"


class Fabric(NetworkPool):
    """Notes each call in `calls`, which copies share, and first awaits `before(hook, claim)`."""

    driver = DRIVER
    name = "fabric"
    lease_seconds = 600

    def __init__(self, calls=None, devices=("l0", "l1")):
        self.calls = [] if calls is None else calls
        self.claims = []
        self.listed = devices

    def devices(self):
        return [Device(name, data=name.upper()) for name in self.listed]

    async def before(self, hook, claim):
        pass

    async def attach(self, claim):
        await self._called("attach", claim)
        claim.state["port"] = 9
        return {device: DeviceStatus(data={"link": device.data}) for device in claim.devices}

    async def detach(self, claim):
        await self._called("detach", claim)

    async def _called(self, hook, claim):
        self.calls.append((hook, claim.name))
        self.claims.append(claim)
        await self.before(hook, claim)


@pytest.fixture
def api(node, monkeypatch):
    monkeypatch.setattr(_workers, "Backoff", lambda *_: Backoff(0.01, 0.05))
    node.api.gates.add("DRADeviceBindingConditions")
    return node.api


def allocate(api, name="c", device="l0", **options):
    result = {"pool": "fabric", "device": device, "bindingConditions": [ATTACHED]}
    return api.claim(name, [result], **options)


def deallocate(api, name="c"):
    api.claim_objects.put(api.claims[name] | {"status": {}})


def conditions(api, name="c"):
    return {c["type"]: c for s in api.statuses(name).values() for c in s.get("conditions", ())}


def is_bindable(api, name="c"):
    return conditions(api, name).get(ATTACHED, {}).get("status") == "True"


def lease(api):
    (found,) = api.leases.by_name.values()
    return found


async def test_a_pool_is_published_for_its_nodes_beside_the_drivers_other_pools(node, api):
    first, second = Fabric(), Fabric(devices=["m0"])
    second.name, second.nodes, second.binds_to_node = "rack", {"rack": "a"}, True
    async with node.serve(first), node.serve(second):
        await until(lambda: len(api.published()) == 3)
    specs = {found["spec"]["pool"]["name"]: found["spec"] for found in api.slices.values()}
    binding = {"bindingConditions": [ATTACHED], "bindingFailureConditions": [FAILED]}
    assert (specs["fabric"]["allNodes"], "nodeName" in specs["fabric"]) == (True, False)
    assert specs["fabric"]["devices"][0] == {"name": "l0", **binding}
    assert specs["rack"]["devices"] == [{"name": "m0", "bindsToNode": True, **binding}]
    (term,) = specs["rack"]["nodeSelector"]["nodeSelectorTerms"]
    assert term == {"matchExpressions": [{"key": "rack", "operator": "In", "values": ["a"]}]}
    assert api.writes == ["POST", "POST"]


async def test_without_binding_conditions_only_a_pool_with_no_attach_has_devices(node, caplog):
    class Plain(NetworkPool):
        driver, name = DRIVER, "plain"

        def devices(self):
            return [Device("p0")]

    async with node.serve(Fabric()), node.serve(Plain()):
        await until(lambda: len(node.api.slices) == 2)
    assert node.api.published() == {"p0": {"name": "p0"}}
    assert "DRADeviceBindingConditions" in caplog.text


async def test_a_second_copy_waits_in_silence_and_takes_over_when_the_first_stops(node, api):
    async with contextlib.AsyncExitStack() as stack:
        await stack.enter_async_context(node.serve(first := Fabric()))
        allocate(api)
        await until(lambda: is_bindable(api) and api.offered())
        holder, before = lease(api)["spec"]["holderIdentity"], len(api.requests)
        async with node.serve(second := Fabric(devices=["l0"])):
            await until(lambda: any("leases" in path for _, path in api.requests[before:]))
            assert (api.offered(), lease(api)["spec"]["holderIdentity"]) == (["l0", "l1"], holder)
            await stack.aclose()
            await until(lambda: api.offered() == ["l0"])
            deallocate(api)
            await until(lambda: not api.configmaps.by_name)
    assert (first.calls, second.calls) == ([("attach", "c")], [("detach", "c")])
    assert second.claims[0].state == {"port": 9}
    assert second.claims[0].devices[0].status.data == {"link": "L0"}


@pytest.mark.parametrize("mishap", ["taken", "outage"])
async def test_a_holder_that_loses_the_lease_stops_and_a_dead_holders_expires(node, api, mishap):
    class Brief(Fabric):
        lease_seconds = 1

        async def devices(self):
            try:
                yield [Device("l0")]
                await asyncio.Event().wait()
            finally:
                self.calls.append("stopped")

    async def down(request, handler):
        return failure(503, "down")

    async with node.serve(pool := Brief()):
        await until(api.offered)
        pool.calls.clear()
        up = api.meddle
        if mishap == "outage":
            api.meddle = down
        else:
            theirs = {"holderIdentity": "another", "leaseDurationSeconds": 1}
            api.leases.put(lease(api) | {"spec": theirs})
        await until(lambda: pool.calls)
        api.meddle = up
        api.remove_slices()
        await until(api.offered)
        assert lease(api)["spec"]["holderIdentity"] != "another"


async def test_attach_gets_the_node_and_configuration_and_later_statuses_are_shown(node, api):
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n2"]}]}
    claim = allocate(api, config=[opaque({"speed": 2})])
    claim["status"]["allocation"]["nodeSelector"] = {"nodeSelectorTerms": [term]}
    async with node.serve(pool := Fabric()):
        await until(lambda: is_bindable(api))
        pool.set_status("l0", DeviceStatus(conditions=[Condition("Ready")]))
        await until(lambda: "Ready" in conditions(api))
        del api.claims["c"]["status"]["devices"]
        api.claim_objects.put(api.claims["c"])
        await until(lambda: conditions(api).keys() == {"Ready", ATTACHED, FAILED})
    (seen,) = pool.claims
    assert (seen.node, seen.devices[0].config) == ("n2", {"speed": 2})
    assert api.statuses()["l0"]["data"] == {"link": "L0"}


async def test_a_failed_attach_is_shown_undone_and_tried_again(node, api):
    class Flaky(Fabric):
        def attach(self, claim):
            claim.state["port"] = len(self.calls)
            (record,) = api.configmaps.by_name.values()
            self.calls.append(("attach", '"port"' in record["data"]["attachment"]))
            if broken:
                raise OSError("no route")

    broken = True
    allocate(api)
    async with node.serve(pool := Flaky()):
        failed = await until(lambda: conditions(api).get(FAILED))
        assert (failed["status"], failed["message"]) == ("True", "OSError: no route")
        broken = False
        await until(lambda: is_bindable(api))
    assert conditions(api)[FAILED]["status"] == "False"
    assert pool.calls[:3] == [("attach", True), ("detach", "c"), ("attach", True)]
    assert pool.claims[0].state == {"port": 0}


async def test_a_device_is_attached_for_the_next_claim_only_once_it_is_detached(node, api):
    class Stubborn(Fabric):
        serialize = False

        async def before(self, hook, claim):
            if hook == "detach" and self.calls.count(("detach", "old")) < 4:
                raise OSError("busy")

    allocate(api, "old")
    async with node.serve(Fabric()):
        await until(lambda: is_bindable(api, "old"))
    api.claim_objects.remove("old")
    allocate(api, "new")
    async with node.serve(pool := Stubborn()):
        await until(lambda: is_bindable(api, "new"))
    assert pool.calls == [("detach", "old")] * 4 + [("attach", "new")]


async def test_a_damaged_record_is_named_and_harms_no_other_claim(node, api, caplog):
    allocate(api)
    async with node.serve(Fabric()):
        await until(lambda: is_bindable(api))
    (record,) = api.configmaps.by_name.values()
    record["data"]["version"] = "2"
    allocate(api, "other", "l1")
    async with node.serve(pool := Fabric()):
        await until(lambda: is_bindable(api, "other") and "has version 2" in caplog.text)
    assert pool.calls == [("attach", "other")]


async def test_a_lost_reply_repeats_no_hook(node, api):
    async def lose_replies(request, handler):
        reply = await handler(request)
        if request.method in ("POST", "PUT", "PATCH") and next(turns) % 2 == 0:
            return failure(504, "timeout")
        return reply

    async with node.serve(pool := Fabric()):
        await until(api.offered)
        turns, api.meddle = itertools.cycle([0, 0, 0, 1]), lose_replies
        allocate(api)
        await until(lambda: is_bindable(api))
        deallocate(api)
        await until(lambda: not api.configmaps.by_name)
    assert pool.calls == [("attach", "c"), ("detach", "c")]


class Mortal(Fabric):
    """Dies at its `fatal`th step: before or after a request about a claim, or a hook's work.

    From then on nothing that it does has any effect, as if it had been killed. `links` is the
    hardware.
    """

    def __init__(self, api, links, fatal):
        super().__init__()
        self.links, self.dead = links, False
        self._steps, self._fatal = itertools.count(1), fatal
        api.meddle = self._meddle

    def _step(self):
        self.dead = self.dead or next(self._steps) == self._fatal
        return self.dead

    async def _meddle(self, request, handler):
        counts = "configmaps" in request.path or "resourceclaims" in request.path
        if self.dead or (counts and self._step()):
            return failure(400, "dead")
        reply = await handler(request)
        return failure(400, "dead") if counts and self._step() else reply

    async def attach(self, claim):
        self._act(lambda: self.links.append((claim.devices[0].name, claim.uid)), "attach")

    async def detach(self, claim):
        link = claim.devices[0].name, claim.uid
        self._act(lambda: link in self.links and self.links.remove(link), "detach")

    def _act(self, work, hook):
        if not self._step():
            work()
            self.calls.append(hook)
        if self._step():
            raise OSError("dead")


async def live(node, links, fatal=None):
    """Run a publisher until it dies or all is as it should be. Returns it."""
    api = node.api

    def settled():
        wanted = [
            (result["device"], claim["metadata"]["uid"])
            for claim in api.claims.values()
            if (allocation := claim["status"].get("allocation"))
            for result in allocation["devices"]["results"]
        ]
        bindable = [name for name in api.claims if is_bindable(api, name)]
        assert len({device for device, _ in links}) == len(links), "a device is attached twice"
        for name in bindable:
            (result,) = api.claims[name]["status"]["allocation"]["devices"]["results"]
            assert (result["device"], f"uid-{name}") in links, "pods may start with no device"
        counts = len(bindable), len(api.configmaps.by_name)
        return sorted(links) == sorted(wanted) and counts == (len(wanted), len(wanted))

    for name in list(api.leases.by_name):  # Spares the wait for a dead holder's to expire.
        api.leases.remove(name)
    async with node.serve(pool := Mortal(api, links, fatal)):
        await until(lambda: settled() or pool.dead)
    return pool


CHANGES = {
    "nothing": lambda api: None,
    "deleted": lambda api: api.claim_objects.remove("c"),
    "moved": lambda api: allocate(api, device="l1"),
    "succeeded": lambda api: (api.claim_objects.remove("c"), allocate(api, "next")),
}


@pytest.mark.parametrize(
    ("hook", "meanwhile"),
    [("attach", "nothing"), ("attach", "deleted"), ("attach", "moved"), ("detach", "succeeded")],
)
async def test_killed_at_every_step_of(node, api, hook, meanwhile):
    for step in itertools.count(1):
        links = []
        allocate(api)
        if hook == "detach":
            await live(node, links)
            deallocate(api)
        died = (await live(node, links, step)).dead
        was_bindable = is_bindable(api)
        CHANGES[meanwhile](api)
        successor = await live(node, links)
        if was_bindable and meanwhile == "nothing":
            assert successor.calls == [], "an attachment that pods may use was touched"
        for name in list(api.claims):
            api.claim_objects.remove(name)
        await live(node, links)
        if not died:
            break
    assert step > 10


@pytest.mark.parametrize("seed", range(2))
async def test_deaths_in_a_row_among_changing_claims_lose_nothing(node, api, seed):
    chance, links, holders = random.Random(seed), [], {}
    for turn in range(25):
        if (device := chance.choice(["l0", "l1"])) in holders:
            chance.choice([deallocate, lambda api, n: api.claim_objects.remove(n)])(
                api, holders.pop(device)
            )
        if chance.random() < 0.7:
            holders[device] = allocate(api, f"c{turn}", device)["metadata"]["name"]
        await live(node, links, chance.randint(1, 40))
    await live(node, links)
    assert sorted(links) == sorted((device, f"uid-{name}") for device, name in holders.items())


async def test_counter_sets_are_refused(node, api, caplog):
    pool = Fabric()
    pool.devices = card
    async with node.serve(pool):
        await until(lambda: "a NetworkPool cannot have counter sets" in caplog.text)
    assert not api.published()


@pytest.mark.parametrize(
    ("attributes", "complaint"),
    [
        ({"name": "Fabric"}, "must be a DNS subdomain"),
        ({"nodes": {}}, "or None for all"),
        ({"nodes": {"rack": 1}}, "the value of the node label rack"),
        ({"lease_seconds": 0.5}, "a whole number"),
        ({"binds_to_node": True, "attach": NetworkPool.attach}, "needs an attach"),
    ],
)
async def test_a_malformed_pool_is_refused_before_it_starts(node, attributes, complaint):
    with pytest.raises(UsageError, match=complaint):
        await node.serve(type("Mine", (Fabric,), attributes)()).__aenter__()
