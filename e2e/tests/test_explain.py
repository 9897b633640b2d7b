"""`kubeletkit explain` beside the real scheduler, and on pods that a node refuses or holds up."""

import asyncio
import itertools
import json
import os
import sys
from collections import Counter
from functools import partial

import pytest
import pytest_asyncio

from kubeletkit.cluster import ClusterOptions, local_cluster
from kubeletkit.deviceplugin import Device as PluginDevice
from kubeletkit.deviceplugin import DevicePlugin
from kubeletkit.dra import Device as DriverDevice
from kubeletkit.dra import Driver
from kubeletkit.e2e.harness import eventually
from kubeletkit.explain import Cause, Snapshot, explain_pod
from kubeletkit.explain.reader import read_claim, read_pod
from kubeletkit.internal.kube import connect, url
from kubeletkit.podresources.remote import read_taint_rules

from .clusters import NODES, helm
from .manual import ROOT
from .worlds import DRA, SELECTORS, SPACE, World, device, random_world

pytestmark = pytest.mark.asyncio(loop_scope="class")

GATES = "AdminAccess ConsumableCapacity DeviceBindingConditions DeviceTaints ExtendedResource"
GATES = {f"DRA{gate}": True for gate in (*GATES.split(), "PartitionableDevices")}
PROGRAMS = os.environ.get("KUBELETKIT_E2E_KUBERNETES_BIN")
SEEDS = range(240)
TAINTED = {"taints": [{"key": "broken", "value": "fan", "effect": "NoSchedule"}]}
SHARED = {"allowMultipleAllocations": True}
NODE, IMAGE = "kubeletkit", "kubeletkit.invalid/host"
REFUSALS = {c for c in Cause if Cause.NO_CLASS.step <= c.step <= Cause.NODE_EXCLUDED.step}

PENDING = {}


def pending(cause, *words, nodes=1):
    """Declares a world whose pod stays pending, and what its explanation must say."""

    def declare(build):
        PENDING[build.__name__.replace("_", "-")] = build, nodes, cause, words

    return declare


@pending(Cause.NO_CLASS, "there is no DeviceClass no-clas,", "the classes are: no-class")
def no_class(w):
    w.claim(w.ask(deviceClassName="no-clas"))


@pending(Cause.NO_DRIVER, "no driver publishes a device of class no-driver", "device.driver ==")
def no_driver(w):
    w.claim(w.ask())


@pending(Cause.INCOMPLETE_POOL, "has 1 of its 2 ResourceSlices")
def incomplete(w):
    w.publish(device("a"), slices=2)
    w.claim(w.ask(allocationMode="All"))


@pending(Cause.INVALID_POOL, "lists a 2 times")
def invalid(w):
    w.publish(device("a"), slices=2)
    w.publish(device("a"), slices=2)
    w.claim(w.ask())


@pending(Cause.NO_MATCH, "none of the 3 devices", '/model is "a100" (2 devices), "l4" (1 device)')
def no_match(w):
    w.publish(device("a", model="a100"), device("b", model="a100"), device("c", model="l4"))
    w.claim(w.ask('$a.model == "A100"'))


@pending(Cause.SELECTOR_ERROR, "no such key: modle", "the devices have typo.example.com/model")
def typo(w):
    w.publish(device("a", model="a100"))
    w.claim(w.ask('$a.modle == "a100"'))


@pending(Cause.TOO_FEW, "needs 2 devices", "1 of 1 available, 2 needed", nodes=2)
def spread(w):
    w.publish(device("a"))
    w.publish(device("a"), node=1)
    w.claim(w.ask(count=2))


@pending(Cause.TOO_FEW, "compete", "two-claims-claim-0", "two-claims-claim-1")
def two_claims(w):
    w.publish(device("a"))
    w.claim(w.ask())
    w.claim(w.ask())


@pending(Cause.TAINT, "a has the taint broken=fan:NoSchedule", "b has the taint drain:NoSchedule")
def taints(w):
    w.taint_rule(w.publish(device("a", fields=TAINTED), device("b")), "b")
    w.claim(w.ask(tolerations=[{"key": "broken", "value": "pump"}]))


