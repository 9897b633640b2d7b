"""Shared counters, shared capacity and admin access, from a driver through the real scheduler."""

from kubeletkit.core._kube import url
from kubeletkit.dra import ContainerEdits, CounterSet, Device, Driver
from kubeletkit.e2e._harness import needs, scenario
from kubeletkit.e2e.suites._drivers import SampleDriver, pod_with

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

    async def wanting(name, kind, **fields):
        claim = driver.claim(name)
        selector = {"cel": {"expression": f'device.attributes["{driver.name}"].kind == "{kind}"'}}
        claim["spec"]["devices"]["requests"][0]["exactly"] |= {"selectors": [selector], **fields}
        await case.apply(claim)
        return await case.create(pod_with(name, claim=name))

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
