"""Plugins written on our library survive rollouts, restarts and faults, on any kubelet."""

import shlex
from dataclasses import dataclass

from kubeletkit.e2e.harness import (
    Case,
    container,
    container_status,
    is_ready,
    needs,
    phase,
    pod,
    python_pod,
    restarts,
    scenario,
    scenarios,
)
from kubeletkit.e2e.suites._device_plugins import SAMPLE, borrow
from kubeletkit.internal.model import Json

RESOURCE = "example.com/widget"
WIDGETS = "kubeletkit.e2e.programs.widget_plugin"
REGISTERED = f"{RESOURCE}: registered"
IDS_OVER_4_MIB = "60000"


@dataclass(frozen=True)
class Rollout:
    id: str
    stops: str
    signal: str
    registration: str = "direct"

    @property
    def title(self) -> str:
        way = " (plugin watcher)" if self.registration == "watcher" else ""
        return f"the {self.stops} instance ends on {self.signal} and the resource stays{way}"


@scenarios(
    [
        Rollout("DH-1", "old", "SIGTERM"),
        Rollout("DH-2", "old", "SIGKILL"),
        Rollout("DH-3", "new", "SIGTERM"),
        Rollout("DH-4", "new", "SIGKILL"),
        Rollout("DH-5", "old", "SIGTERM", "watcher"),
        Rollout("DH-6", "new", "SIGKILL", "watcher"),
    ],
    needs=[needs.restart],
)
async def test_rollout_heals(case: Case, rollout: Rollout) -> None:
    survivor = "new" if rollout.stops == "old" else "old"
    borrow(case, RESOURCE)
    for instance in ("old", "new"):
        manifest = plugin(instance, rollout.registration)
        killed = instance == rollout.stops and rollout.signal == "SIGKILL"
        await start_plugin(case, killed_on_deletion(manifest) if killed else manifest)
    await start_workload(case, "before", served_by="new")

    with case.step(f"the {rollout.stops} instance ends"):
        await case.delete(rollout.stops)
        await start_workload(case, "after", served_by=survivor)
        await case.node.offers(RESOURCE, 2)
    with case.step("nothing registers in the steady state"):
        log = await case.logs(survivor)
        await case.node.keeps_offering(RESOURCE, 2)
        assert await case.logs(survivor) == log


@dataclass(frozen=True)
class Registration:
    id: str
    title: str
    way: str


@scenarios(
    [
        Registration("DK-1", "a plugin calls Register, and again after a restart", "direct"),
        Registration("DK-2", "the watcher finds a plugin, and again after a restart", "watcher"),
    ],
    needs=[needs.restart],
)
async def test_kubelet_restart(case: Case, registration: Registration) -> None:
    borrow(case, RESOURCE)
    await start_plugin(case, plugin("plugin", registration.way))
    first = await start_workload(case, "before", served_by="plugin")
    before = container_status(await case.get("before"))["containerID"]

    with case.step("the kubelet restarts"):
        await case.node.restart()
        await case.logged("plugin", REGISTERED, times=2)
        await case.node.offers(RESOURCE, 2)
    second = await start_workload(case, "after", served_by="plugin")
    assert second != first
    assert container_status(await case.ready("before"))["containerID"] == before
    assert restarts(await case.get("plugin")) == 0


@scenario("DK-3", "a pod admitted before its plugin after a reboot fails", needs=[needs.reboot])
async def test_reboot(case: Case) -> None:
    borrow(case, RESOURCE)
    await start_plugin(case, plugin("plugin", restart="Always"))
    await start_workload(case, "before", served_by="plugin")

    with case.step("the node reboots"):
        await case.node.restart(reboot=True)
        failed = await case.until("before", lambda now: phase(now) == "Failed", "Failed")
        assert failed["status"]["reason"] == "UnexpectedAdmissionError"
        assert failed["status"]["message"] == (
            "Pod was rejected: Allocate failed due to no healthy devices present; "
            f"cannot allocate unhealthy devices {RESOURCE}, which is unexpected"
        )
    with case.step("the plugin comes back"):
        await case.until("plugin", lambda now: restarts(now) and is_ready(now), "restarted")
        await case.node.offers(RESOURCE, 2)
    await start_workload(case, "after", served_by="plugin")


@scenario("DF-1", "a device fails, then recovers with no restart", needs=[needs.restart])
async def test_device_recovers(case: Case) -> None:
    borrow(case, RESOURCE)
    await start_plugin(case, plugin("plugin"))

    with case.step("w0 fails"):
        await case.exec("plugin", "sh", "-c", "kill -USR1 1")
        await case.node.offers(RESOURCE, 2, allocatable=1)
    assert await start_workload(case, "first", served_by="plugin") == "w1"
    with case.step("w0 recovers"):
        await case.exec("plugin", "sh", "-c", "kill -USR1 1")
        await case.node.offers(RESOURCE, 2)
    assert await start_workload(case, "second", served_by="plugin") == "w0"
    assert restarts(await case.get("plugin")) == 0


@scenario("DF-2", "the library refuses a list over 4 MiB, and names the limit")
async def test_library_refuses_a_long_list(case: Case) -> None:
    await case.create(python_pod("plugin", WIDGETS, "example.com/many", "--count", IDS_OVER_4_MIB))
    assert phase(await case.finished("plugin")) == "Failed"
    log = await case.logs("plugin")
    assert "4 MiB" in log
    assert "Traceback" not in log
    assert case.node.capacity("example.com/many") == 0


@scenario("DF-3", "the node drops a stream whose list is over 4 MiB")
async def test_node_drops_a_long_list(case: Case) -> None:
    await case.start(python_pod("plugin", SAMPLE, "example.com/many", "--count", IDS_OVER_4_MIB))
    assert "Register succeeded" in await case.logged("plugin", "Register ")
    await case.logged("plugin", "ListAndWatch closed")
    await case.node.keeps_offering("example.com/many", 0)


def plugin(name: str, registration: str = "direct", restart: str = "Never") -> Json:
    arguments = RESOURCE, "w0", "w1", "--registration", registration
    return python_pod(name, WIDGETS, *arguments, restart=restart)


def killed_on_deletion(manifest: Json) -> Json:
    """Put a shell in front. When that process 1 exits, the kernel sends the plugin SIGKILL."""
    main = manifest["spec"]["containers"][0]
    main["command"] = container(script=f"{shlex.join(main['command'])} &")["command"]
    return manifest


async def start_plugin(case: Case, manifest: Json) -> None:
    with case.step(f"{manifest['metadata']['name']} starts"):
        await case.logged(await case.start(manifest), REGISTERED)
        await case.node.offers(RESOURCE, 2)


async def start_workload(case: Case, name: str, *, served_by: str) -> str:
    """Start a pod that asks for one widget, and return the ID that it got."""
    with case.step(f"pod {name} starts"):
        await case.start(pod(name, container(resources={RESOURCE: 1})))
        env = await case.env(name)
        assert env["SERVED_BY"] == served_by
        await case.exec(name, "test", "-c", f"/dev/widget-{env['WIDGETS']}")
        return env["WIDGETS"]
