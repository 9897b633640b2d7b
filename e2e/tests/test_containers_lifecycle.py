"""A pod's life on the built-in node, as its user sees it, with the node dying along the way."""

import asyncio
import os
import signal

from kubeletkit.e2e.harness import (
    container,
    container_status,
    eventually,
    needs,
    phase,
    pod,
    restarts,
    scenario,
    sidecar,
    together,
)

SHARED = {"volumeMounts": [{"name": "shared", "mountPath": "/shared"}]}


def shared_with_us(case):
    """A folder, and the volumes of a pod that has it at /shared."""
    folder = case.node.paths.root / case.namespace
    folder.mkdir()
    return folder, [{"name": "shared", "hostPath": {"path": f"/var/lib/kubelet/{folder.name}"}}]


def ended(now, name="main", state="state"):
    return container_status(now, name)[state]["terminated"]


def identity(now, name="main"):
    status = container_status(now, name)
    return status["containerID"], status["restartCount"]


def processes_with(text):
    found = []
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        try:
            with open(f"/proc/{pid}/cmdline", "rb") as file:
                found += [int(pid)] * (text.encode() in file.read())
        except OSError:
            continue
    return found


async def written(file, lines):
    async def look():
        assert file.exists()
        assert file.read_text().split() == lines

    await eventually(look, f"{lines} in {file.name}")


@scenario("CL-1", "init containers run in order, and sidecars stop last", parallel=True)
async def test_order(case):
    folder, volumes = shared_with_us(case)

    def staying(name):
        note = f"echo {name}-stopped >> /shared/log"
        return f"trap '{note}; exit 0' TERM; touch /shared/{name}; sleep 86400 & wait"

    init = [
        container("one", "echo one >> /shared/log", stay=False, **SHARED),
        container("two", "echo two >> /shared/log", stay=False, **SHARED),
        sidecar("a", staying("a"), **SHARED),
        sidecar("b", staying("b"), **SHARED),
    ]
    main = container("main", staying("main"), **SHARED)
    subject = await case.start(pod("p", main, init=init, volumes=volumes, grace=60))
    for name in ("a", "b", "main"):
        await written(folder / name, [])
    await case.delete(subject)
    await written(folder / "log", ["one", "two", "main-stopped", "b-stopped", "a-stopped"])
    await case.event(subject, "Started", "Started container main")
    await case.event(subject, "Killing", "Stopping container a")
    assert not (case.node.paths.root / "pods" / subject["metadata"]["uid"]).exists()


@scenario("CL-2", "a pod's phase follows its containers, not its sidecars", parallel=True)
async def test_outcomes(case):
    async def outcome(name, main, restart="Never", **spec):
        return await case.finished(await case.create(pod(name, main, restart=restart, **spec)))

    done = await outcome("job", container(stay=False), init=[sidecar("helper")])
    assert (phase(done), ended(done)["reason"]) == ("Succeeded", "Completed")

    done = await outcome("failed", container(script="printf why > /dev/termination-log; exit 3"))
    assert (phase(done), ended(done)["exitCode"], ended(done)["message"]) == ("Failed", 3, "why")

    policy = {"terminationMessagePolicy": "FallbackToLogsOnError"}
    done = await outcome("logged", container(script="echo last words; exit 1", **policy))
    assert ended(done)["message"] == "last words\n"

    done = await outcome("early", container(), init=[container("setup", "exit 2")])
    assert (phase(done), ended(done, "setup")["exitCode"]) == ("Failed", 2)
    assert "waiting" in container_status(done, "main")["state"]

    done = await outcome("typo", container(command=["no-such-program"]))
    assert (ended(done)["reason"], ended(done)["exitCode"]) == ("StartError", 128)
    assert "no-such-program" in ended(done)["message"]

    second_try = container(script="mkdir /shared/tried && exit 1; true", stay=False, **SHARED)
    volumes = [{"name": "shared", "emptyDir": {}}]
    done = await outcome("again", second_try, restart="OnFailure", volumes=volumes)
    assert (phase(done), restarts(done, "main")) == ("Succeeded", 1)


@scenario("CL-3", "a crashing container backs off, and its last log is kept", parallel=True)
async def test_back_off(case):
    main = container(script="echo x >> /shared/runs; wc -l < /shared/runs; exit 1", **SHARED)
    subject = await case.create(pod("p", main, volumes=[{"name": "shared", "emptyDir": {}}]))

    def backing_off(seconds):
        def check(now):
            waiting = container_status(now, "main")["state"]["waiting"]
            return waiting["reason"] == "CrashLoopBackOff" and f" {seconds}s " in waiting["message"]

        return check

    now = await case.until(subject, backing_off(10), "backing off")
    assert (restarts(now, "main"), ended(now, state="lastState")["exitCode"]) == (1, 1)
    await case.event(subject, "BackOff")
    now = await case.until(subject, backing_off(20), "backing off for longer")
    assert restarts(now, "main") == 2
    assert await case.logs(subject, previous=True) == "3\n"


