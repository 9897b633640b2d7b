"""What a driver on our library can offer beyond plain devices, as the scheduler and pods see it."""

import json
from functools import partial

from kubeletkit.e2e.harness import (
    Shape,
    condition,
    container,
    eventually,
    is_ready,
    needs,
    on_node,
    phase,
    pod,
    restarts,
    scenario,
    together,
)
from kubeletkit.e2e.suites import _groups
from kubeletkit.e2e.suites._feature_drivers import Drivers, Fabric
from kubeletkit.e2e.suites.drivers import NEEDS, pod_with

TAINTS = "DRADeviceTaints"
COUNTERS = "DRAPartitionableDevices"
SHARING = "DRAConsumableCapacity"
LISTS = "DRAListTypeAttributes"
BINDING = "DRADeviceBindingConditions"
DROPPED = TAINTS, COUNTERS, SHARING, LISTS, BINDING
STATUS = "DRAResourceClaimDeviceStatus"
EXTENDED = "DRAExtendedResource"

ATTACHED = {"kubeletkit.dev/attached": "True", "kubeletkit.dev/attach-failed": "False"}

EVERYTHING = Shape(nodes=3, on=(*DROPPED, EXTENDED, _groups.GATE))
THREE_NODES = needs.nodes(3)
GROUPS = needs.gate(_groups.GATE)


def feature(id, title, *gates, also=()):
    """Each case has drivers of its own, so it can share the cluster."""
    served = [needs.feature(gate, in_kubelet=False) for gate in gates]
    return scenario(id, title, needs=[*NEEDS, *served, *also], cluster=EVERYTHING, parallel=True)


def taints(device):
    return [(taint["key"], taint["effect"]) for taint in device.get("taints", ())]


def truths(status):
    return {each["type"]: each["status"] for each in status["conditions"]}


def is_undisturbed(now):
    return is_ready(now) and restarts(now) == 0 and "deletionTimestamp" not in now["metadata"]


def is_unbound(now):
    return not now["spec"].get("nodeName")


async def devices_in(case, member, container=None):
    env = await case.env(member, container)
    return sorted(key for key in env if key.startswith(("CARD_", "NIC_")))


# Network pools come first, as they take longest.


class Members:
    """A pod on each of three nodes, all with one claim for the fabric: a PodGroup's, or a plain."""

    def __init__(self, drivers, group):
        self.case, self.drivers, self.group = drivers.case, drivers, group
        self.names = list("abc")

    @classmethod
    async def create(cls, drivers, *, grouped):
        case = drivers.case
        if grouped:
            await drivers.template("template", drivers.request("channel"))
            group = await _groups.Group.create_alone(case)
        else:
            await drivers.claim("shared", drivers.request("channel"))
            group = None
        self = cls(drivers, group)
        member = group.member if group else partial(pod_with, claim="shared")
        for name, node in zip(self.names, case.node.names, strict=False):
            await case.create(on_node(node, member(name)))
        return self

    async def key(self):
        """The key from `attach`, once each runs with it on a node that has prepared once."""
        running = await together(*map(self.case.ready, self.names))
        assert len({each["spec"]["nodeName"] for each in running}) == 3
        (seen,) = {env["CHANNEL"] for env in await together(*map(self.case.env, self.names))}
        (claim,) = self.drivers.claims.objects.values()
        key = claim["status"]["devices"][0]["data"]["key"]
        assert seen == f"key={key} pool=fabric speed=400"
        assert await self.drivers.calls() == [["prepared"]] * 3
        if self.group:
            assert claim["status"]["reservedFor"] == [self.group.reservation]
        return key

    async def end(self):
        await self.case.delete(*self.names)
        assert await self.drivers.calls() == [["prepared", "unprepared"]] * 3
        if self.group:
            await self.group.delete()


async def attached_once(case, *, grouped):
    drivers = await Drivers.deploy(case, case.node.names[:3])
    fabric = Fabric(drivers)
    holder = await fabric.start()
    await fabric.published()
    await case.ready(await fabric.start())

    with case.step("it is attached once, and prepared once on each node"):
        members = await Members.create(drivers, grouped=grouped)
        key = await members.key()
        assert await fabric.work() == [f"connected {key} to all"]

    with case.step("it stays attached while a pod or the group has it, and the standby takes over"):
        await fabric.kill(holder)
        await case.delete(*members.names[: None if grouped else -1])
        await case.logged(fabric.pods[1], "holding")
        await drivers.claims.hold(
            lambda all: [truths(c["status"]["devices"][0]) for c in all.values()] == [ATTACHED],
            "the claim is attached",
            seconds=case.hold_seconds,
        )
        assert await fabric.work() == [f"connected {key} to all"]

    with case.step("then it is detached"):
        await members.end()
        await fabric.is_clear()
        assert await fabric.work() == [f"connected {key} to all", f"disconnected {key}"]


