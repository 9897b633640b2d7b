"""`kubeletkit resize` and the library's client against a real node."""

import asyncio
import json
import signal
import sys

from kubeletkit import resize
from kubeletkit.e2e.harness import container, container_status, needs, pod, restarts, scenario

RESTART_ON_MEMORY = [{"resourceName": "memory", "restartPolicy": "RestartContainer"}]


async def launch(case, *arguments, target="web"):
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-c", "from kubeletkit.cli import main; main()", "resize", target),
        *("--kubeconfig", case.node.target.kubeconfig, "-n", case.namespace, *arguments),
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )


async def call(case, *arguments, target="web"):
    process = await launch(case, *arguments, "-o", "json", target=target)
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


async def deployment(case, replicas):
    """Returns its pods' names, once they run."""
    members = (container(name, cpu="10m", memory="32Mi") for name in ("app", "log"))
    template = case.placed(pod("web", *members, grace=1, labels={"app": "web"}))
    spec = {
        "replicas": replicas,
        "selector": {"matchExpressions": [{"key": "app", "operator": "In", "values": ["web"]}]},
        "template": {"metadata": {"labels": {"app": "web"}}, "spec": template["spec"]},
    }
    await case.apply(
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}, "spec": spec}
    )
    names = await case.pods.until(lambda pods: len(pods) == replicas and list(pods), "the pods")
    for name in names:
        await case.ready(name)
    return names


def cpus(holder):
    return [member["resources"]["limits"]["cpu"] for member in holder["spec"]["containers"]]


@scenario("RZ-5", "a Deployment's own pods are resized, and not its template", parallel=True)
async def test_deployment(case):
    names = await deployment(case, 3)
    await case.start(pod("stray", container("app", cpu="10m"), grace=1, labels={"app": "web"}))
    amounts = "-c", "app", "--cpu", "30m", "-c", "log", "--cpu", "20m"
    process = await launch(case, *amounts, "--parallel", "2", target="deploy/web")
    out, err = await process.communicate()
    assert (process.returncode, out.splitlines()[-1]) == (0, b"deployment/web 3 pods: 3 done")
    assert b"template is unchanged" in err
    for name in names:
        now = await case.get(name)
        running = [container_status(now, each)["resources"] for each in ("app", "log")]
        assert [each["limits"]["cpu"] for each in running] == ["30m", "20m"]
    assert cpus(await case.get("stray")) == ["10m"]
    stored = await case.client.get(case.url("deployments", "web", api="apps/v1"))
    assert cpus(stored["spec"]["template"]) == ["10m", "10m"]


@scenario(
    "RZ-6", "what does not complete is reverted, after a signal too", needs=[needs.whole_node]
)
async def test_revert(case):
    names = await deployment(case, 2)
    most = f"{int(case.node.allocatable('cpu') * 600)}m"  # There is room for one such pod.
    flags = "-c", "app", "--cpu", most, "--parallel", "1", "--revert-on-failure"
    for more in (["--dry-run"], []):
        status, report = await call(case, *flags, *more, target="deploy/web")
        first, second = report["pods"]
        assert (status, first["outcome"], second["outcome"]) == (1, "done", "deferred")
    assert second["revert"] == {"outcome": "done", "message": "", "restored": True}
    assert second["pod"] in names
    assert cpus(await case.get(second["pod"])) == ["10m", "10m"]

    last = (await case.get(second["pod"]))["metadata"]["generation"]
    process = await launch(case, *flags, "--keep-waiting", target=second["pod"])
    try:
        await case.until(second["pod"], lambda now: now["metadata"]["generation"] > last, "resized")
    finally:
        process.terminate()
        out, _ = await process.communicate()
    assert process.returncode == 128 + signal.SIGTERM
    assert b"interrupted; reverted in the spec" in out
    assert cpus(await case.get(second["pod"])) == ["10m", "10m"]
