"""Readiness gates, deadlines, service variables, ephemeral containers and the pod's OS."""

import pytest

from kubeletkit.node._services import service_links

from .harness import condition, container, until
from .probing import is_ready, settled


async def test_a_pod_is_ready_only_while_its_gates_are_true(node):
    status = await node.run("p", readinessGates=[{"conditionType": "a.test/lb"}])
    assert condition(status, "ContainersReady")["status"] == "True"
    assert condition(status, "Ready")["reason"] == "ReadinessGatesNotReady"
    assert condition(status, "Ready")["message"] == (
        'corresponding condition of pod readiness gate "a.test/lb" does not exist.'
    )
    for value in (True, False):
        gate = {"type": "a.test/lb", "status": str(value)}
        node.api.patch("pods", "p", {"status": {"conditions": [gate]}})
        await until(lambda: is_ready(node) == value)  # noqa: B023
    assert condition(node.status("p"), "Ready")["message"] == (
        'the status of pod readiness gate "a.test/lb" is not "True", but False'
    )


@pytest.mark.parametrize("while_down", [False, True])
async def test_a_pod_past_its_deadline_fails_though_its_container_exits_well(node, while_down):
    await node.run("p", container(cpu=4), activeDeadlineSeconds=3600)
    if while_down:
        await node.stop()
        node.api.patch("pods", "p", {"status": {"startTime": "2020-01-01T00:00:00Z"}})
        await node.start()
    else:
        node.api.patch("pods", "p", {"spec": {"activeDeadlineSeconds": 2}})
    status = await node.phase("p", "Failed")
    message = "Pod was active on the node longer than the specified deadline"
    assert (status["reason"], status["message"]) == ("DeadlineExceeded", message)
    assert await node.event("p", "DeadlineExceeded") == message
    assert node.main("p")["state"]["terminated"]["exitCode"] == 0
    await node.run("next", container(cpu=4))


async def test_a_pod_for_another_os_is_rejected(node):
    status = await node.rejected("p", os={"name": "windows"})
    assert status["reason"] == "PodOSNotSupported"
    await node.run("ours", os={"name": "linux"})


def service(name, ip, *ports, namespace="default"):
    spec = {"clusterIP": ip, "ports": list(ports or [{"port": 443}])}
    return {"metadata": {"name": name, "namespace": namespace}, "spec": spec}


def test_a_service_gives_a_variable_for_each_of_its_ports_and_dockers_links():
    dns = service("my-dns", "10.0.0.9", {"name": "dns-udp", "port": 53, "protocol": "UDP"})
    assert service_links({"metadata": {}, "spec": {}}, [dns]) == {
        "MY_DNS_SERVICE_HOST": "10.0.0.9",
        "MY_DNS_SERVICE_PORT": "53",
        "MY_DNS_SERVICE_PORT_DNS_UDP": "53",
        "MY_DNS_PORT": "udp://10.0.0.9:53",
        "MY_DNS_PORT_53_UDP": "udp://10.0.0.9:53",
        "MY_DNS_PORT_53_UDP_PROTO": "udp",
        "MY_DNS_PORT_53_UDP_PORT": "53",
        "MY_DNS_PORT_53_UDP_ADDR": "10.0.0.9",
    }


@pytest.mark.parametrize(
    ("links", "shown"), [(True, {"KUBERNETES", "OURS"}), (False, {"KUBERNETES"})]
)
def test_a_pod_sees_the_api_server_and_if_it_wants_the_services_beside_it(links, shown):
    services = [
        service("kubernetes", "10.0.0.1"),
        service("theirs", "10.0.0.2"),
        service("ours", "10.0.0.3", namespace="team"),
        service("headless", "None", namespace="team"),
    ]
    pod = {"metadata": {"namespace": "team"}, "spec": {"enableServiceLinks": links}}
    assert {key.partition("_")[0] for key in service_links(pod, services)} == shown


async def test_a_container_starts_with_the_variables_of_the_services_that_exist(stopped_node):
    stopped_node.api.put("services", service("db", "10.0.0.7"))
    await stopped_node.start()
    await stopped_node.run("p", container(env=[{"name": "A", "value": "$(DB_SERVICE_HOST)"}]))
    assert stopped_node.runtime.configs["p", "main"].env["A"] == "10.0.0.7"


async def debug(node):
    node.api.patch("pods", "p", {"spec": {"ephemeralContainers": [container("debug")]}})
    await until(lambda: "running" in debugger(node)["state"])


def debugger(node):
    return node.status("p").get("ephemeralContainerStatuses", [{"state": {}}])[0]


async def test_an_ephemeral_container_runs_once_and_has_no_say_in_the_pods_state(node):
    await node.run("p", container(cpu=1))
    await debug(node)
    assert not debugger(node)["ready"]
    node.change("p", container(cpu=2))
    await until(lambda: node.main("p")["resources"]["limits"]["cpu"] == "2")
    node.runtime.exit("p", "debug", 1)
    await until(lambda: "terminated" in debugger(node)["state"])
    await node.stop()
    await node.start()
    await settled(node)
    assert node.runtime.started == ["main", "debug"]
    assert is_ready(node)


async def test_an_ephemeral_container_starts_in_a_stuck_pod_and_ends_with_the_pod(node):
    node.create("p", initContainers=[container("stuck")], restartPolicy="Never")
    await node.running("p", "stuck")
    await debug(node)
    await node.stop()
    await node.start()
    node.runtime.exit("p", "stuck", 1)
    await node.phase("p", "Failed")
    assert "terminated" in debugger(node)["state"]
