"""The built-in node goes on, and tells the truth, whatever others write to the API."""

import asyncio

from kubeletkit.deviceplugin import Device, DevicePlugin
from kubeletkit.e2e.harness import container, eventually, is_ready, needs, phase, pod, scenario
from kubeletkit.internal.kube import url

ABSURD = "1e2000"


@scenario("NR-1", "a pod with an amount beyond our limit is rejected")
async def test_absurd_pod(case):
    await case.create(pod("absurd", container(memory=ABSURD), nodeName=case.node.name))
    await case.until("absurd", lambda now: phase(now) == "Failed", "rejected")
    assert "is not a quantity" in (await case.get("absurd"))["status"]["message"]
    await case.start(pod("next"))


@scenario("NR-2", "a resize to such an amount is refused with an event, and never observed")
async def test_absurd_resize(case):
    await case.start(pod("p", container(memory="20Mi/30Mi")))
    larger = {"name": "main", "resources": {"limits": {"memory": ABSURD}}}
    patch = {"spec": {"containers": [larger]}}
    await case.client.patch(case.url("pods", "p") + "/resize", patch, "strategic")
    await case.event("p", "ResizeInfeasible")
    await case.start(pod("next"))
    assert (await case.get("p"))["status"]["observedGeneration"] == 1


@scenario("NR-3", "readiness that another writer withdrew comes back")
async def test_readiness_is_repaired(case):
    await case.start(pod("p"))
    patch = {"status": {"conditions": [{"type": "Ready", "status": "False"}]}}
    unready = await case.client.patch(case.url("pods", "p") + "/status", patch, "strategic")
    version = int(unready["metadata"]["resourceVersion"])
    await case.until(
        "p",
        lambda now: int(now["metadata"]["resourceVersion"]) > version and is_ready(now),
        "ready again",
    )


@scenario("NR-5", "the node tells clients its CPU policy")
async def test_configz(case):
    answer = await case.client.get(url("nodes", None, case.node.name, "proxy/configz"))
    assert answer["kubeletconfig"]["cpuManagerPolicy"] == "none"


class SlowToStart(DevicePlugin):
    resource = "example.com/slow"

    def __init__(self):
        self.calls = asyncio.Queue()

    async def devices(self):
        yield [Device("only")]

    async def pre_start(self, devices):
        go_on = asyncio.Event()
        self.calls.put_nowait(go_on)
        await go_on.wait()


@scenario("NR-6", "a pod force-deleted in PreStartContainer never starts", needs=[needs.sockets])
async def test_force_deleted_in_pre_start(case):
    plugin = SlowToStart()
    case.defer(lambda: case.node.forget(plugin.resource))
    await case.enter(plugin.serve(paths=case.node.paths))
    main = container(resources={plugin.resource: 1})
    old = await case.create(pod("old", main))
    old_call = await plugin.calls.get()
    await case.delete("old", grace=0)
    await case.create(pod("new", main))
    new_call = await plugin.calls.get()

    async def old_is_cleared_away():
        assert not (case.node.paths.root / "pods" / old["metadata"]["uid"]).exists()

    old_call.set()
    await eventually(old_is_cleared_away, "the old pod's folder to go")
    new_call.set()
    await case.event("new", "Started")
    started = [e["involvedObject"]["name"] for e in await case.events() if e["reason"] == "Started"]
    assert started == ["new"]
