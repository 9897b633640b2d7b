"""`kubeletkit resize` and the library's client against a real node."""

import asyncio
import json
import sys

from kubeletkit import resize
from kubeletkit.e2e.harness import container, container_status, needs, pod, restarts, scenario

RESTART_ON_MEMORY = [{"resourceName": "memory", "restartPolicy": "RestartContainer"}]


async def launch(case, *arguments):
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-c", "from kubeletkit.cli import main; main()", "resize", "web"),
        *("--kubeconfig", case.node.target.kubeconfig, "-n", case.namespace, *arguments),
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )


async def call(case, *arguments):
    process = await launch(case, *arguments, "-o", "json")
    out, err = await process.communicate()
    assert out, err
    return process.returncode, json.loads(out)


def client_of(case):
    return resize.AsyncClient(kubeconfig=case.node.target.kubeconfig)


def web(**options):
    return pod("web", container("app", cpu="100m", memory="64Mi", **options), grace=1)


@scenario("RZ-1", "the command resizes and shows four views", needs=[needs.cgroups], parallel=True)
async def test_resize_and_show(case):
    await case.start(web(resizePolicy=RESTART_ON_MEMORY))
    status, report = await call(case, "--cpu", "0.2", "--memory", "96Mi")
    assert (status, report["outcome"], report["changes"][0]["restart"]) == (0, "done", True)
    await case.until("web", lambda now: restarts(now) == 1, "restarted")
    await case.ready("web")
    _, (cpu, memory) = await call(case, "--cgroups")
    assert (cpu["desired"], cpu["actual"]) == ("200m/200m", "200m/200m")
    assert cpu["allocated"] in ("200m/200m", "200m/?")
    assert (cpu["cgroup"].split(",")[1], memory["cgroup"]) == ("quota=20000", "max=96Mi")


@scenario("RZ-2", "a dry run foretells the node's very words", needs=[needs.whole_node])
async def test_dry_run_and_deferral(case):
    await case.start(web())
    await case.start(pod("neighbour", container(cpu="100m/-"), grace=1))
    everything = str(case.node.allocatable("cpu"))
    for cpu, outcome in (("999", "infeasible"), (everything, "deferred")):
        dry, real = [await call(case, "--cpu", cpu, *flag) for flag in (["--dry-run"], [])]
        assert (dry[0], real[0]) == (1, 1)
        assert dry[1]["outcome"] == real[1]["outcome"] == outcome
        assert dry[1]["message"] == real[1]["message"]

    waiting = await launch(case, "--cpu", everything, "--keep-waiting")
    try:
        assert (await waiting.stderr.readline()).startswith(b"deferred: Node didn't have enough")
    finally:
        await case.delete("neighbour")
        out, _ = await waiting.communicate()
    assert (waiting.returncode, out) == (0, b"pod/web done\n")


@scenario("RZ-3", "preconditions hold, and a wait ends with its pod", parallel=True)
async def test_preconditions_and_endings(case):
    first = await case.start(web())
    desired = resize.resized(first, cpu="50m")
    async with client_of(case) as client:

        async def refusal(**options):
            try:
                await client.apply(first, desired, **options)
            except resize.ApiError as error:
                return error.status
            return None

        earlier = await client.apply(first, resize.resized(first, cpu="999"))
        for method in ("patch", "replace"):
            stale = first["metadata"]["resourceVersion"]
            assert await refusal(method=method, resource_version=stale) == 409

        later = await client.apply(earlier, desired, method="replace")
        assert await client.wait(later)
        assert (await client.wait(earlier)).outcome == "superseded"

        await case.delete(first)
        await case.start(web())
        assert (await client.wait(later)).outcome == "gone"
        for method in ("patch", "replace"):
            assert await refusal(method=method) in (409, 422), f"{method} resized its namesake"


@scenario("RZ-4", "a crash-looping pod gets a true verdict", parallel=True)
async def test_crash_loop(case):
    await case.create(web(script="exit 1"))
    await case.until(
        "web",
        lambda now: restarts(now) and "running" not in container_status(now)["state"],
        "crash-looping",
    )
    for cpu, outcome in (("999", "infeasible"), ("200m", "done")):
        _, report = await call(case, "--cpu", cpu, "--timeout", "2m")
        assert report["outcome"] == outcome
    # It runs for a moment at each restart, and a verdict may fall into that moment.
    stopped = await case.until(
        "web", lambda now: "running" not in container_status(now)["state"], "down again"
    )
    assert "app is not running" in resize.verdict(stopped, report["generation"]).message
    assert container_status(await case.get("web"))["allocatedResources"]["cpu"] == "200m"
