"""Probes, hooks and ephemeral containers, in real containers on the built-in node."""

from kubeletkit.e2e.harness import container, eventually, is_ready, pod, scenario

PROCESSES = "cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\\0' ' '"


def shell(script):
    return {"exec": {"command": ["sh", "-c", script]}}


def server(**fields):
    return container(command=["python3", "-m", "http.server", "-d", "/tmp", "8080"], **fields)


@scenario("PB-1", "probes reach a server in the pod's own network", parallel=True)
async def test_network(case):
    patient = {"periodSeconds": 1, "timeoutSeconds": 60}
    main = server(
        startupProbe={"tcpSocket": {"port": 8080}, "failureThreshold": 600, **patient},
        readinessProbe={"httpGet": {"port": 8080, "path": "/ready"}, **patient},
    )
    await case.create(pod("p", main, grace=1))
    await case.event("p", "Unhealthy", "Readiness probe failed: HTTP probe failed with statuscode")
    assert not is_ready(await case.get("p"))
    await case.exec("p", "touch", "/tmp/ready")
    await case.ready("p")


@scenario("PB-2", "a probe that hangs is ended with all that it started", parallel=True)
async def test_hanging_probe(case):
    hangs_once = "test -e /tmp/begun || { touch /tmp/begun; sleep 4321 & sleep 4321; true; }"
    probe = shell(hangs_once) | {"periodSeconds": 1}
    await case.start(pod("p", container(readinessProbe=probe)))
    await case.event("p", "Unhealthy", "timed out after 1s")

    async def none_left():
        assert "sleep 4321" not in await case.exec("p", "sh", "-c", PROCESSES)

    await eventually(none_left, "the probe's processes to end")


@scenario("PB-3", "what a postStart hook leaves in the background runs on", parallel=True)
async def test_post_start(case):
    hook = shell("sleep 4321 &")
    await case.start(pod("p", container(lifecycle={"postStart": hook})))
    assert "sleep 4321" in await case.exec("p", "sh", "-c", PROCESSES)


@scenario("PB-4", "an ephemeral container sees the processes of its target", parallel=True)
async def test_ephemeral_container(case):
    target = await case.start(pod("p", container(command=["sleep", "4321"]), grace=1))
    debug = container("debug", PROCESSES, stay=False, targetContainerName="main")
    debug |= {key: target["spec"]["containers"][0][key] for key in ("image", "imagePullPolicy")}
    patch = {"spec": {"ephemeralContainers": [debug]}}
    await case.client.patch(case.url("pods", "p", "ephemeralcontainers"), patch, "strategic")

    def ended(now):
        statuses = now["status"].get("ephemeralContainerStatuses", ())
        return any("terminated" in each["state"] for each in statuses)

    assert is_ready(await case.until("p", ended, "debugged"))
    assert "sleep 4321" in await case.logs("p", "debug")
