"""What the node asks of the runtime over a pod's life."""

import shutil
from datetime import timedelta

import pytest

from kubeletkit.core import KubeletKitError
from kubeletkit.runtime import StartFailure

from .harness import Gadgets, condition, container, sidecar, until

# A run that ended in the past has served its back-off, and one in the future never will.
PAST, FUTURE = timedelta(hours=1), timedelta(hours=-1)


async def test_init_containers_run_in_turn_and_sidecars_stay(node):
    init = [container("first"), sidecar("proxy"), container("second")]
    node.create("p", container("a"), container("b"), initContainers=init)
    await node.running("p", "first")
    node.runtime.exit("p", "first", 0)
    await node.running("p", "proxy", "second")
    node.runtime.exit("p", "second", 0)
    await node.running("p", "proxy", "a", "b")
    assert node.runtime.started == ["first", "proxy", "second", "a", "b"]


async def test_a_failed_init_container_is_tried_again_before_anything_else(node):
    node.create("p", initContainers=[container("setup")])
    for code in (1, 0):
        await node.running("p", "setup")
        node.runtime.exit("p", "setup", code)
    await node.phase("p", "Running")
    assert node.runtime.started == ["setup", "setup", "main"]


async def test_a_failed_init_container_fails_a_pod_that_never_restarts(node):
    node.create("p", initContainers=[container("setup")], restartPolicy="Never")
    await node.running("p", "setup")
    node.runtime.exit("p", "setup", 1)
    await node.phase("p", "Failed")
    assert node.runtime.started == ["setup"]


async def test_a_sidecar_is_restarted_while_the_work_lasts_and_stopped_after_it(node):
    await node.run("p", initContainers=[sidecar("proxy")], restartPolicy="Never")
    node.runtime.exit("p", "proxy", 1)
    await node.running("p", "proxy", "main")
    node.runtime.exit("p", "main", 0)
    await node.phase("p", "Succeeded")
    assert (node.runtime.stopped, node.runtime.sandboxes) == (["proxy"], {"p": False})


@pytest.mark.parametrize(("policy", "code"), [("Always", 0), ("OnFailure", 1)])
async def test_a_container_is_restarted_as_its_policy_says(node, policy, code):
    await node.run("p", restartPolicy=policy)
    node.runtime.exit("p", "main", code, ago=FUTURE)  # the first restart has no back-off
    await until(lambda: node.main("p")["restartCount"] == 1)
    assert node.main("p")["lastState"]["terminated"]["exitCode"] == code


@pytest.mark.parametrize(
    ("policy", "code", "phase"), [("OnFailure", 0, "Succeeded"), ("Never", 3, "Failed")]
)
async def test_a_pod_ends_when_nothing_is_to_be_restarted(node, policy, code, phase):
    await node.run("p", restartPolicy=policy)
    node.runtime.exit("p", "main", code)
    await node.phase("p", phase)
    assert node.runtime.started == ["main"]
    assert node.main("p")["state"]["terminated"]["exitCode"] == code


async def crash(node, times):
    """Leave the pod in the back-off that follows so many crashes."""
    for ago in [PAST] * (times - 1) + [FUTURE]:
        await node.running("p", "main")
        node.runtime.exit("p", "main", 1, ago=ago)
    return await node.waiting("p", "CrashLoopBackOff")


@pytest.mark.parametrize(("crashes", "wait"), [(2, "10s"), (3, "20s"), (5, "1m20s"), (8, "5m0s")])
async def test_the_back_off_doubles_up_to_five_minutes(node, crashes, wait):
    node.create("p")
    message = await crash(node, crashes)
    assert message == f"back-off {wait} restarting failed container=main pod=p_default(p)"
    assert await node.event("p", "BackOff") == (
        "Back-off restarting failed container main in pod p_default(p)"
    )
    assert len(node.runtime.started) == crashes


async def test_a_container_starts_again_by_itself_once_its_back_off_is_over(stopped_node):
    node = stopped_node
    await node.start(crashLoopBackOff={"maxContainerRestartPeriod": "1s"})
    node.create("p")
    for _ in range(2):
        await node.running("p", "main")
        node.runtime.exit("p", "main", 1)
    await node.running("p", "main")
    crashed, restarted = node.runtime.list_containers("p", "main")
    assert restarted.started_at - crashed.finished_at >= timedelta(seconds=1)


