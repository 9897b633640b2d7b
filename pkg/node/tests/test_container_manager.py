"""What containers are given, and how that follows resizes, neighbours and restarts."""

from dataclasses import replace

import pytest

from kubeletkit.deviceplugin import Device
from kubeletkit.internal.cgroups.limits import Limits
from kubeletkit.machine import hardware
from kubeletkit.podresources import AsyncClient

from .harness import STATIC, WIDGET, Gadgets, condition, container, until

MI = 2**20


@pytest.fixture
async def pinning_node(stopped_node, monkeypatch):
    """CPU sets are applied only on a machine that the node takes for real."""
    machine = replace(hardware.simulate("1x4x1"), simulated=False)
    monkeypatch.setattr(hardware, "discover", lambda: machine)
    await stopped_node.start(simulated=False, **STATIC)
    return stopped_node


async def test_a_container_gets_its_limits_and_what_its_plugin_answered(node):
    async with node.widgets(Device("w0"), Device("w1")):
        await node.run("p", container(cpu="500m", widgets=2))
    options = node.runtime.configs["p", "main"].options
    assert (options.edits.env, options.annotations) == ({"WIDGETS": "w0,w1"}, {"widgets": "w0,w1"})
    assert options.limits == node.runtime.limits["p", None] == Limits(512, 50_000, 64 * MI)
    assert options.cpus is None


async def test_a_container_gets_the_cdi_devices_of_its_claim(node):
    async with node.serve(Gadgets()):
        node.create_with_claim("p")
        await node.phase("p", "Running")
    (claim,) = (await node.held("p")).claims
    (name,) = node.runtime.configs["p", "main"].options.cdi_devices
    assert [(each.device, each.cdi_devices) for each in claim.devices] == [("g0", (name,))]
    assert [each["name"] for each in node.main("p")["allocatedResourcesStatus"]] == ["claim:g"]


async def test_a_device_that_fails_shows_in_its_pods_status(node):
    def health():
        return node.main("p")["allocatedResourcesStatus"][0]["resources"]

    async with node.widgets(Device("w0")) as plugin:
        await node.run("p", container(widgets=1))
        assert health() == [{"resourceID": "w0", "health": "Healthy"}]
        plugin.lists.put_nowait([Device("w0", healthy=False)])
        await until(lambda: health() == [{"resourceID": "w0", "health": "Unhealthy"}])


async def test_health_is_left_out_when_its_gate_is_off(stopped_node):
    node = stopped_node
    gates = {"ResourceHealthStatus": False, "ResourceHealthStatusMessage": False}
    await node.start(featureGates=gates)
    async with node.widgets(Device("w0")):
        await node.run("p", container(widgets=1))
    assert "allocatedResourcesStatus" not in node.main("p")


async def test_the_shared_pool_shrinks_and_grows_around_exclusive_cpus(pinning_node):
    node, cpusets = pinning_node, pinning_node.runtime.cpusets
    await node.run("shared")
    assert cpusets["shared", "main"] == {0, 1, 2, 3}
    await node.run("exclusive", container(cpu=2))
    assert (cpusets["shared", "main"], cpusets["exclusive", "main"]) == ({0, 3}, {1, 2})
    node.delete("exclusive")
    await node.gone("exclusive")
    assert cpusets["shared", "main"] == {0, 1, 2, 3}


async def test_a_cpu_set_that_could_not_be_written_is_written_at_the_next_chance(pinning_node):
    node = pinning_node
    await node.run("shared")
    node.runtime.failing["update_cpuset"] = OSError("busy")
    await node.run("exclusive", container(cpu=2))
    node.runtime.failing.clear()
    await node.run("another")
    assert node.runtime.cpusets["shared", "main"] == {0, 3}


@pytest.mark.parametrize(("gate", "quota"), [(True, None), (False, 100_000)])
async def test_exclusive_cpus_need_no_quota(stopped_node, gate, quota):
    node = stopped_node
    await node.start(**STATIC, featureGates={"DisableCPUQuotaWithExclusiveCPUs": gate})
    await node.run("p", container(cpu=1))
    assert [node.runtime.limits["p", name].cpu_quota for name in (None, "main")] == [quota, quota]
    assert node.runtime.cpusets["p", "main"] is None  # the machine is simulated


async def test_a_restart_keeps_what_running_pods_hold_and_frees_the_rest(stopped_node):
    node = stopped_node
    await node.start(**STATIC)
    async with node.widgets(Device("w0"), Device("w1")):
        await node.run("stays", container(cpu=1, widgets=1))
        await node.run("goes", container(cpu=2, widgets=1))
        before = await node.held("stays")
        await node.stop()
    node.api.remove("pods", "goes")
    await node.start(**STATIC)
    assert await node.held("stays") == before
    await node.allocatable(WIDGET, "0")
    async with node.widgets(Device("w0"), Device("w1")) as plugin:
        await node.run("comes", container(cpu=2, widgets=1))
        async with AsyncClient(node.paths) as client:
            free = await client.free()
    assert (free.cpus, free.devices, plugin.allocations) == (set(), (), 1)


async def resized(node, name, cpu):
    await until(lambda: node.main(name)["resources"]["limits"]["cpu"] == cpu)


async def test_a_resize_is_written_to_the_running_container_and_its_pod(node):
    await node.run("p", container(cpu=1))
    node.change("p", container(cpu=2, memory="128Mi"))
    await resized(node, "p", "2")
    limits = node.runtime.limits
    assert limits["p", "main"] == limits["p", None] == Limits(2048, 200_000, 128 * MI)
    assert node.runtime.started == ["main"]


async def test_a_resize_restarts_a_container_whose_policy_asks_for_it(node):
    policy = [{"resourceName": "cpu", "restartPolicy": "RestartContainer"}]
    await node.run("p", container(cpu=1, resizePolicy=policy))
    node.change("p", container(cpu=2, resizePolicy=policy))
    await until(lambda: node.main("p")["restartCount"] == 1)
    assert node.runtime.configs["p", "main"].options.limits.cpu_quota == 200_000
    assert await node.event("p", "Killing") == "Container main resize requires restart"


async def test_a_deferred_resize_goes_ahead_when_a_neighbour_leaves(node):
    await node.run("p", container(cpu=1))
    await node.run("neighbour", container(cpu=3))
    node.change("p", container(cpu=2))
    pending = await until(lambda: condition(node.status("p"), "PodResizePending"))
    assert (pending["reason"], node.status("p")["observedGeneration"]) == ("Deferred", 2)
    node.delete("neighbour")
    await resized(node, "p", "2")
    assert not condition(node.status("p"), "PodResizePending")


async def test_a_memory_limit_is_not_lowered_below_what_is_in_use(node):
    await node.run("p", container(cpu=1))
    node.runtime.usage["p", "main"] = 48 * MI
    node.change("p", container(cpu=1, memory="32Mi"))
    await until(lambda: condition(node.status("p"), "PodResizeInProgress").get("reason") == "Error")
    assert node.runtime.limits["p", "main"].memory == 64 * MI
    node.runtime.usage.clear()
    await until(lambda: node.runtime.limits["p", "main"].memory == 32 * MI)


async def test_a_resize_to_an_unreadable_amount_is_infeasible(node):
    await node.run("p", container(cpu=1))
    node.change("p", container(cpu="1e999999999"))
    assert "1e999999999" in await node.event("p", "ResizeInfeasible")
    await node.run("next", container(cpu=3))
    assert node.runtime.limits["p", "main"].cpu_quota == 100_000
