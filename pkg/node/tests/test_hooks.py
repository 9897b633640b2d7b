"""`postStart` and `preStop`."""

import pytest

from .harness import container, sidecar, until
from .probing import Commands, is_ready, probe, run, settled


@pytest.fixture
def commands(node):
    return Commands(node)


def hooked(name="main", **hooks):
    return container(name, lifecycle={when: run(command) for when, command in hooks.items()})


async def test_a_container_and_those_after_it_wait_for_its_post_start_hook(node, commands):
    node.create("p", hooked(postStart="hook"), container("next"))
    await commands.asked("hook")
    await settled(node)
    assert node.status("p")["phase"] == "Pending"
    assert node.main("p")["state"] == {"waiting": {"reason": "ContainerCreating"}}
    assert node.runtime.started == ["main"]
    await commands.answer("hook", 0)
    await until(lambda: is_ready(node))


async def test_a_failed_post_start_hook_kills_the_container_and_says_why(node, commands):
    node.runtime.stubborn.add("main")
    node.create("p", hooked(postStart="hook"))
    await commands.answer("hook", 3, output=b"no luck")
    assert await node.waiting("p", "PostStartHookError") == (
        'Exec lifecycle hook ([hook]) for Container "main" in Pod "p_default(p)" failed - '
        "error: command 'hook' exited with 3: no luck"
    )
    assert await node.event("p", "FailedPostStartHook") == "PostStartHook failed"
    assert await node.event("p", "Killing") == "FailedPostStartHook"
    node.runtime.exit("p", "main", 137)
    await commands.answer("hook", 0)
    await until(lambda: is_ready(node))
    assert node.main("p")["restartCount"] == 1


async def test_a_post_start_hook_that_hangs_does_not_hold_up_a_deletion(node, commands):
    node.create("p", hooked(postStart="hook"))
    await commands.asked("hook")
    node.delete("p")
    await node.gone("p")
    assert not commands.hanging["hook"]


async def test_a_restarted_node_does_not_run_a_post_start_hook_again(node, commands):
    node.create("p", hooked(postStart="hook"))
    await commands.asked("hook")
    await node.stop()
    await node.start()
    await until(lambda: is_ready(node))
    assert len(node.runtime.executed) == 1


@pytest.mark.parametrize("code", [0, 1])
async def test_the_signal_comes_after_the_pre_stop_hook_whatever_its_outcome(node, commands, code):
    await node.run("p", hooked(preStop="hook"))
    node.delete("p", grace=3600)
    await commands.asked("hook")
    assert node.runtime.stopped == []
    await commands.answer("hook", code)
    await node.gone("p")
    if code:
        assert await node.event("p", "FailedPreStopHook") == "PreStopHook failed"


async def test_a_pre_stop_hook_runs_once_and_ends_with_the_grace_period(node, commands):
    node.runtime.stubborn.add("main")
    await node.run("p", hooked(preStop="hook"))
    node.delete("p", grace=3600)
    await commands.asked("hook")
    node.delete("p", grace=1)
    await until(lambda: node.runtime.graces and not commands.hanging["hook"])
    assert (node.runtime.graces["p", "main"], len(node.runtime.executed)) == (2, 1)


async def test_a_sleep_ends_with_its_container(node):
    await node.run("p", container(lifecycle={"preStop": {"sleep": {"seconds": 3000}}}))
    node.delete("p", grace=3600)
    await node.event("p", "Killing")
    assert node.runtime.stopped == []
    node.runtime.exit("p", "main", 0)
    await node.gone("p")


async def test_the_hooks_of_sidecars_run_at_once_and_their_signals_come_last(node, commands):
    sidecars = [sidecar(name) | hooked(name, preStop=name) for name in ("first", "second")]
    await node.run("p", hooked(preStop="main"), initContainers=sidecars)
    node.delete("p", grace=3600)
    for name in ("first", "second", "main"):
        assert node.runtime.stopped == []
        await commands.answer(name, 0)
    await node.gone("p")
    assert node.runtime.stopped == ["main", "second", "first"]


async def test_a_deletion_takes_over_a_kill_for_a_probe_and_its_hook(node, commands):
    spec = hooked(preStop="hook") | {"livenessProbe": probe("alive")}
    await node.run("p", spec, terminationGracePeriodSeconds=3600)
    await commands.answer("alive", 1)
    await commands.asked("hook")
    node.delete("p", grace=1)
    await node.gone("p")
    assert node.runtime.executed.count(("main", ["hook"])) == 1


async def test_a_deletion_takes_over_a_restart_for_a_new_image_and_its_hook(node, commands):
    await node.run("p", hooked(preStop="hook"), terminationGracePeriodSeconds=3600)
    node.change("p", hooked(preStop="hook") | {"image": "other"})
    await commands.asked("hook")
    node.delete("p", grace=1)
    await node.gone("p")
    assert (node.runtime.started, len(node.runtime.executed)) == (["main"], 1)


async def test_a_pod_deleted_while_the_node_was_down_gets_its_hook(node, commands):
    await node.run("p", hooked(preStop="hook"))
    await node.stop()
    node.delete("p", grace=3600)
    await node.start()
    await commands.answer("hook", 0)
    await node.gone("p")