async def test_new_resources_end_a_back_off(node):
    node.create("p", container(cpu=1))
    await crash(node, 2)
    node.change("p", container(cpu=1, memory="128Mi"))
    await node.running("p", "main")
    assert node.runtime.limits["p", "main"].memory == 128 * 2**20


async def test_a_new_image_restarts_only_its_container_whatever_the_policy(node):
    await node.run("p", container(), container("other"), restartPolicy="Never")
    image = container()["image"] + ":latest"
    node.change("p", container(image=image), container("other"))
    await until(lambda: node.main("p")["restartCount"] == 1)
    assert (node.main("p")["image"], node.runtime.stopped) == (image, ["main"])
    assert await node.event("p", "Killing") == "Container main definition changed"


async def test_deleting_stops_the_sidecars_last_and_in_reverse_then_removes_the_pod(node):
    await node.run("p", initContainers=[sidecar("first"), sidecar("second")])
    node.delete("p")
    await node.gone("p")
    assert node.runtime.stopped == ["main", "second", "first"]
    assert node.api.versions("pods", "p")[-1]["status"]["phase"] == "Succeeded"


async def test_a_second_deletion_shortens_the_grace_period_but_not_below_two_seconds(node):
    node.runtime.stubborn.add("main")
    await node.run("p")
    node.delete("p", grace=3600)
    await until(lambda: node.runtime.graces)
    assert 3000 < node.runtime.graces["p", "main"] <= 3600
    node.delete("p", grace=1)
    await until(lambda: node.runtime.graces["p", "main"] == 2)
    assert node.status("p")["phase"] == "Running"
    node.runtime.exit("p", "main", 137)
    await node.gone("p")


async def test_a_force_deleted_pod_frees_its_room_before_it_has_stopped(node):
    node.runtime.stubborn.add("main")
    await node.run("old", container(cpu=4))
    node.api.remove("pods", "old")
    await node.run("new", container(cpu=4))
    await until(lambda: node.runtime.graces == {("old", "main"): 2})
    node.runtime.exit("old", "main", 137)
    await node.gone("old")


async def test_a_failed_clean_up_is_reported_and_repeated(node):
    await node.run("p")
    node.runtime.failing["stop_pod_sandbox"] = OSError("the cgroup is busy")
    node.delete("p")
    assert await node.event("p", "FailedSync") == "the cgroup is busy"
    assert node.status("p")["phase"] == "Running"
    node.runtime.failing.clear()
    await node.gone("p")


async def test_a_restarted_node_carries_on_where_the_last_one_stopped(node):
    before = await node.run("steady")
    await node.run("crashed")
    await node.run("finished", restartPolicy="Never")
    await node.run("deleted")
    await node.run("forced")
    await node.stop()
    node.runtime.exit("crashed", "main", 1)
    node.runtime.exit("finished", "main", 0)
    node.delete("deleted")
    node.api.remove("pods", "forced")
    node.create("new")
    await node.start()
    await until(lambda: node.main("crashed")["restartCount"] == 1)
    await node.phase("finished", "Succeeded")
    await node.gone("deleted")
    await node.gone("forced")
    await node.phase("new", "Running")
    assert node.status("steady") == before
    assert len(node.runtime.runs["steady", "main"]) == 1


async def test_a_finished_pod_stays_as_it_was_over_a_restart(node):
    await node.run("p", restartPolicy="Never")
    node.runtime.exit("p", "main", 0)
    before = await node.phase("p", "Succeeded")
    await node.stop()
    await node.start()
    node.delete("p")
    await node.gone("p")
    assert node.api.versions("pods", "p")[-1]["status"] == before


async def test_after_a_reboot_init_containers_run_again(node):
    node.create("p", initContainers=[container("setup")])
    await node.running("p", "setup")
    node.runtime.exit("p", "setup", 0)
    await node.running("p", "main")
    await node.stop()
    node.runtime.exit("p", "main", 255)
    shutil.rmtree(node.options.runtime_dir)
    await node.start()
    await node.running("p", "setup")
    assert node.runtime.started == ["setup", "main", "setup"]