@feature(
    "DN-1",
    "a PodGroup's claim on three nodes is attached once, and detached after the group",
    BINDING,
    also=[THREE_NODES, GROUPS],
)
async def test_group_on_three_nodes(case):
    await attached_once(case, grouped=True)


@feature(
    "DN-2",
    "killing the publisher at any step of a PodGroup's claim loses nothing",
    BINDING,
    also=[THREE_NODES, GROUPS],
)
async def test_publisher_killed(case):
    drivers = await Drivers.deploy(case, case.node.names[:3])
    fabric = Fabric(drivers)

    async def dies_when(step):
        with case.step(f"a publisher dies when {step}"):
            await fabric.died(await fabric.start(f"--die-when={step}"))
            await fabric.expire_lease()

    members = await Members.create(drivers, grouped=True)
    for step in ("attaching", "connected", "attached"):
        await dies_when(step)
        assert all(is_unbound(case.pods.objects[name]) for name in members.names)

    with case.step("the next one lets the members start, and dies while they run"):
        survivor = await fabric.start()
        key = await members.key()
        await fabric.kill(survivor)
        await fabric.expire_lease()
        assert all(is_undisturbed(case.pods.objects[name]) for name in members.names)

    with case.step("the group and its claim go while there is no publisher"):
        await members.end()
        await drivers.claims.until(lambda all: not all, "the claim's removal")

    for step in ("detaching", "disconnected"):
        await dies_when(step)

    with case.step("the last one finishes, and all that was connected has been disconnected"):
        await fabric.start()
        await fabric.is_clear()
        work = await fabric.work()
        abandoned = work[0].split()[1]
        assert abandoned != key
        assert work == [
            *(f"connected {abandoned} to all", f"disconnected {abandoned}"),
            *(f"connected {key} to all", f"disconnected {key}", f"disconnected {key}"),
        ]


@feature(
    "DN-3",
    "a plain claim on three nodes is attached once, and detached after its last pod",
    BINDING,
    also=[THREE_NODES],
)
async def test_claim_on_three_nodes(case):
    await attached_once(case, grouped=False)


@feature("DN-4", "a pod is bound only after attach, which is tried again if it fails", BINDING)
async def test_binding_conditions(case):
    drivers = await Drivers.deploy(case)
    fabric = Fabric(drivers)
    publisher = await fabric.start("--binds-to-node")
    await fabric.published()
    await case.ready(publisher)
    await case.exec(publisher, "touch", "/tmp/slow", "/tmp/refuse")

    with case.step("the pod waits for attach"):
        await drivers.user("p", drivers.request("channel"))
        await case.logged(publisher, "> attaching")
        await case.hold("p", is_unbound, "not bound")

    with case.step("a failure shows on the claim, and the pod starts after the next try"):
        failed = drivers.claims.until(
            lambda all: "the switch is busy" in json.dumps(all["p"]["status"]["devices"]),
            "the hook's error",
        )
        await together(failed, case.exec(publisher, "rm", "/tmp/slow"))
        await case.ready("p")
        key = (await case.env("p"))["CHANNEL"].split()[0].removeprefix("key=")
        assert (await fabric.work())[-1] == f"connected {key} to {case.node.name}"

    with case.step("detach follows the pod's end"):
        await case.delete("p")
        await fabric.is_clear()
        work = [line.split()[:2] for line in await fabric.work()]
        keys = [key for _, key in work[::2]]
        assert work == [[what, key] for key in keys for what in ("connected", "disconnected")]


@feature("DN-5", "a pool's devices draw a pod to the nodes that reach them", also=[needs.nodes(2)])
async def test_reach(case):
    near = case.node.names[1]
    drivers = await Drivers.deploy(case, [near])
    fabric = Fabric(drivers)
    await fabric.start("--passive", f"--only={near}")
    assert "bindingConditions" not in await fabric.published()

    await drivers.user("far", drivers.request("channel"))
    await drivers.is_refused("far")
    running = await case.start(pod_with("anywhere", claim="far", affinity={}))
    assert running["spec"]["nodeName"] == near
    assert (await case.env("anywhere"))["CHANNEL"] == "pool=fabric speed=400"
    assert is_unbound(await case.get("far"))


