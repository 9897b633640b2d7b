"""Several device plugins for one resource: a rollout never takes the resource away."""

from kubeletkit.e2e.harness import Case, KnownFault, container, needs, pod, python_pod, scenario
from kubeletkit.e2e.harness.pods import is_ready, restarts
from kubeletkit.e2e.suites._device_plugins import SAMPLE, borrow, no_stale_pods_are_listed

RESOURCE = "example.com/resource"
DEVICES = ("Dev-1", "Dev-2")

ONE_ENDPOINT = KnownFault(
    "drops the resource when either of two plugins stops",
    since="1.25",
    fixed_in="1.37",
    symptom="capacity is 2 and allocatable is 0",
)


@scenario("DP-1", "rollout with no downtime", needs=[needs.restart])
async def test_rollout(case: Case) -> None:
    await set_up(case)
    first = await start_workload(case, "pod-1", served_by="plugin-1")
    await add_plugin(case, "plugin-2")
    second = await start_workload(case, "pod-2", served_by="plugin-2")
    assert second != first
    await stop_plugin(case, "plugin-1")
    await case.delete("pod-1")
    third = await start_workload(case, "pod-3", served_by="plugin-2")
    assert third == first


@scenario("DP-2", "second plugin fails to register", needs=[needs.restart])
async def test_failed_registration(case: Case) -> None:
    await set_up(case)
    first = await start_workload(case, "pod-1", served_by="plugin-1")
    with case.step("plugin-2 is refused"):
        await case.node.keeps_offering(RESOURCE, 2, through=start_faulty_plugin(case, "plugin-2"))
    second = await start_workload(case, "pod-2", served_by="plugin-1")
    assert second != first
    await add_plugin(case, "plugin-3")
    await stop_plugin(case, "plugin-1")
    await case.delete("pod-1")
    third = await start_workload(case, "pod-3", served_by="plugin-3")
    assert third == first
    with case.step("plugin-2 was never asked for its device"):
        log = await case.logs("plugin-2")
        assert "ListAndWatch" not in log
        assert "Allocate" not in log


@scenario("DP-3", "rollout abandoned", needs=[needs.restart])
async def test_abandoned_rollout(case: Case) -> None:
    await set_up(case)
    first = await start_workload(case, "pod-1", served_by="plugin-1")
    await add_plugin(case, "plugin-2")
    second = await start_workload(case, "pod-2", served_by="plugin-2")
    assert second != first
    await stop_plugin(case, "plugin-2")
    await case.delete("pod-1")
    third = await start_workload(case, "pod-3", served_by="plugin-1")
    assert third == first


async def set_up(case: Case) -> None:
    with case.step("plugin-1 starts"):
        await no_stale_pods_are_listed(case)
        borrow(case, RESOURCE)
        # The plugins would share one CDI file, so only this one writes it.
        await start_plugin(case, "plugin-1", "--cdi")
        await case.node.offers(RESOURCE, 2)


async def start_plugin(case: Case, name: str, *flags: str) -> None:
    await case.start(python_pod(name, SAMPLE, RESOURCE, *DEVICES, *flags))
    assert "Register succeeded" in await case.logged(name, "Register ")


async def start_faulty_plugin(case: Case, name: str) -> None:
    failure = "GetDevicePluginOptions failed"
    await case.start(python_pod(name, SAMPLE, RESOURCE, "testdevice", "--fail-options", failure))
    log = await case.logged(name, "Register ")
    assert "Register failed: failed to get device plugin options" in log
    assert failure in log


async def add_plugin(case: Case, name: str) -> None:
    with case.step(f"{name} starts"):
        await case.node.keeps_offering(RESOURCE, 2, through=start_plugin(case, name))
        assert is_ready(await case.get(name))


async def stop_plugin(case: Case, name: str) -> None:
    with case.step(f"{name} stops", known_fault=ONE_ENDPOINT):
        await case.node.keeps_offering(RESOURCE, 2, through=case.delete(name))


async def start_workload(case: Case, name: str, *, served_by: str) -> str:
    """Start a pod that asks for one device, and return the ID that it got."""
    with case.step(f"{name} starts"):
        await case.start(pod(name, container(script="ls /tmp/Dev-*", resources={RESOURCE: 1})))
        device = (await case.logged(name, "/tmp/Dev-")).strip().removeprefix("/tmp/")
        assert device in DEVICES
        env = await case.env(name)
        assert env["SERVED_BY"] == served_by
        if served_by == "plugin-1":
            assert env["CDI_DEVICE"] == f"CDI-{device}"
            await case.exec(name, "test", "-c", f"/tmp/CDI-{device}")
        else:
            assert "CDI_DEVICE" not in env
        assert restarts(await case.get(name)) == 0
        return device
