"""How a pod's status reaches the API server."""

import pytest

from kubeletkit.node._pods.status import status_patch

from .harness import condition, container, until


def conditions(status):
    return {each["type"]: each["status"] for each in status["conditions"]}


async def test_a_running_pod_is_ready(node):
    status = await node.run("p", container(cpu=1), hostNetwork=True)
    kinds = "PodScheduled PodReadyToStartContainers Initialized ContainersReady Ready"
    assert conditions(status) == dict.fromkeys(kinds.split(), "True")
    assert (status["hostIP"], status["podIP"]) == ("192.0.2.1", "192.0.2.1")
    main = node.main("p")
    assert (main["ready"], main["started"], list(main["state"])) == (True, True, ["running"])
    assert main["allocatedResources"] == {"cpu": "1", "memory": "64Mi"}
    assert await node.event("p", "Started") == "Started container main"


async def test_a_pod_is_pending_while_it_initializes(node):
    node.create("p", initContainers=[container("setup")])
    await node.waiting("p", "PodInitializing")
    initialized = condition(node.status("p"), "Initialized")
    assert (node.status("p")["phase"], initialized["status"]) == ("Pending", "False")
    assert initialized["message"] == "containers with incomplete status: [setup]"


async def test_a_reason_goes_when_its_condition_turns_true(node):
    node.runtime.failing["start_container"] = OSError("not yet")
    node.create("p")
    await until(lambda: condition(node.status("p"), "Ready").get("reason") == "ContainersNotReady")
    node.runtime.failing.clear()
    ready = condition(await node.phase("p", "Running"), "Ready")
    assert (ready["status"], ready.keys() & {"reason", "message"}) == ("True", set())


async def test_readiness_is_repaired_and_the_conditions_of_others_stay(node):
    await node.run("p")
    theirs = [{"type": "Ready", "status": "False"}, {"type": "example.com/gate", "status": "True"}]
    node.api.patch("pods", "p", {"status": {"conditions": theirs}})
    await until(lambda: conditions(node.status("p"))["Ready"] == "True")
    assert conditions(node.status("p"))["example.com/gate"] == "True"


async def test_a_status_that_has_not_changed_is_not_sent_again(node):
    await node.run("p")
    node.api.patch("pods", "p", {"metadata": {"labels": {"a": "b"}}})
    writes = len(node.api.versions("pods", "p"))
    await node.run("later")
    assert len(node.api.versions("pods", "p")) == writes


@pytest.mark.parametrize("status", [429, 500])
async def test_containers_run_on_while_the_status_cannot_be_written(node, status):
    node.api.failing["PATCH", "pods"] = status
    node.create("p")
    await until(lambda: node.api.refused)
    await node.running("p", "main")
    node.runtime.exit("p", "main", 1)
    await node.running("p", "main")
    node.api.failing.clear()
    await until(lambda: node.main("p").get("restartCount") == 1)


async def test_a_pod_is_removed_only_after_its_last_status(node):
    await node.run("p")
    node.api.failing["PATCH", "pods"] = 500
    node.delete("p")
    await until(lambda: node.runtime.sandboxes == {"p": False} and len(node.api.refused) > 1)
    node.api.failing.clear()
    await node.gone("p")
    last = node.api.versions("pods", "p")[-1]["status"]
    assert (last["phase"], condition(last, "Ready")["reason"]) == ("Succeeded", "PodCompleted")


@pytest.mark.parametrize("status", [409, 422])
async def test_a_status_that_will_never_be_taken_does_not_block_deletion(node, status):
    await node.run("p")
    node.api.failing["PATCH", "pods"] = status
    node.delete("p")
    await node.gone("p")
    assert node.api.versions("pods", "p")[-1]["status"]["phase"] == "Running"


async def test_a_new_pod_with_an_old_name_is_not_touched_on_the_old_ones_behalf(node):
    node.runtime.stubborn.add("main")
    await node.run("p")
    old = node.api.remove("pods", "p")
    metadata = old["metadata"] | {"uid": "successor"}
    node.api.put("pods", old | {"metadata": metadata, "status": {"phase": "Pending"}})
    before = await node.phase("p", "Running")
    node.runtime.exit("p", "main", 137)
    await until(lambda: node.runtime.list_pod_sandboxes() == {"successor"})
    assert node.status("p") == before


async def test_a_pod_shows_its_sandboxs_address(node):
    node.runtime.pod_ip = lambda _uid: "10.244.0.7"
    status = await node.run("p")
    assert (status["podIP"], status["podIPs"]) == ("10.244.0.7", [{"ip": "10.244.0.7"}])


def test_a_new_address_replaces_the_old_one():
    patch = status_patch({"podIPs": [{"ip": "old"}]}, {"podIPs": [{"ip": "new"}]}, "now")
    assert patch == {"podIPs": [{"ip": "new"}, {"$patch": "replace"}]}
