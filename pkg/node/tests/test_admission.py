"""Which pods the node takes, and in which words it refuses the others."""

from unittest import mock

import pytest

from kubeletkit.core import KubeletKitError
from kubeletkit.deviceplugin import Device
from kubeletkit.internal.store import Checkpoint

from .harness import NODE, STATIC, WIDGET, container, until


async def test_a_pod_that_does_not_fit_is_rejected_with_the_figures(node):
    await node.run("first", container(cpu=3))
    status = await node.rejected("second", container(cpu=2))
    shortage = "Node didn't have enough resource: cpu, requested: 2000, used: 3000, capacity: 4000"
    assert (status["reason"], status["message"]) == ("OutOfcpu", f"Pod was rejected: {shortage}")
    assert await node.event("second", "OutOfcpu") == shortage
    assert node.runtime.list_pod_sandboxes() == {"first"}


async def test_a_finished_pod_leaves_room_for_another(stopped_node):
    node = stopped_node
    await node.start(maxPods=1)
    await node.run("first", restartPolicy="Never")
    assert (await node.rejected("second"))["reason"] == "OutOfpods"
    node.runtime.exit("first", "main", 0)
    await node.phase("first", "Succeeded")
    await node.run("third")


async def test_an_unreadable_pod_is_rejected_and_the_node_goes_on(node):
    status = await node.rejected("odd", container(cpu="plenty"))
    assert status["reason"] == "UnexpectedAdmissionError"
    await node.run("next")


async def test_as_on_a_kubelet_a_resource_that_the_node_does_not_list_is_ignored(node):
    await node.run("p", container(widgets=1))
    assert (await node.held("p")).devices == ()


async def test_a_resource_written_on_the_node_by_hand_counts_once_it_can_be_read(node):
    await node.allocatable("cpu", "4")
    node.api.patch("nodes", NODE, {"status": {"capacity": {WIDGET: "1"}}})
    node.api.failing["GET", "nodes"] = 503
    node.create("first", container(widgets=1))
    await until(lambda: node.api.refused)
    node.api.failing.clear()
    await node.phase("first", "Running")
    assert (await node.rejected("second", container(widgets=1)))["reason"] == f"OutOf{WIDGET}"


async def test_a_rejected_pod_gives_back_the_devices_that_it_had_got(node):
    async with node.widgets(Device("w0")):
        assert (await node.rejected("big", container(cpu=5, widgets=1)))["reason"] == "OutOfcpu"
        await node.run("small", container(widgets=1))


async def test_a_plugins_error_rejects_the_pod(node):
    async with node.widgets(Device("w0")) as plugin:
        plugin.error = OSError("the widget is on fire")
        status = await node.rejected("p", container(widgets=1))
    assert status["reason"] == "UnexpectedAdmissionError"
    assert "the widget is on fire" in status["message"]


async def test_an_unhealthy_device_in_use_takes_no_room_from_a_healthy_one(node):
    async with node.widgets(Device("w0")) as plugin:
        await node.run("first", container(widgets=1))
        plugin.lists.put_nowait([Device("w0", healthy=False), Device("w1")])
        await until(lambda: node.node_status()["capacity"][WIDGET] == "2")
        await node.run("second", container(widgets=1))
    assert node.runtime.configs["second", "main"].env["WIDGETS"] == "w1"


async def test_cpus_are_taken_beside_the_device_or_the_pod_is_rejected(stopped_node):
    node = stopped_node
    await node.start(**STATIC, topologyManagerPolicy="single-numa-node")
    async with node.widgets(Device("w0", numa_nodes=[1]), Device("w1", numa_nodes=[1])):
        await node.run("first", container(cpu=2, widgets=1))
        status = await node.rejected("second", container(cpu=1, widgets=1))
    assert (await node.held("first")).cpus == {2, 3}
    assert status["reason"] == "TopologyAffinityError"


async def test_after_a_restart_running_pods_come_before_older_ones_that_never_ran(node):
    await node.run("running", container(cpu=3))
    await node.stop()
    node.create("older", container(cpu=3))
    node.api.patch("pods", "older", {"metadata": {"creationTimestamp": "2020-01-01T00:00:00Z"}})
    await node.start()
    assert (await node.phase("older", "Failed"))["reason"] == "OutOfcpu"
    assert node.runtime.running("running") == {"main"}


async def test_a_running_pod_that_no_longer_fits_is_stopped(node):
    await node.run("p", container(cpu=4))
    await node.stop()
    await node.start(kubeReserved={"cpu": "1"})
    assert (await node.phase("p", "Failed"))["reason"] == "OutOfcpu"
    assert node.runtime.stopped == ["main"]


async def test_a_configuration_that_is_refused_leaves_the_pods_alone(node):
    await node.run("p")
    await node.stop()
    node.api.failing["GET", "nodes"] = 503  # and the refusal does not wait for the API server
    with pytest.raises(KubeletKitError, match="differs from state checkpoint policy"):
        await node.start(**STATIC)
    assert node.runtime.running("p") == {"main"}


async def test_a_pod_whose_allocation_cannot_be_saved_is_rejected(node):
    with mock.patch.object(Checkpoint, "save", side_effect=OSError("No space left on device")):
        status = await node.rejected("p")
    assert "could not save the allocation" in status["message"]
    assert node.runtime.sandboxes == {}