@feature("DR-01", "a NoExecute taint evicts the holder, and a tolerating pod stays", TAINTS)
async def test_no_execute(case):
    drivers = await Drivers.deploy(case)
    tolerating = [{"key": "example.com/hot", "value": "95", "effect": "NoExecute"}]
    await drivers.user("holder", drivers.request("card-0"))
    await drivers.claim("tolerant", drivers.request("card-1", tolerations=tolerating))
    if not await case.node.has("DRATolerationsInAllocation"):
        case.note("the case allocated the tolerating claim, as this scheduler loses tolerations")
        await drivers.allocate("tolerant", "card-1", tolerations=tolerating)
    await together(case.ready("holder"), case.start(pod_with("tolerant", claim="tolerant")))

    await drivers.mark("card-1.tainted")
    await drivers.offered(lambda now: taints(now["card-1"]), "the tolerated taint")
    evicted = case.until("holder", lambda now: condition(now, "DisruptionTarget"), "evicted")
    last_seen, _ = await together(evicted, drivers.mark("card-0.tainted"))
    assert condition(last_seen, "DisruptionTarget")["reason"] == "DeletionByDeviceTaintManager"
    await case.gone("holder")
    await case.hold("tolerant", is_undisturbed, "undisturbed")

    with case.step("the device is allocated again only when the taint has gone"):
        await drivers.user("next", drivers.request("card-0"))
        await drivers.is_refused("next")
        await drivers.unmark("card-0.tainted")
        await case.ready("next")


@feature("DR-02", "an unhealthy device keeps its pod, and takes no new one until it heals", TAINTS)
async def test_unhealthy(case):
    drivers = await Drivers.deploy(case)
    await case.ready(await drivers.user("holder", drivers.request("card-0")))

    await together(drivers.mark("card-0.unhealthy"), drivers.mark("card-1.unhealthy"))
    unhealthy = [(f"{drivers.name}/unhealthy", "NoSchedule")]
    await drivers.offered(
        lambda now: taints(now["card-0"]) == taints(now["card-1"]) == unhealthy, "both taints"
    )
    await drivers.user("next", drivers.request("card"))
    await drivers.is_refused("next")
    await case.hold("holder", is_undisturbed, "undisturbed")

    await drivers.unmark("card-1.unhealthy")
    await case.ready("next")
    assert "CARD_1" in await case.env("next")


@feature("DR-03", "a device's status shows on its claim, changes, and goes", STATUS)
async def test_status(case):
    drivers = await Drivers.deploy(case)
    await case.ready(await drivers.user("p", drivers.request("nic-0")))

    async def shows(ready, address):
        def check(claims):
            (status,) = claims["p"]["status"]["devices"]
            assert (status["driver"], status["device"]) == (drivers.nic, "nic-0")
            assert truths(status) == {"Ready": ready}
            assert status["networkData"] == {"interfaceName": "net1", "ips": [address]}
            return status["data"] == {"mtu": 9000}

        await drivers.claims.until(check, f"Ready={ready} and {address}")

    await shows("True", "198.51.100.5/24")
    await drivers.mark("nic-0.moved")
    await shows("False", "198.51.100.9/24")
    await case.delete("p")
    await drivers.claims.until(lambda all: not all["p"]["status"].get("devices"), "no status")


@feature("DR-04", "a container reads its device's attributes and address in a metadata file")
async def test_metadata_files(case):
    drivers = await Drivers.deploy(case)
    await drivers.template("t", drivers.request("nic-1", "uplink"))
    await case.create(pod_with("generated", template="t", entry="net"))
    await drivers.user("named", drivers.request("nic-0", "uplink"))
    await together(case.ready("generated"), case.ready("named"))

    def file(claim):
        folder = "/var/run/kubernetes.io/dra-device-attributes"
        return f"{folder}/{claim}/uplink/{drivers.nic}-metadata.json"

    async def has(member, claim, nic, address, generation):
        first = json.loads((await case.exec(member, "cat", file(claim))).partition("\n")[0])
        assert (first["kind"], first["metadata"]["generation"]) == ("DeviceMetadata", generation)
        (device,) = first["requests"][0]["devices"]
        assert device["attributes"]["id"] == {"string": nic}
        assert device["networkData"]["ips"] == [address]

    await has("generated", "resourceclaimtemplates/net", "nic-1", "198.51.100.5/24", 1)
    await has("named", "resourceclaims/named", "nic-0", "198.51.100.5/24", 1)
    assert (await case.run("named", "sh", "-c", f"echo >> {file('resourceclaims/named')}")).code
    await drivers.mark("nic-0.moved")
    moved = partial(has, "named", "resourceclaims/named", "nic-0", "198.51.100.9/24", 2)
    await eventually(moved, "the new address")


@feature("DR-05", "two drivers in one process serve a card and the NIC on its PCIe root")
async def test_two_drivers(case):
    drivers = await Drivers.deploy(case)
    requests = drivers.request("card-0", "card"), drivers.request("nic", "nic")
    aligned = [{"matchAttribute": "resource.kubernetes.io/pcieRoot"}]
    await case.ready(await drivers.user("p", *requests, constraints=aligned))
    assert await devices_in(case, "p") == ["CARD_0", "NIC_1"]
    await case.delete("p")
    assert await drivers.calls() == [["prepared", "prepared", "unprepared", "unprepared"]]