@pending(
    Cause.IN_USE, "a is held by claim default/in-use-holder", "alternative r0/s0: no device matches"
)
def in_use(w):
    w.hold(w.publish(device("a", model="l4")), "a")
    w.claim([w.ask('$a.model == "h100"'), w.ask()])


@pending(Cause.COUNTER, "needs 8Gi of the counter card/memory", "6Gi of 8Gi left beside claim")
def counter(w):
    parts = device("whole", consumes="8Gi", big=True), device("part", consumes="2Gi", big=False)
    w.hold(w.publish(*parts, counter="8Gi"), "part")
    w.claim(w.ask("$a.big"))


@pending(Cause.CAPACITY, "give 6G of speed", "4G of 10G left beside claim default/capacity-")
def capacity(w):
    w.hold(w.publish(device("link", {"speed": "10G"}, fields=SHARED)), "link", {"speed": "6G"})
    w.claim(w.ask(capacity={"requests": {"speed": "6G"}}))


@pending(
    Cause.CONSTRAINT, "matchAttribute match.example.com/numa", "numa is 0 (1 device), 1 (1 device)"
)
def match(w):
    w.publish(device("a", numa=0), device("b", numa=1))
    w.claim(w.ask(count=2), constraints=[{"matchAttribute": f"{w.driver}/numa"}])


@pending(Cause.CONSTRAINT, "distinctAttribute", "numa is 0 (1 device)")
def distinct(w):
    w.publish(device("a", fields=SHARED, numa=0))  # 1.34 takes any two devices for distinct.
    w.claim(w.ask(), w.ask(), constraints=[{"distinctAttribute": f"{w.driver}/numa"}])


@pending(Cause.BINDING, "waits for the binding condition Attached", "/a: Attached is not reported")
def binding(w):
    conditions = {"bindingConditions": ["Attached"], "bindingFailureConditions": ["Failed"]}
    w.publish(device("a", fields=conditions))
    w.claim(w.ask())


@pending(Cause.NODE_EXCLUDED, "excluded-0 has the devices, but has the taint team:", nodes=2)
def excluded(w):
    w.publish(device("a"))
    w.node_specs[0]["taints"] = [{"key": "team", "effect": "NoSchedule"}]
    w.claim(w.ask())


@pending(Cause.NO_CLAIM, "there is no ResourceClaim lost")
def no_claim(w):
    w.spec["resourceClaims"].append({"name": "gpu", "resourceClaimName": "lost"})


@pending(Cause.NO_TEMPLATE, "there is no ResourceClaimTemplate lost")
def no_template(w):
    w.spec["resourceClaims"].append({"name": "gpu", "resourceClaimTemplateName": "lost"})


@pending(Cause.IN_USE, "example.com/by-dra needs 2 devices", "a is held by")
def extended(w):
    w.device_class["extendedResourceName"] = "example.com/by-dra"
    w.hold(w.publish(device("a"), device("b")), "a")
    w.limits["example.com/by-dra"] = "2"


@pending(Cause.IN_USE, "1 of 2 free; held by default/plugin-user (1)")
def plugin(w):
    w.allocatable["example.com/gpu"], w.limits["example.com/gpu"] = "2", "1"
    user = w.pod["spec"] | {"nodeName": w.nodes[0]}
    w.add("pods", "plugin-user", user, api="v1")
    w.limits = {"example.com/gpu": "2"}


@pending(Cause.OTHER, "not for want of devices", "Insufficient cpu")
def not_ours(w):
    w.publish(device("a"))
    w.claim(w.ask())
    w.limits["cpu"] = "9"


def verdict(pod):
    """Whether the scheduler found a node for the pod. None until it has judged."""
    if pod["spec"].get("nodeName"):
        return True
    return False if pod.get("status", {}).get("conditions") else None


def agreeing(said):
    """The causes that go with the scheduler's message."""
    if "CEL runtime error" in said:
        return {Cause.SELECTOR_ERROR, Cause.UNKNOWN}
    if "does not exist" in said:
        return {Cause.NO_CLASS}
    return REFUSALS - {Cause.NO_CLASS} | {Cause.UNKNOWN}


