"""What the results of probes do to a pod."""

from datetime import timedelta

import pytest

from kubeletkit.core import KubeletKitError
from kubeletkit.node._pods.prober import first_delay

from .harness import condition, container, sidecar, until
from .probing import Commands, is_ready, probe, settled


@pytest.fixture
def commands(node):
    return Commands(node)


@pytest.mark.parametrize(
    ("eager", "delay", "age", "expected"),
    [
        (True, 0, 0, 0),
        (True, 5, 1, 4),
        (True, 5, 100, 0),
        (False, 0, 0, 10),
        (False, 30, 1, 29),
        (False, 5, 100, 10),
    ],
)
def test_the_first_try_waits_for_the_delay_and_unless_eager_a_period(eager, delay, age, expected):
    spec = {"initialDelaySeconds": delay, "periodSeconds": 10}
    assert first_delay(spec, age, eager=eager) == expected


async def test_readiness_changes_only_after_enough_results_in_a_row(node, commands):
    spec = probe("ready", successThreshold=2, failureThreshold=3)
    status = await node.run("p", container(readinessProbe=spec))
    assert condition(status, "Ready")["message"] == "containers with unready status: [main]"
    assert (node.main("p")["started"], node.main("p")["ready"]) == (True, False)

    async def after(*codes):
        await commands.answer("ready", *codes, output=b"busy")
        await commands.asked("ready")
        await settled(node)
        return is_ready(node)

    assert not await after(0, 1, 0)
    assert await after(0)
    assert await after(1, 1, 0, 1, 1)
    assert not await after(1)
    assert await node.event("p", "Unhealthy") == "Readiness probe failed: busy"
    assert node.runtime.started == ["main"]


@pytest.mark.parametrize("policy", ["Always", "OnFailure"])
@pytest.mark.parametrize("kind", ["liveness", "startup"])
async def test_a_failed_probe_restarts_even_a_container_that_exits_well(
    node, commands, kind, policy
):
    spec = {f"{kind}Probe": probe("check", terminationGracePeriodSeconds=1000)}
    await node.run("p", container(**spec), restartPolicy=policy)
    await commands.answer("check", 1)
    await until(lambda: node.main("p")["restartCount"] == 1)
    said = await node.event("p", "Killing")
    assert said == f"Container main failed {kind} probe, will be restarted"
    assert 900 < node.runtime.graces["p", "main"] <= 1000


async def test_a_failed_probe_ends_a_pod_that_never_restarts(node, commands):
    node.runtime.stubborn.add("main")
    await node.run("p", container(livenessProbe=probe("alive")), restartPolicy="Never")
    await commands.answer("alive", 1)
    assert await node.event("p", "Killing") == "Stopping container main"
    node.runtime.exit("p", "main", 137)
    await node.phase("p", "Failed")
    assert node.runtime.started == ["main"]


async def test_a_failed_probe_spares_the_other_containers(node, commands):
    probed = container(livenessProbe=probe("alive"))
    await node.run("p", probed, container("other"), restartPolicy="Never")
    await commands.answer("alive", 1)
    assert await node.event("p", "Killing") == "Container main failed liveness probe"
    await until(lambda: "terminated" in node.main("p")["state"])
    assert (node.runtime.running("p"), node.status("p")["phase"]) == ({"other"}, "Running")


async def test_kills_back_off_from_the_third_unless_the_run_outlasted_the_wait(node, commands):
    await node.run("p", container(livenessProbe=probe("alive")))
    await commands.answer("alive", 1, 1)
    await until(lambda: node.main("p")["restartCount"] == 2)

    node.runtime.stubborn.add("main")
    await commands.answer("alive", 1)
    await until(lambda: len(node.runtime.stopped) == 3)
    node.runtime.exit("p", "main", 137, lasted=timedelta(seconds=11))
    await until(lambda: node.main("p")["restartCount"] == 3)

    node.runtime.stubborn.clear()
    await commands.answer("alive", 1)
    assert (await node.waiting("p", "CrashLoopBackOff")).startswith("back-off 20s")


async def test_the_other_probes_wait_for_the_startup_probe_after_each_start(node, commands):
    probes = {f"{kind}Probe": probe(kind) for kind in ("startup", "readiness", "liveness")}
    await node.run("p", container(**probes))
    for restarts in (0, 1):
        await commands.asked("startup")
        await until(lambda: node.main("p")["restartCount"] == restarts)  # noqa: B023
        assert (node.main("p")["started"], node.main("p")["ready"]) == (False, False)
        assert commands.hanging["readiness"] == commands.hanging["liveness"] == []
        await commands.answer("startup", 0)
        await commands.answer("readiness", 0)
        await until(lambda: is_ready(node))
        await commands.answer("liveness", 0, 1)