@feature("DR-06", "a claim selects a device by one of a list attribute's values", LISTS)
async def test_list_attributes(case):
    drivers = await Drivers.deploy(case)
    for name, lane in (("none", 4), ("p", 3)):
        request = drivers.request("card")
        has_lane = f"{lane} in device.attributes[device.driver].lanes"
        request["exactly"]["selectors"].append({"cel": {"expression": has_lane}})
        await drivers.user(name, request)
    await drivers.is_refused("none")
    await case.ready("p")
    assert await devices_in(case, "p") == ["CARD_1"]


@feature("DR-07", "shares of a device follow its policies, and never exceed it", SHARING)
async def test_capacity(case):
    drivers = await Drivers.deploy(case)

    async def ask(name, **amounts):
        await drivers.user(name, drivers.request("sliced", capacity={"requests": amounts}))

    async def gets(name, memory, percent):
        await case.ready(name)
        share = f"memory={memory} percent={percent} pool={case.node.name}"
        assert (await case.env(name))["SLICED"] == share

    await ask("too-much", memory="61Gi")
    await drivers.is_refused("too-much")
    await ask("default")
    await gets("default", "10Gi", 25)
    await ask("rounded", memory="41Gi", percent="26")
    await gets("rounded", "50Gi", 50)

    await ask("late", memory="30Gi", percent="10")
    await drivers.is_refused("late")
    await case.delete("default")
    await gets("late", "30Gi", 10)


@feature("DR-08", "a card is time-shared or split in halves, and never both", COUNTERS, SHARING)
async def test_partitions(case):
    drivers = await Drivers.deploy(case)
    await together(*(drivers.user(name, drivers.request("half")) for name in ("left", "right")))
    await together(case.ready("left"), case.ready("right"))

    await drivers.user("a", drivers.request("whole"))
    await drivers.is_refused("a")
    await case.delete("left", "right")
    await case.ready("a")
    await case.ready(await drivers.user("b", drivers.request("whole")))

    with case.step("one share is enough to keep the halves away"):
        await case.delete("b")
        await drivers.user("half", drivers.request("half"))
        tried = await case.until("half", lambda now: condition(now, "PodScheduled"), "tried")
        if not is_unbound(tried):
            case.note("this scheduler forgets a shared device's counters, so the driver refused")
            await case.event("half", "FailedPrepareDynamicResources", f"{case.namespace}/a")
        await case.hold("half", lambda now: phase(now) == "Pending", "kept from starting")

    await case.delete("a")
    # A kubelet that has failed to prepare tries again in over a minute, or when the pod changes.
    await case.client.patch(case.url("pods", "half"), {"metadata": {"labels": {"retry": "now"}}})
    await case.ready("half")


@feature(
    "DR-09",
    "a pod that asks for an extended resource gets a device",
    also=[needs.feature(EXTENDED)],
)
async def test_extended_resource(case):
    drivers = await Drivers.deploy(case)
    resource, cards = f"{drivers.name}/card", f'device.attributes["{drivers.name}"].?id.orValue("")'
    await drivers.device_class(
        f"card.{drivers.name}", f'{cards}.startsWith("card")', extendedResourceName=resource
    )

    await case.start(pod("old", container(resources={resource: 2}), container("other")))
    assert await devices_in(case, "old") == ["CARD_0", "CARD_1"]
    assert await devices_in(case, "old", "other") == []

    await case.create(pod("next", container(resources={resource: 1})))
    await drivers.is_refused("next")
    await case.delete("old")
    await case.ready("next")
    assert len(await devices_in(case, "next")) == 1
    await case.delete("next")
    await drivers.claims.until(lambda all: not all, "the claims to go with their pods")
    assert await drivers.calls() == [["prepared", "unprepared"] * 2]


@scenario(
    "DR-10",
    "what the API server drops is reported with its gate, and only what is safe is published",
    needs=[*NEEDS, *map(needs.without, DROPPED)],
    cluster=Shape(off=DROPPED),
)
async def test_dropped_fields(case):
    drivers = await Drivers.deploy(case)
    publisher = await Fabric(drivers).start()
    await drivers.mark("card-0.tainted")

    for gate in (TAINTS, COUNTERS, SHARING, LISTS):
        await case.logged(drivers.pods[0], f"turn on the feature gate {gate}")
    await case.logged(publisher, f"turn on the feature gates {BINDING}")
    safe = {"card-1", "sliced", "whole", "nic-0", "nic-1"}
    await drivers.offered(lambda now: now.keys() == safe, "no tainted card, and no halves")

    await case.ready(await drivers.user("first", drivers.request("whole")))
    wanted = "whole", "half", "card-0", "channel"
    await together(*(drivers.user(device, drivers.request(device)) for device in wanted))
    await together(*map(drivers.is_refused, wanted))
    assert {phase(case.pods.objects[name]) for name in wanted} == {"Pending"}
