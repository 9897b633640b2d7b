"""The features that the node declares, and that it keeps its word."""

import pytest

from kubeletkit.deviceplugin import Device
from kubeletkit.internal.cgroups.limits import Limits

from .harness import NODE, STATIC, container, until

MI = 2**20
POD_LEVEL = "InPlacePodLevelResourcesVerticalScaling"
INIT_CONTAINERS = "InPlacePodVerticalScalingInitContainers"


def resources(cpu):
    return {side: {"cpu": cpu, "memory": "100Mi"} for side in ("requests", "limits")}


def resize(node, **spec):
    node.api.patch("pods", "p", {"metadata": {"generation": 2}, "spec": spec})


async def test_the_features_are_sorted_and_come_back_when_removed(node):
    declared = (await until(node.node_status))["declaredFeatures"]
    assert declared == sorted({*declared, POD_LEVEL, INIT_CONTAINERS})
    node.api.patch("nodes", NODE, {"status": {"declaredFeatures": None}})
    await until(lambda: node.node_status().get("declaredFeatures") == declared)


@pytest.mark.parametrize(
    ("minor", "config", "declared"),
    [
        (34, {}, None),
        (35, {}, ["GuaranteedQoSPodCPUResize", POD_LEVEL]),
        (35, STATIC, [POD_LEVEL]),
        (36, {}, ["ExtendWebSocketsToKubelet", POD_LEVEL, INIT_CONTAINERS]),
    ],
)
async def test_the_features_are_those_that_the_server_knows(stopped_node, minor, config, declared):
    stopped_node.api.minor = minor
    await stopped_node.start(**config)
    assert (await until(stopped_node.node_status)).get("declaredFeatures") == declared


async def test_a_server_that_drops_the_field_is_not_written_to_again_for_it(stopped_node):
    node, put = stopped_node, stopped_node.api.put

    def put_without_features(resource, obj):
        obj.get("status", {}).pop("declaredFeatures", None)
        return put(resource, obj)

    node.api.put = put_without_features
    await node.start()
    async with node.widgets(Device("w0")):
        await node.run("p")
        versions = node.api.versions("nodes", NODE)
    assert len(versions) == len({str(each["status"]["allocatable"]) for each in versions})


async def test_with_its_gates_off_the_node_neither_declares_nor_admits_pod_level(stopped_node):
    node = stopped_node
    await node.start(featureGates={POD_LEVEL: False, "PodLevelResources": False})
    assert POD_LEVEL not in (await until(node.node_status))["declaredFeatures"]
    status = await node.rejected("p", resources=resources("1"))
    assert status["reason"] == "PodLevelResourcesNotSupported"


async def test_a_pod_level_resize_reaches_the_cgroups_and_the_status(node):
    status = await node.run("p", container(resources={}), resources=resources("500m"))
    assert status["resources"] == resources("500m")
    resize(node, resources=resources("1"))
    await until(lambda: node.status("p")["resources"] == resources("1"))
    assert node.status("p")["allocatedResources"] == resources("1")["requests"]
    limits = node.runtime.limits
    assert limits["p", None] == limits["p", "main"] == Limits(1024, 100_000, 100 * MI)


async def test_a_running_init_container_is_resized_in_place(node):
    def init(cpu):
        return container(resources=resources(cpu)) | {"name": "init"}

    def reported():
        return node.status("p").get("initContainerStatuses", [{}])[0]

    node.create("p", initContainers=[init("500m")])
    await node.running("p", "init")
    resize(node, initContainers=[init("1")])
    await until(lambda: reported().get("resources") == resources("1"))
    assert node.runtime.limits["p", "init"] == Limits(1024, 100_000, 100 * MI)
    assert reported()["restartCount"] == 0