async def test_later_containers_wait_for_a_sidecar_to_start_but_not_to_be_ready(node, commands):
    proxy = sidecar("proxy") | {"startupProbe": probe("up"), "readinessProbe": probe("ready")}
    node.create("p", initContainers=[proxy])
    await commands.answer("up", 1)
    assert await node.event("p", "Killing") == "Init container proxy failed startup probe"
    await commands.asked("up")
    await settled(node)
    assert node.runtime.started == ["proxy", "proxy"]
    assert condition(node.status("p"), "Initialized")["status"] == "False"
    await commands.answer("up", 0)
    status = await node.phase("p", "Running")
    assert condition(status, "Ready")["message"] == "containers with unready status: [proxy]"


async def test_a_probe_that_hangs_fails_at_its_time_out_and_is_ended(node, commands):
    spec = probe("hang", timeoutSeconds=1, periodSeconds=0.01)
    await node.run("p", container(livenessProbe=spec), restartPolicy="Never")
    said = await node.event("p", "Unhealthy")
    assert said == 'Liveness probe failed: command timed out: "hang" timed out after 1s'
    assert not commands.hanging["hang"]


async def test_a_probe_that_hangs_holds_up_neither_a_deletion_nor_another_pod(node, commands):
    await node.run("p", container(readinessProbe=probe("hang", timeoutSeconds=3600)))
    await commands.asked("hang")
    await node.run("other")
    node.delete("p")
    await node.gone("p")
    await until(lambda: not commands.hanging["hang"])


async def test_a_probe_that_cannot_be_run_counts_neither_way(node, commands):
    await node.run("p", container(livenessProbe=probe("absent")))
    (await commands.asked("absent")).set_exception(KubeletKitError("no such file"))
    said = await node.event("p", "Unhealthy")
    assert said == "Liveness probe errored and resulted in unknown state: no such file"
    await commands.asked("absent")
    assert node.runtime.stopped == []


async def test_a_command_is_expanded_with_the_variables_that_the_spec_spells_out(node, commands):
    env = [{"name": "WHAT", "value": "ready"}]
    await node.run("p", container(env=env, readinessProbe=probe("is-$(WHAT)")))
    await commands.answer("is-ready", 0)
    await until(lambda: is_ready(node))


async def test_a_terminating_pod_is_probed_for_readiness_alone(node, commands):
    node.runtime.stubborn.add("main")
    await node.run("p", container(readinessProbe=probe("ready"), livenessProbe=probe("alive")))
    await commands.answer("ready", 0)
    await commands.asked("alive")
    await until(lambda: is_ready(node))
    node.delete("p")
    await until(lambda: node.runtime.stopped and not commands.hanging["alive"])
    await commands.answer("ready", 1)
    await until(lambda: not is_ready(node))
    assert "running" in node.main("p")["state"]


@pytest.mark.parametrize("code", [0, 1])
async def test_a_restart_of_the_node_changes_no_readiness_and_probing_goes_on(node, commands, code):
    probes = {"startupProbe": probe("up"), "readinessProbe": probe("ready")}
    await node.run("p", container(**probes))
    await commands.answer("up", 0)
    await commands.answer("ready", code)
    await commands.asked("ready")
    await settled(node)
    await node.stop()
    seen = len(node.api.versions("pods", "p")) - 1
    await node.start()
    await commands.asked("ready")
    await settled(node)
    statuses = [pod["status"] for pod in node.api.versions("pods", "p")[seen:]]
    assert {condition(status, "Ready")["status"] for status in statuses} == {str(code == 0)}
    await commands.answer("ready", 1 - code)
    await until(lambda: is_ready(node) == (code == 1))
    assert node.runtime.executed.count(("main", ["up"])) == 1


async def test_a_restarted_node_is_in_no_hurry_to_probe_a_ready_container(node, commands):
    """A plugin's probe fails until it has registered again."""
    slow, fast = probe("ready", periodSeconds=3600), probe("alive")
    await node.run("p", container(readinessProbe=slow, livenessProbe=fast))
    await commands.answer("ready", 0)
    await until(lambda: is_ready(node))
    await node.stop()
    await node.start()
    await commands.answer("alive", 0, 0)
    assert node.runtime.executed.count(("main", ["ready"])) == 1


async def test_a_sidecar_that_had_not_started_is_still_awaited_after_a_restart(node, commands):
    node.create("p", initContainers=[sidecar("proxy") | {"startupProbe": probe("up")}])
    await commands.asked("up")
    await node.stop()
    await node.start()
    await commands.asked("up")
    await settled(node)
    assert node.runtime.started == ["proxy"]
    await commands.answer("up", 0)
    await node.phase("p", "Running")


async def test_no_condition_changes_while_a_restarted_node_takes_over_the_sandbox(node):
    before = conditions(await node.run("p"))
    await node.stop()
    node.runtime.failing["run_pod_sandbox"] = OSError("not yet")
    await node.start()
    await settled(node)
    assert conditions(node.status("p")) == before


def conditions(status):
    return {each["type"]: each["status"] for each in status["conditions"]}