async def in_batches(steps):
    steps = iter(steps)

    async def work():
        for step in steps:
            await step

    await asyncio.gather(*(work() for _ in range(8)))


@pytest_asyncio.fixture(scope="class", loop_scope="class")
async def client():
    options = ClusterOptions(node=None, feature_gates=GATES, kubernetes_bin=PROGRAMS)
    async with local_cluster(options) as cluster:
        minor = int(cluster.version.split(".")[1])
        if minor not in (34, 36):
            await cluster.set_feature_gates(GATES | {"DRADeviceTaintRules": True})
        async with connect(cluster.kubeconfig) as client:
            client.minor = minor
            labels = {"resource.kubernetes.io/admin-access": "true"}
            await client.patch(url("namespaces", name=SPACE), {"metadata": {"labels": labels}})
            yield client


async def populate(client, worlds, name):
    """Creates the worlds, and waits until the scheduler has seen every object of theirs.

    Its watches are in order, so it has once it acts on a later object of each kind: it then gives
    a pod the one device of two that a rule does not taint.
    """
    await in_batches(world.create(client) for world in worlds)
    attempts = itertools.count()

    async def probe():
        last = World(f"{name}-{next(attempts)}")
        last.minor = client.minor
        last.taint_rule(last.publish(device("a"), device("b")), "a")
        last.claim(last.ask())
        await last.create(client)
        await client.create(url("pods", SPACE), last.pod)
        path = url("resourceclaims", SPACE, f"{last.name}-claim-0", api=DRA)

        async def allocated():
            return (await client.get(path))["status"]["allocation"]["devices"]["results"]

        assert (await eventually(allocated, "an allocation"))[0]["device"] == "b"

    await eventually(probe, "the scheduler to catch up")


@pytest_asyncio.fixture(scope="class", loop_scope="class")
async def by_hand(client):
    worlds = []
    for name, (build, nodes, _, _) in PENDING.items():
        worlds.append(world := World(name, nodes))
        world.minor = client.minor
        build(world)
    await populate(client, worlds, "after-hand")
    await in_batches(client.create(url("pods", SPACE), world.pod) for world in worlds)


async def snapshots(client):
    """One reading of the cluster, divided by world."""
    paths = {"nodes": url("nodes")}
    kinds = {"classes": "deviceclasses", "slices": "resourceslices", "claims": "resourceclaims"}
    paths |= {key: url(resource, api=DRA) for key, resource in kinds.items()}
    read = {key: await client.list(path) for key, path in paths.items()}
    read["taint_rules"] = await read_taint_rules(client)
    worlds = {}
    for key, objects in read.items():
        for obj in objects:
            world = obj["metadata"].get("labels", {}).get("world")
            worlds.setdefault(world, {each: [] for each in read})[key].append(obj)
    return {name: Snapshot(client.minor, **parts) for name, parts in worlds.items()}


