"""Pods that ask as they would of a device plugin, and are served by a DRA driver."""

import pytest

from kubeletkit import deviceplugin
from kubeletkit.dra import Device
from kubeletkit.internal.kube import timestamp

from .harness import NODE, WIDGET, Gadgets, container, sidecar, until

BY_CLASS = "deviceclass.resource.kubernetes.io/gadget"


class ManyGadgets(Gadgets):
    async def devices(self):
        return [Device(f"g{n}") for n in range(3)]


def asking(amounts, name="main"):
    return container(name, resources={"requests": amounts, "limits": amounts})


def schedule(node, mappings, *containers, **spec):
    """Do as the scheduler does. A mapping is (container, resource, request), and gets the device
    with its request's name.
    """
    results = [
        {"driver": Gadgets.name, "pool": NODE, "device": request, "request": request}
        for request in sorted({request for _, _, request in mappings})
    ]
    reserved = [{"resource": "pods", "name": "p", "uid": "p"}]
    status = {"allocation": {"devices": {"results": results}}, "reservedFor": reserved}
    metadata = {"name": "p-extended", "namespace": "default"}
    node.api.put("resourceclaims", {"metadata": metadata, "status": status})
    keys = "containerName", "resourceName", "requestName"
    claim = {
        "resourceClaimName": "p-extended",
        "requestMappings": [dict(zip(keys, each, strict=True)) for each in mappings],
    }
    metadata |= {"name": "p", "uid": "p", "generation": 1, "creationTimestamp": timestamp()}
    spec |= {"nodeName": NODE, "containers": list(containers or [container(widgets=1)])}
    status = {"phase": "Pending", "extendedResourceClaimStatus": claim}
    node.api.put("pods", {"metadata": metadata, "spec": spec, "status": status})
    return claim


ONE = [("main", WIDGET, "g0")]


async def given(node, name="main"):
    """The devices whose CDI names a container of the pod was started with."""
    (claim,) = (await node.held("p")).claims
    names = set(node.runtime.configs["p", name].options.cdi_devices)
    return [each.device for each in claim.devices if names & set(each.cdi_devices)]


async def test_the_claim_is_prepared_reported_and_unprepared(node):
    async with node.serve(driver := Gadgets()):
        claim = schedule(node, ONE)
        status = await node.phase("p", "Running")
        assert (await given(node), driver.prepared) == (["g0"], {"p-extended"})
        assert status["extendedResourceClaimStatus"] == claim
        assert [each["name"] for each in node.main("p")["allocatedResourcesStatus"]] == [WIDGET]
        node.delete("p")
        await node.gone("p")
        assert driver.prepared == set()


async def test_each_container_gets_the_requests_that_are_mapped_to_it(node):
    mappings = [
        ("init", WIDGET, "g0"),
        ("init", WIDGET, "g1"),
        ("side", WIDGET, "g2"),
        ("main", WIDGET, "g0"),
        ("main", BY_CLASS, "g1"),
        ("zero", WIDGET, "g0"),
    ]
    first = [container("init", widgets=2), sidecar("side") | asking({WIDGET: "1"}, "side")]
    rest = asking({WIDGET: "1", BY_CLASS: "1"}), asking({WIDGET: "0"}, "zero"), container("none")
    async with node.serve(ManyGadgets()):
        schedule(node, mappings, *rest, initContainers=first)
        await node.running("p", "init")
        node.runtime.exit("p", "init", 0)
        await node.running("p", "side", "main", "zero", "none")
    assert {name: await given(node, name) for name in node.runtime.started} == {
        "init": ["g0", "g1"],
        "side": ["g2"],
        "main": ["g0", "g1"],
        "zero": [],
        "none": [],
    }


async def test_the_pod_waits_for_its_driver_and_says_so(node):
    schedule(node, ONE)
    assert "is not registered" in await node.event("p", "FailedPrepareDynamicResources")
    assert node.runtime.started == []
    async with node.serve(Gadgets()):
        await node.phase("p", "Running")


async def test_a_plugin_that_left_its_resource_at_zero_is_no_obstacle(node):
    async with node.widgets(deviceplugin.Device("w0")):
        pass
    await node.allocatable(WIDGET, "0")
    async with node.serve(Gadgets()):
        schedule(node, ONE)
        await node.phase("p", "Running")
    assert await given(node) == ["g0"]


async def test_the_pod_takes_nothing_from_a_plugin_of_the_same_resource(node):
    async with node.widgets(deviceplugin.Device("w0")) as plugin, node.serve(Gadgets()):
        schedule(node, ONE)
        await node.phase("p", "Running")
        assert plugin.allocations == 0
        await node.run("of-the-plugin", container(widgets=1))


async def test_the_device_stays_through_a_resize_and_a_restart_of_the_node(node):
    async with node.serve(Gadgets()):
        schedule(node, ONE, container(cpu=1, widgets=1))
        await node.phase("p", "Running")
    node.change("p", container(cpu=2, widgets=1))
    await until(lambda: node.main("p")["resources"]["limits"]["cpu"] == "2")
    await node.stop()
    await node.start()
    del node.runtime.configs["p", "main"]
    node.runtime.exit("p", "main", 1)
    await until(lambda: ("p", "main") in node.runtime.configs)
    assert await given(node) == ["g0"]


async def test_with_the_gate_off_the_pod_is_rejected(stopped_node):
    await stopped_node.start(featureGates={"DRAExtendedResource": False})
    schedule(stopped_node, ONE)
    status = await stopped_node.phase("p", "Failed")
    assert "DRAExtendedResource is off on this node" in status["message"]


@pytest.mark.parametrize("mappings", [[], [("other", WIDGET, "g0")]])
async def test_a_resource_that_nothing_serves_is_reported(node, mappings):
    if mappings:
        schedule(node, mappings, container(widgets=1), container("other", widgets=1))
    else:
        node.create("p", container(widgets=1))
    assert f"no device for {WIDGET}" in await node.event("p", "ExtendedResourceNotProvided")


async def test_a_class_that_the_scheduler_did_not_allocate_is_refused(node):
    assert (await node.rejected("p", asking({BY_CLASS: "1"})))["reason"] == f"OutOf{BY_CLASS}"
