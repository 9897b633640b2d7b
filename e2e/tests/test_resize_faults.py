"""Resizes that went wrong in the field, and resizes under a node that is killed."""

import asyncio
import re

from kubeletkit.e2e.harness import (
    condition,
    container,
    container_status,
    needs,
    pod,
    restarts,
    scenario,
    together,
)
from kubeletkit.e2e.suites._resize_cases import MEMORY, Size
from kubeletkit.e2e.suites._resize_checks import (
    IN_PROGRESS,
    NAME,
    PENDING,
    Subject,
    check_status,
    manifest,
    send_patch,
)

MI = 2**20


def hold_memory(mebibytes):
    """A script that keeps that much in a shell variable, where the kernel cannot reclaim it."""
    return f"ballast=$(head -c {mebibytes * MI} /dev/zero | tr '\\0' x); echo holding"


def has(kind, reason):
    return lambda now: (condition(now, kind) or {}).get("reason") == reason


@scenario("RF-1", "a memory request alone completes", parallel=True)
async def test_memory_request_alone(case):
    """kubernetes/kubernetes#125559"""
    subject = await Subject.start(case, {"c1": Size("20m/-", "20Mi/-")})
    await subject.resize({"c1": Size("20m/-", "30Mi/-")})


@scenario("RF-2", "a limit below usage kills nothing", needs=[needs.cgroups], parallel=True)
async def test_one_of_two_below_usage(case):
    """kubernetes/kubernetes#129152"""
    before = {"c1": Size(memory="128Mi"), "c2": Size(memory="128Mi")}
    after = before | {"c1": Size(memory="8Mi")}
    subject = await Subject.start(case, before, hold_memory(16))
    await case.logged(NAME, "holding", "c1")
    await subject.ask(after)

    def refused(now):
        message = (condition(now, IN_PROGRESS) or {})["message"]
        return re.search(r'container "c1" memory limit \(8388608\) below current usage', message)

    now = await case.until(NAME, refused, "refused")
    assert has(IN_PROGRESS, "Error")(now)
    check_status(now, allocated=after, actual=before)
    subject.check_cgroups(now, before)
    assert case.cgroup(now, "c1").oom_kills() == 0
    await subject.resize(before)


@scenario("RF-3", "more memory ends an OOM crash loop", needs=[needs.cgroups], parallel=True)
async def test_raise_the_limit_of_a_crash_loop(case):
    """kubernetes/kubernetes#138760"""
    small, large = ({"c1": Size(memory=size)} for size in ("24Mi", "256Mi"))
    await case.create(manifest(small, hold_memory(48)))

    def crash_looping(now):
        status = container_status(now)
        killed = status["lastState"]["terminated"]["reason"] == "OOMKilled"
        return killed and status["state"]["waiting"]["reason"] == "CrashLoopBackOff"

    await case.until(NAME, crash_looping, "crash-looping")
    await send_patch(case, small, large)
    with case.step("the limits rise and it starts"):
        await case.logged(NAME, "holding")
        now = await case.ready(NAME)
        assert [case.cgroup(now, c).read().memory for c in (None, "c1")] == [256 * MI] * 2


def three(cpu, memory):
    return {
        "side": Size(cpu, memory, MEMORY, kind="sidecar"),
        "c1": Size(cpu, memory),
        "c2": Size("30m", "30Mi"),
    }


@scenario("RK-1", "killed at any moment of a resize", needs=[needs.kill])
async def test_killed_during_resizes(case):
    subject = await Subject.start(case, three("20m", "20Mi"))
    for turn, delay in enumerate([0, 0.003, 0.006, 0.01, 0.015, 0.02, 0.03, 0.05, 0.08, 0.15]):
        layout = three(f"{(21, 40)[turn % 2] + turn}m", f"{(40, 21)[turn % 2] + turn}Mi")

        async def kill(delay=delay):
            await asyncio.sleep(delay)  # Not a wait for anything: it chooses the moment.
            await case.node.restart(kill=True)

        with case.step(f"killed {delay} s after sending"):
            reply, _ = await together(subject.ask(layout), kill())
            await subject.completes(reply, ["side"])


@scenario("RK-2", "killed while stopping a container for a resize", needs=[needs.kill])
async def test_killed_while_stopping(case):
    before, after = three("20m", "20Mi"), three("25m", "25Mi")
    stubborn = manifest(before)
    stubborn["spec"]["terminationGracePeriodSeconds"] = 3
    script = "trap 'echo asked to stop' TERM; while :; do sleep 86400 & wait; done"
    stubborn["spec"]["initContainers"][0]["command"] = ["sh", "-c", script]
    subject = Subject(case, before, await case.start(stubborn))
    reply = await subject.ask(after)
    await case.logged(NAME, "asked to stop", "side")
    await case.node.restart(kill=True)
    await subject.completes(reply, ["side"])


@scenario("RK-3", "killed between allocation and actuation", needs=[needs.kill, needs.cgroups])
async def test_killed_before_actuation(case):
    before, after = ({"c1": Size(memory=size)} for size in ("20Mi", "10Ki"))
    subject = await Subject.start(case, before)
    await subject.ask(after)
    await case.until(NAME, has(IN_PROGRESS, "Error"), "failing")
    await case.node.restart(kill=True)
    await case.hold(NAME, lambda now: condition(now, IN_PROGRESS), "unfinished")
    now = await case.get(NAME)
    check_status(now, allocated=after, actual=before)
    subject.check_cgroups(now, before)
    await subject.resize({"c1": Size(memory="30Mi")})


@scenario("RK-4", "killed while a resize is deferred", needs=[needs.kill, needs.whole_node])
async def test_killed_while_deferred(case):
    before = {"c1": Size("100m", "20Mi")}
    subject = await Subject.start(case, before)
    neighbour = await case.start(pod("neighbour", container(cpu="100m/-")))
    reply = await subject.ask({"c1": Size(str(case.node.allocatable("cpu")), "20Mi")})
    await case.until(NAME, has(PENDING, "Deferred"), "deferred")
    await case.node.restart(kill=True)
    await case.hold(NAME, lambda now: now["status"]["phase"] == "Running", "running")
    now = await case.until(NAME, has(PENDING, "Deferred"), "deferred")
    check_status(now, allocated=before, actual=before)
    assert restarts(await case.ready(neighbour)) == 0
    await case.delete(neighbour)
    await subject.completes(reply)
