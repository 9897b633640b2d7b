"""The Node object and its Lease."""

import asyncio

from kubeletkit.deviceplugin import Device

from .harness import NODE, STATIC, WIDGET, condition, until


async def test_the_node_registers_as_ready_with_its_capacity(stopped_node):
    node = stopped_node
    await node.start(**STATIC, maxPods=7)
    status = await until(node.node_status)
    assert (status["capacity"]["cpu"], status["allocatable"]["cpu"]) == ("4", "3")
    assert status["allocatable"]["pods"] == "7"
    assert condition(status, "Ready")["status"] == "True"
    assert status["daemonEndpoints"]["kubeletEndpoint"]["Port"] == node.port
    assert node.api.get("nodes", NODE)["metadata"]["labels"]["kubernetes.io/hostname"] == NODE


async def test_the_node_and_its_lease_are_written_once_the_api_server_lets_them(stopped_node):
    node = stopped_node
    node.api.failing = {("POST", "nodes"): 500, ("PATCH", "leases"): 500}
    await node.start()
    for request in list(node.api.failing):
        await until(lambda request=request: request in node.api.refused)
        del node.api.failing[request]
    lease = await until(lambda: node.api.get("leases", NODE))
    (owner,) = lease["metadata"]["ownerReferences"]
    assert owner["uid"] == node.api.get("nodes", NODE)["metadata"]["uid"]
    assert (lease["spec"]["holderIdentity"], lease["spec"]["leaseDurationSeconds"]) == (NODE, 40)


async def test_device_counts_follow_the_plugin(node):
    async with node.widgets(Device("w0"), Device("w1")) as plugin:
        plugin.lists.put_nowait([Device("w0"), Device("w1", healthy=False)])
        await node.allocatable(WIDGET, "1")
    await node.allocatable(WIDGET, "0")
    assert node.node_status()["capacity"][WIDGET] == "2"


async def test_readiness_that_the_node_controller_took_away_is_restored(node):
    await until(node.node_status)
    unknown = {"type": "Ready", "status": "Unknown", "lastTransitionTime": "2020-01-01T00:00:00Z"}
    node.api.patch("nodes", NODE, {"status": {"conditions": [unknown]}})
    await until(lambda: condition(node.node_status(), "Ready")["status"] == "True")
    assert condition(node.node_status(), "Ready")["lastTransitionTime"] > "2021"


async def test_a_deleted_node_registers_again(node):
    await until(node.node_status)
    old = node.api.remove("nodes", NODE)
    new = await until(lambda: node.api.get("nodes", NODE))
    assert new["metadata"]["uid"] != old["metadata"]["uid"]


async def test_a_resource_added_by_hand_is_allocatable_until_it_is_removed(node):
    await until(node.node_status)
    for amount in ("5", None):
        node.api.patch("nodes", NODE, {"status": {"capacity": {"example.com/licence": amount}}})
        await node.allocatable("example.com/licence", amount)
    assert "example.com/licence" not in node.node_status()["capacity"]


async def test_a_node_without_device_state_zeroes_what_its_predecessor_offered(stopped_node):
    node, offered = stopped_node, {WIDGET: "2"}
    status = {"capacity": offered, "allocatable": offered}
    node.api.put("nodes", {"metadata": {"name": NODE}, "status": status})
    await node.start()
    await node.allocatable(WIDGET, "0")
    assert node.node_status()["capacity"][WIDGET] == "0"


async def test_a_restart_is_announced_but_is_no_reboot(node):
    before = await until(node.node_status)
    await node.stop()
    writes = len(node.api.versions("nodes", NODE))
    await node.start()
    await until(lambda: len(node.api.versions("nodes", NODE)) > writes)
    assert node.node_status()["nodeInfo"]["bootID"] == before["nodeInfo"]["bootID"]


async def test_the_node_waits_for_an_api_server_that_is_starting(stopped_node):
    node = stopped_node
    node.api.failing["GET", "nodes"] = 403
    starting = asyncio.create_task(node.start())
    await until(lambda: len(node.api.refused) > 1)
    node.api.failing.clear()
    await starting
    await node.allocatable("cpu", "4")