class TestScheduler:
    @pytest.mark.parametrize("name", PENDING)
    async def test_it_names_the_cause(self, client, by_hand, name):
        _, _, cause, words = PENDING[name]

        async def explained():
            pod = await client.get(url("pods", SPACE, name))
            # The scheduler says nothing of a pod that it has not queued, or waits to bind.
            silent = cause in (Cause.NO_CLAIM, Cause.NO_TEMPLATE, Cause.BINDING)
            assert verdict(pod) is False or (silent and verdict(pod) is None)
            found = await read_pod(client, SPACE, name)
            assert found.finding.cause is cause, str(found)
            return found

        found = await eventually(explained, f"the cause {cause}")
        assert [word for word in words if word not in str(found)] == []
        assert len(str(found).splitlines()) <= 8
        if cause not in (Cause.NO_CLAIM, Cause.NO_TEMPLATE) and name not in ("extended", "plugin"):
            assert (await read_claim(client, SPACE, f"{name}-claim-0")).finding.cause is cause

    async def test_it_never_contradicts_the_scheduler(self, client):
        worlds = [random_world(seed, client.minor) for seed in SEEDS]
        for number, selector in enumerate(SELECTORS):  # Here nothing else can hide a wrong value.
            worlds.append(world := World(f"s{number}"))
            traits = {"model": "a100", "numa": 0, "index": 2, "firmware": "1.2.0"}
            world.publish(device("a", {"memory": "80Gi"}, **traits))
            world.claim(world.ask(selector))
        await populate(client, worlds, "after-random")
        before = await snapshots(client)
        foretold = {w.name: explain_pod(w.pod, before[w.name]) for w in worlds}
        await in_batches(client.create(url("pods", SPACE), world.pod) for world in worlds)

        async def judged(name):
            pod = await client.get(url("pods", SPACE, name))
            assert verdict(pod) is not None
            return pod

        pods = {n: await eventually(partial(judged, n), f"a verdict on {n}") for n in foretold}
        after = await snapshots(client)
        tally, causes, wrong = Counter(), Counter(), []
        for name, early in foretold.items():
            placed, cause = verdict(pods[name]), early.finding.cause
            said = pods[name]["status"]["conditions"][0].get("message", "placed it")
            if cause is not Cause.UNKNOWN and placed != (cause is Cause.NONE):
                wrong.append(f"{early}\nbut the scheduler: {said}")
            if not placed:
                late = explain_pod(pods[name], after[name])
                if late.finding.cause not in agreeing(said):
                    wrong.append(f"{late}\nbut the scheduler: {said}")
            if name.startswith("w"):
                tally["allocated" if placed else "refused"] += 1
                tally["not foretold"] += cause is Cause.UNKNOWN
                causes.update([] if placed else [late.finding.cause])
        print(dict(tally), {str(cause): number for cause, number in causes.most_common()})
        assert not wrong, "\n\n".join(wrong)
        assert causes.keys() >= REFUSALS
        # "Cannot tell" contradicts nothing, so it must stay the exception.
        assert causes[Cause.UNKNOWN] < tally["refused"] / 10
        assert tally["not foretold"] < len(SEEDS) / 4


MACHINE = {"version": 1, "sockets": 2, "coresPerSocket": 2, "threadsPerCore": 2, "memory": "8Gi"}
MACHINE["devices"] = [{"name": "gpu", "count": 2, "numaNodes": [1], "resource": "example.com/gpu"}]
ALIGNED = {
    "cpuManagerPolicy": "static",
    "cpuManagerPolicyOptions": {"full-pcpus-only": "true"},
    "reservedSystemCPUs": "2",  # On NUMA node 1.
    "topologyManagerPolicy": "single-numa-node",
}


class Jammed(DevicePlugin):
    resource = "example.com/jammed"

    def devices(self):
        return [PluginDevice("j0")]

    def allocate(self, devices):
        raise RuntimeError("the tray is \x1b[2Jstuck")


class Cold(Driver):
    name = "cold.example.com"

    def devices(self):
        return [DriverDevice("c0")]

    def prepare(self, claim):
        raise RuntimeError("no firmware")


@pytest_asyncio.fixture(scope="class", loop_scope="class", params=NODES)
async def api(request, tmp_path_factory):
    machine = tmp_path_factory.mktemp("machine") / "machine.yaml"
    machine.write_text(json.dumps(MACHINE))
    options = ClusterOptions(
        node=request.param, machine=str(machine), config=ALIGNED, kubernetes_bin=PROGRAMS
    )
    async with local_cluster(options) as cluster, connect(cluster.kubeconfig) as api:
        api.cluster = cluster
        if request.param == "kubelet":
            command = json.dumps([sys.executable, "-m", "kubeletkit.cli"])
            flags = f"--set=image={IMAGE},minReadySeconds=0", f"--set-json=command={command}"
            helm(cluster, "install", "exporter", ROOT / "deploy/chart", *flags)
        await create(api, "holder", {"cpu": 2, "memory": "64Mi", "example.com/gpu": 1})
        await explains(api, "holder", Cause.NONE, "is running")
        yield api


