"""Shared counters, shared capacity and admin access, from a driver through the real scheduler."""

import asyncio
import contextlib
import functools

from kubeletkit.dra import ContainerEdits, CounterSet, Device, Driver
from kubeletkit.e2e.harness import needs, scenario
from kubeletkit.e2e.suites.drivers import SampleDriver, pod_with
from kubeletkit.internal.kube import url

GATES = {"DRAPartitionableDevices": True, "DRAConsumableCapacity": True, "DRAAdminAccess": True}


class Cards(Driver):
    def devices(self):
        card = CounterSet("card", {"memory": "8Gi"})
        return [
            Device("whole", attributes={"kind": "whole"}, consumes={card: {"memory": "8Gi"}}),
            Device("half", attributes={"kind": "half"}, consumes={card: {"memory": "4Gi"}}),
            Device("link", attributes={"kind": "link"}, capacity={"speed": "10G"}, shared=True),
        ]

    def prepare(self, claim):
        (device,) = claim.devices
        env = {
            "GOT": f"{device.name} {device.consumed_capacity.get('speed')} {device.admin_access}",
            "SHARE": str(device.share_id),
        }
        return {device: ContainerEdits(env=env)}


class Halves(Driver):
    """Two cards. `failed` and `missing` name devices of the first, and `changed` publishes them."""

    def __init__(self, name):
        self.name, self.failed, self.missing = name, set(), set()
        self.changed = asyncio.Event()

    async def devices(self):
        card, other = (CounterSet(name, {"memory": "8Gi"}) for name in ("card", "other"))
        sizes = {"whole": (card, "8Gi"), "left": (card, "4Gi"), "right": (card, "4Gi")}
        while True:
            yield [
                Device(
                    name,
                    attributes={"kind": name},
                    consumes={source: {"memory": size}},
                    healthy=name not in self.failed,
                )
                for name, (source, size) in (sizes | {"other": (other, "8Gi")}).items()
                if name not in self.missing
            ]
            await self.changed.wait()
            self.changed.clear()


async def pod_wanting(case, driver, name, kind, **fields):
    claim = driver.claim(name)
    selector = {"cel": {"expression": f'device.attributes["{driver.name}"].kind == "{kind}"'}}
    claim["spec"]["devices"]["requests"][0]["exactly"] |= {"selectors": [selector], **fields}
    await case.apply(claim)
    return await case.create(pod_with(name, claim=name))


@scenario("DRA-1", "devices are divided and shared", needs=[needs.switch_gates, needs.sockets])
async def test_sharing(case):
    node, cards = case.node, Cards()
    await node.set_feature_gates(GATES)
    labels = {"resource.kubernetes.io/admin-access": "true"}
    await case.client.patch(
        url("namespaces", name=case.namespace), {"metadata": {"labels": labels}}
    )
    driver = await SampleDriver.declare(case, count=3)
    cards.name = driver.name
    await case.enter(
        cards.serve(paths=node.paths, node_name=node.name, kubeconfig=node.target.kubeconfig)
    )
    await driver.published()
    wanting = functools.partial(pod_wanting, case, driver)

    async def given(pod):
        return await case.env(await case.ready(pod))

    assert (await given(await wanting("half", "half")))["GOT"] == "half None False"
    assert (await given(await wanting("admin", "half", adminAccess=True)))[
        "GOT"
    ] == "half None True"
    await case.delete("admin")
    await case.event(await wanting("whole", "whole"), "FailedScheduling", "cannot allocate")
    await case.delete("half")
    assert (await given("whole"))["GOT"] == "whole None False"

    part = {"requests": {"speed": "4G"}}
    shares = [await given(await wanting(name, "link", capacity=part)) for name in "ab"]
    assert [share["GOT"] for share in shares] == ["link 4G False"] * 2
    assert shares[0]["SHARE"] != shares[1]["SHARE"]
    await case.event(
        await wanting("c", "link", capacity=part), "FailedScheduling", "cannot allocate"
    )


@scenario("DRA-1", "a withdrawn half stays taken", needs=[needs.switch_gates, needs.sockets])
async def test_withdrawn_partitions(case):
    node = case.node
    await node.set_feature_gates(GATES)
    driver = await SampleDriver.declare(case, count=4)
    cards = Halves(driver.name)
    wanting = functools.partial(pod_wanting, case, driver)

    def serving():
        return cards.serve(paths=node.paths, node_name=node.name, kubeconfig=node.target.kubeconfig)

    async def change(*, failed=(), missing=()):
        cards.failed, cards.missing = failed, missing
        cards.changed.set()
        await driver.published(4 - len(failed) - len(missing))

    async def refused(name):
        await case.event(await wanting(name, "whole"), "FailedScheduling", "cannot allocate")
        assert "nodeName" not in (await case.get(name))["spec"]

    instance = await case.enter(contextlib.AsyncExitStack())
    await instance.enter_async_context(serving())
    await driver.published()

    with case.step("the half of a claim that is allocated, and not prepared yet, fails"):
        await case.apply(driver.claim("early"))
        early = functools.partial(case.url, "resourceclaims", "early", api="resource.k8s.io/v1")
        result = {"request": "device", "driver": driver.name, "pool": node.name, "device": "left"}
        allocation = {"devices": {"results": [result]}}
        await case.client.patch(early("status"), {"status": {"allocation": allocation}})
        await change(failed=["left"])
        await refused("first")
        await case.delete("first")
        await case.client.delete(early())
        await change()

    with case.step("a prepared half fails, and the other half is still given out"):
        await case.ready(await wanting("holder", "left"))
        await change(failed=["left"])
        await refused("second")
        await case.ready(await wanting("neighbour", "right"))
        await case.delete("second", "neighbour")

    with case.step("the driver restarts without the held half"):
        await instance.aclose()
        cards.failed, cards.missing = (), ["left", "right"]
        await instance.enter_async_context(serving())
        await driver.published(2)
        await change(missing=["left"])
        await refused("third")

    with case.step("the card is given out whole once the holder is gone"):
        await case.delete("holder")
        await case.ready("third")

    with case.step("a half that fails under the held card does not block another card"):
        await change(failed=["right"], missing=["left"])
        await case.ready(await wanting("elsewhere", "other"))