async def test_a_pod_waits_for_the_config_map_of_its_volume(node):
    mounts = [{"name": "v", "mountPath": "/etc/app"}]
    volumes = [{"name": "v", "configMap": {"name": "settings"}}]
    node.create("p", container(volumeMounts=mounts), volumes=volumes)
    assert await node.event("p", "FailedMount") == (
        'MountVolume.SetUp failed for volume "v" : configmap "settings" not found'
    )
    assert node.runtime.started == []
    node.api.put("configmaps", {"metadata": {"name": "settings"}, "data": {"mode": "fast"}})
    await node.phase("p", "Running")
    (mount,) = node.runtime.configs["p", "main"].mounts
    assert (node.paths.root / mount.host_path / "mode").read_text() == "fast"


async def test_a_pod_that_could_never_start_can_be_deleted(node, short_tmp):
    missing = {"path": str(short_tmp / "missing"), "type": "Directory"}
    node.create("p", volumes=[{"name": "v", "hostPath": missing}])
    assert "is not a directory" in await node.event("p", "FailedMount")
    node.delete("p")
    await node.gone("p")
    assert node.runtime.started == []


async def test_a_failed_sandbox_is_reported_and_tried_again(node):
    node.runtime.failing["run_pod_sandbox"] = OSError("no more namespaces")
    node.create("p")
    assert await node.event("p", "FailedCreatePodSandBox") == "no more namespaces"
    await node.waiting("p", "ContainerCreating")
    assert condition(node.status("p"), "PodReadyToStartContainers")["status"] == "False"
    node.runtime.failing.clear()
    await node.phase("p", "Running")


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (StartFailure.create("no luck"), "CreateContainerError"),
        (KubeletKitError("no luck"), "CreateContainerConfigError"),
    ],
)
async def test_a_failed_start_is_reported_and_tried_again(node, error, reason):
    node.runtime.failing["start_container"] = error
    node.create("p")
    assert await node.waiting("p", reason) == "no luck"
    assert await node.event("p", "Failed") == "Error: no luck"
    node.runtime.failing.clear()
    await node.phase("p", "Running")
    assert node.main("p")["restartCount"] == 0


async def test_a_missing_image_does_not_hold_up_the_next_container(node):
    node.create("p", container(image="example.com/absent"), container("other"))
    assert "example.com/absent" in await node.waiting("p", "ErrImageNeverPull")
    await node.running("p", "other")


async def test_a_bug_in_one_pods_start_leaves_the_node_running(node):
    node.runtime.failing["start_container"] = ZeroDivisionError("a bug")
    node.create("p")
    assert await node.event("p", "FailedSync") == "a bug"
    node.runtime.failing.clear()
    await node.phase("p", "Running")


async def test_a_field_that_the_node_ignores_is_named(node):
    await node.run("p", hostUsers=False)
    assert await node.event("p", "Unsupported") == "The built-in node ignores spec.hostUsers"


async def test_a_pod_waits_for_the_driver_of_its_claim(node):
    node.create_with_claim("p")
    assert Gadgets.name in await node.event("p", "FailedPrepareDynamicResources")
    assert node.runtime.sandboxes == {}
    async with node.serve(driver := Gadgets()):
        await node.phase("p", "Running")
    assert driver.prepared == {"gadget"}


async def test_a_pod_is_not_removed_until_its_claim_is_unprepared(node):
    async with node.serve(driver := Gadgets()):
        node.create_with_claim("p")
        await node.phase("p", "Running")
        driver.error = OSError("the gadget is busy")
        node.delete("p")
        assert "the gadget is busy" in await node.event("p", "FailedSync")
        assert (node.runtime.running("p"), node.status("p")["phase"]) == (set(), "Running")
        driver.error = None
        await node.gone("p")
    assert driver.prepared == set()


async def test_the_claim_of_a_pod_that_went_while_the_node_was_down_is_unprepared(node):
    async with node.serve(driver := Gadgets()):
        node.create_with_claim("p")
        await node.phase("p", "Running")
        await node.stop()
        node.api.remove("pods", "p")
        await node.start()
        await until(lambda: not driver.prepared)
    assert node.runtime.sandboxes == {}