@scenario("CL-4", "a container that ignores SIGTERM is killed, sooner if asked", parallel=True)
async def test_grace(case):
    deaf = container(script="trap 'echo asked' TERM; echo up; while :; do sleep 1; done")
    subject = await case.start(pod("p", deaf, grace=3600))
    await case.logged(subject, "up")
    await case.delete(subject, wait=False)
    await case.logged(subject, "asked")
    assert phase(await case.get(subject)) == "Running"
    await case.delete(subject, grace=1)
    assert not processes_with(identity(subject)[0].rpartition("/")[2])


async def survives(case, **how):
    folder, volumes = shared_with_us(case)
    script = "until [ -e /shared/go ]; do sleep 0.1; done; echo meanwhile; exit 7"
    job = await case.start(
        pod("job", container(script=script, **SHARED), restart="Never", volumes=volumes)
    )
    staying = await case.start(
        pod(
            "staying",
            container("a"),
            container("b", "echo x >> /shared/b", **SHARED),
            volumes=volumes,
            shareProcessNamespace=True,
            automountServiceAccountToken=True,
        )
    )
    namespaces = ("readlink", "/proc/self/ns/net", "/proc/self/ns/pid")
    before = await case.exec(staying, *namespaces)

    async def end_the_job():
        (folder / "go").touch()

        async def gone():
            assert not processes_with(identity(job)[0].rpartition("/")[2])

        await eventually(gone, "the job to end")

    await case.node.restart(while_stopped=end_the_job, **how)
    assert ended(await case.finished(job))["exitCode"] == 7
    assert await case.logs(job) == "meanwhile\n"

    await case.exec(
        staying, "sh", "-c", "kill $(grep -l 'shared/[b]' /proc/*/cmdline | cut -d/ -f3)"
    )
    now = await case.until(staying, lambda now: restarts(now, "b") == 1, "restarting b")
    await written(folder / "b", ["x", "x"])
    assert identity(now, "a") == identity(staying, "a")
    assert await case.exec(now, *namespaces, container="b") == before
    relayed = "import os, socket as s; s.socket().connect(('127.0.0.1', int(os.environ[{!r}])))"
    await case.exec(now, "python3", "-c", relayed.format("KUBERNETES_SERVICE_PORT"))


@scenario("CL-5", "a restarted node adopts its containers", needs=[needs.kill])
async def test_restart(case):
    await survives(case)


@scenario("CL-6", "a killed node adopts its containers", needs=[needs.kill])
async def test_kill(case):
    await survives(case, kill=True)


@scenario("CL-7", "killed amid many starts, a node runs each container once", needs=[needs.kill])
async def test_kill_while_starting(case):
    folder, volumes = shared_with_us(case)
    names = [f"p{number}" for number in range(16)]
    manifests = [
        pod(name, container(script=f"echo x >> /shared/{name}", **SHARED), volumes=volumes)
        for name in names
    ]
    bundles = f"/proc/{case.node.target.cluster.pid('node')}/root/run/kubeletkit/containers"
    async with asyncio.TaskGroup() as group:
        group.create_task(together(*map(case.create, manifests)))
        async with asyncio.timeout(60):
            while len(os.listdir(bundles)) < 6:
                await asyncio.sleep(0.002)
        await case.node.restart(kill=True)
    for name in names:
        assert restarts(await case.ready(name), "main") == 0
        await written(folder / name, ["x"])
    running = [pid for name in names for pid in processes_with(f"echo x >> /shared/{name}\n")]
    assert len(running) == len(names)
    await case.delete(*names)
    assert (
        os.listdir(f"/proc/{case.node.target.cluster.pid('node')}/root/run/kubeletkit/containers")
        == []
    )
    assert not processes_with(case.namespace)


@scenario("CL-8", "after a reboot a pod starts again, with its emptyDir", needs=[needs.reboot])
async def test_reboot(case):
    init = [container("setup", "echo setup >> /shared/log", stay=False, **SHARED)]
    main = container(script="echo main >> /shared/log; cat /shared/log", **SHARED)
    volumes = [{"name": "shared", "emptyDir": {}}]
    subject = await case.start(pod("p", main, init=init, volumes=volumes))
    await case.logged(subject, "main")
    await case.node.restart(reboot=True)
    now = await case.until(subject, lambda now: restarts(now, "main") == 1, "restarted")
    assert ended(now, state="lastState")["exitCode"] in (137, 255)
    await case.logged(subject, "setup\nmain\nsetup\nmain\n")
    assert await case.logs(subject, previous=True) == "setup\nmain\n"


@scenario("CL-9", "a container whose monitor is killed is restarted, not lost", parallel=True)
async def test_monitor_killed(case):
    subject = await case.start(pod("p", container(script=f": {case.namespace}")))
    [monitor] = processes_with("--cid=" + identity(subject)[0].rpartition("/")[2])
    [first] = processes_with(f": {case.namespace}\n")
    os.kill(monitor, signal.SIGKILL)
    now = await case.until(subject, lambda now: restarts(now, "main") == 1, "restarted")
    assert ended(now, state="lastState")["reason"] == "Unknown"
    assert first not in processes_with(f": {case.namespace}\n")