async def create(api, name, limits=None, requests=None, **spec):
    container = {"name": "c", "image": IMAGE, "imagePullPolicy": "Never"}
    container |= {"command": ["sleep", "3600"]}
    container["resources"] = {"limits": limits, "requests": requests}
    spec = {"nodeName": NODE, "containers": [container], "hostNetwork": True} | spec
    await api.create(url("pods", SPACE), {"metadata": {"name": name}, "spec": spec})


async def explains(api, name, cause, *words):
    async def explained():
        found = await read_pod(api, SPACE, name)
        assert found.finding.cause is cause, str(found)
        assert all(word in str(found) for word in words), str(found)

    await eventually(explained, f"the cause {cause}")


class TestNode:
    """Most pods here name their node, as the scheduler would not send them there."""

    async def test_a_pod_that_cannot_be_aligned(self, api):
        await create(api, "split", {"cpu": 2, "memory": "64Mi", "example.com/gpu": 1})
        figures = "rejected: NUMA 0: no example.com/gpu free; NUMA 1: 1 CPU free, 2 needed\n"
        await explains(api, "split", Cause.TOPOLOGY, figures, "held by default/holder (2)")

    async def test_half_a_core(self, api):
        await create(api, "odd", {"cpu": 3, "memory": "64Mi"})
        await explains(api, "odd", Cause.SMT, "asks for 3", "ask for 2 or 4 CPUs")

    async def test_a_node_that_is_full(self, api):
        await create(api, "large", requests={"cpu": 6})
        words = "of 7 cpu free, 6 needed", "default/holder (2)"
        await explains(api, "large", Cause.NODE_FULL, *words)

    async def test_a_plugin_that_fails_and_then_goes(self, api):
        async def offers(number):
            node = await api.get(url("nodes", name=NODE))
            assert node["status"]["allocatable"][Jammed.resource] == number

        async with Jammed().serve(paths=api.cluster.paths):
            await eventually(lambda: offers("1"), "the plugin's device")
            await create(api, "jammed", {Jammed.resource: 1})
            await explains(api, "jammed", Cause.PLUGIN_FAILED, "the tray is", "stuck")
        await eventually(lambda: offers("0"), "no device")
        await create(api, "bound", {Jammed.resource: 1})
        await explains(api, "bound", Cause.PLUGIN_GONE, "rejected", "0 of 1 healthy")
        await create(api, "unbound", {Jammed.resource: 1}, nodeName=None)
        await explains(api, "unbound", Cause.PLUGIN_GONE, "pending", "1 of 1 are unhealthy")

    async def test_a_driver_that_fails_to_prepare(self, api):
        world, cluster = World("cold", nodes=0), api.cluster
        world.claim(world.ask())
        await world.create(api)
        async with Cold().serve(paths=cluster.paths, node_name=NODE, kubeconfig=cluster.kubeconfig):
            await create(api, "cold", nodeName=None, **world.spec)
            await explains(api, "cold", Cause.PREPARE_FAILED, "no firmware", Cold.name)
            found = await read_claim(api, SPACE, "cold-claim-0")
            assert (found.state, found.finding.cause) == ("allocated", Cause.PREPARE_FAILED)

    async def test_a_driver_that_is_gone(self, api):
        world = World("gone", nodes=0)
        world.nodes = [NODE]
        world.publish(device("a"))
        world.claim(world.ask())
        await world.create(api)
        await create(api, "gone", nodeName=None, **world.spec)
        await explains(api, "gone", Cause.DRIVER_GONE, "gone.example.com is not registered")

    async def test_a_resize_without_room(self, api):
        async def resize(cpu):
            change = {"containers": [{"name": "c", "resources": {"requests": {"cpu": cpu}}}]}
            await api.patch(url("pods", SPACE, "web", "resize"), {"spec": change}, "strategic")

        await create(api, "web", requests={"cpu": "100m"})
        await explains(api, "web", Cause.NONE, "is running")
        await resize("6")
        words = "resize to 6 cpu is deferred", "in its way: default/holder (2)"
        await explains(api, "web", Cause.RESIZE_DEFERRED, *words)
        if api.cluster.version < "1.36":  # From then on the API server refuses it.
            await resize("99")
            await explains(api, "web", Cause.RESIZE_INFEASIBLE, "99 cpu", "has 7 in all")
