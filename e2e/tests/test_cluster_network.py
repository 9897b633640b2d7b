"""Three nodes and their network: on either kind of node, and as an ordinary user."""

import asyncio
import base64
import json
import os
import signal
import socket
import subprocess
import tempfile

import pytest

from kubeletkit.cluster import Cluster
from kubeletkit.core import UsageError

from .clusters import (
    AS_ORDINARY_USER,
    PATIENCE,
    ROOT_ONLY,
    alive,
    command,
    family,
    host_state,
    kubectl,
    listeners,
    supervisor_pid,
    until,
)
from .registry import tiny_image

NAMES = FIRST, SECOND, THIRD = "kubeletkit", "kubeletkit-2", "kubeletkit-3"

# Port 8080 says who answered whom, and 8443 is a webhook that refuses everything.
SERVER = """
import json, os, socketserver, ssl, threading
from http.server import BaseHTTPRequestHandler
class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(f"{os.environ['IP']} {self.client_address[0]}")
    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = {"message": "refused by " + os.environ["IP"]}
        review["response"] = {"uid": review["request"]["uid"], "status": status}
        self.answer(json.dumps(review))
    def answer(self, text):
        self.wfile.write(b"HTTP/1.0 200 OK\\r\\n\\r\\n" + text.encode())
open("/tmp/pem", "w").write(os.environ["PEM"])
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("/tmp/pem")
webhook = socketserver.ThreadingTCPServer(("", 8443), Handler)
webhook.socket = tls.wrap_socket(webhook.socket, server_side=True)
threading.Thread(target=webhook.serve_forever).start()
socketserver.ThreadingTCPServer(("", 8080), Handler).serve_forever()
"""

GET = """
import socket, sys
try:
    with socket.create_connection(sys.argv[1:], 5) as connection:
        connection.sendall(b"GET / HTTP/1.0\\r\\n\\r\\n")
        print(connection.makefile().readlines()[-1])
except OSError as error:
    print(error.strerror)
"""


@pytest.fixture(
    scope="module", params=["builtin", "ordinary user", pytest.param("kubelet", marks=ROOT_ONLY)]
)
def cluster(request):
    """Has a server on each node. In the end it is taken down or killed, and must leave nothing."""
    before, ordinary = host_state(), request.param == "ordinary user"
    flags = ["--node=kubelet"] if request.param == "kubelet" else [f"--machine={THIRD}=1x3x1"]
    with tempfile.TemporaryDirectory(prefix="kk-", dir="/tmp") as scratch:
        user, place = AS_ORDINARY_USER * ordinary, f"--dir={scratch}/c"
        subprocess.run([*user, *command("up", place, "--nodes=3", *flags)], check=True)
        cluster = Cluster.open(f"{scratch}/c")
        try:
            assert not any(cluster.log(name).exists() for name in ("kube-proxy", "coredns"))
            create(cluster, *(server(cluster, name, name) for name in NAMES))
            wait_until_ready(cluster)
            yield cluster
            members = family(supervisor := supervisor_pid(cluster))
            assert {host for host, _ in listeners(members)} == {"127.0.0.1"}
            assert host_state() == before
            if ordinary:
                os.kill(supervisor, signal.SIGKILL)
                asyncio.run(until(lambda: not alive(members)))
        finally:
            subprocess.run([*user, *command("down", place)], check=True)
    cgroups = [p for n in cluster.nodes.values() if n.cgroup for p in n.cgroup.directories.values()]
    assert [*alive(members), *filter(os.path.exists, cgroups)] == []
    assert host_state() == before


def create(cluster, *objects):
    listing = {"apiVersion": "v1", "kind": "List", "items": objects}
    kubectl(cluster, "create", "--validate=false", "-f-", stdin=json.dumps(listing))


def server(cluster, name, node, **spec):
    # The cluster's own certificate for extensions is good for any Service in kube-system.
    pem = "".join((cluster.directory / f"pki/extension.{e}").read_text() for e in ("crt", "key"))
    container = {
        "name": "c",
        "image": "kubeletkit.invalid/host",
        "imagePullPolicy": "Never",
        "command": ["python", "-c", SERVER],
        "env": [
            {"name": "IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
            {"name": "PEM", "value": pem},
        ],
        "ports": [] if spec else [{"containerPort": 8080, "hostPort": 30}],
        "readinessProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 1},
    }
    spec |= {"containers": [container], "nodeName": node, "terminationGracePeriodSeconds": 0}
    metadata = {"name": name, "namespace": "kube-system", "labels": {"name": name}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def service(name, pod, **spec):
    ports = [{"name": f"p{port}", "port": port, "targetPort": 8000 + port} for port in (80, 443)]
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": name, "namespace": "kube-system"},
        "spec": {"selector": {"name": pod}, "ports": ports, **spec},
    }


def in_system(cluster, *arguments):
    return kubectl(cluster, "--namespace=kube-system", *arguments)


def wait_until_ready(cluster):
    in_system(cluster, "wait", "--for=condition=Ready", "pods", "--all", f"--timeout={PATIENCE}s")


def status(cluster, pod):
    return json.loads(in_system(cluster, "get", "pod", pod, "-ojson"))["status"]


def ip(cluster, pod):
    return status(cluster, pod)["podIP"]


def get(cluster, pod, host, port):
    """Returns the words of the answer, or of the error."""
    return in_system(cluster, "exec", pod, "--", "python", "-c", GET, host, str(port)).split()


async def reaches(cluster, pod, host, port, target):
    wanted = ip(cluster, target)
    await until(lambda: get(cluster, pod, host, port)[0] == wanted)


def test_each_node_has_its_own_address_folders_cgroups_and_machine(cluster):
    listed = json.loads(kubectl(cluster, "get", "nodes", "-ojson"))["items"]
    addresses = {n["metadata"]["name"]: n["status"]["addresses"][0]["address"] for n in listed}
    assert addresses == {name: node.address for name, node in cluster.nodes.items()}
    assert (tuple(cluster.nodes), cluster.nodes[FIRST].paths) == (NAMES, cluster.paths)
    for name, node in cluster.nodes.items():
        uid = in_system(cluster, "get", "pod", name, "-ojsonpath={.metadata.uid}")
        assert os.listdir(node.paths.root / "pods") == [uid]
        assert not node.cgroup or len(list(node.cgroup.directory("cpu").rglob("pod*"))) == 1
    if cluster.options.node == "builtin":
        cpus = [int(node["status"]["capacity"]["cpu"]) for node in listed]
        assert cpus[2] == 3
        assert cpus[0] == cpus[1]


def test_pods_reach_each_other_across_nodes_and_see_who_calls(cluster):
    first, third = ip(cluster, FIRST), ip(cluster, THIRD)
    assert get(cluster, FIRST, third, 8080) == [third, first]
    assert f"{first}\t{FIRST}\n" in in_system(cluster, "exec", FIRST, "--", "cat", "/etc/hosts")


def test_a_pod_does_not_reach_the_machine(cluster):
    with socket.create_server(("127.0.0.1", 0)) as machine:
        for host in ("127.0.0.1", cluster.nodes[FIRST].address):
            assert get(cluster, FIRST, host, machine.getsockname()[1]) == ["Connection", "refused"]


async def test_a_host_port_leads_from_the_nodes_address_to_the_pod(cluster):
    for caller in (FIRST, SECOND):
        await reaches(cluster, caller, cluster.nodes[SECOND].address, 30, SECOND)


async def test_services_have_names_and_carry_traffic_even_to_the_caller_itself(cluster):
    create(cluster, service("web", THIRD), service("headless", SECOND, clusterIP="None"))
    await reaches(cluster, FIRST, "web", 80, THIRD)
    await reaches(cluster, THIRD, "web.kube-system.svc.cluster.local", 80, THIRD)
    await reaches(cluster, FIRST, "headless.kube-system", 8080, SECOND)
    assert get(cluster, FIRST, "nowhere.invalid", 80) == ["Name", "or", "service", "not", "known"]
    # kube-proxy leaves the API server's address alone, which refuses plain HTTP in these words.
    assert get(cluster, FIRST, "kubernetes.default", 443)[-2:] == ["HTTPS", "server."]


async def test_a_host_network_pod_is_on_its_nodes_network_which_has_no_route_out(cluster):
    spec = {"hostNetwork": True, "dnsPolicy": "ClusterFirstWithHostNet"}
    create(cluster, server(cluster, "agent", SECOND, **spec), service("first", FIRST))
    wait_until_ready(cluster)
    assert ip(cluster, "agent") == cluster.nodes[SECOND].address
    await reaches(cluster, FIRST, ip(cluster, "agent"), 8080, "agent")
    await reaches(cluster, "agent", "first", 80, FIRST)
    assert get(cluster, "agent", "kubernetes.default", 443)[-2:] == ["HTTPS", "server."]
    routes = in_system(cluster, "exec", "agent", "--", "cat", "/proc/net/route").splitlines()[1:]
    starts = {tuple(reversed(bytes.fromhex(route.split()[1])))[:2] for route in routes}
    assert starts == {(10, 96), (10, 244), (192, 0)}


async def test_the_api_server_reaches_a_webhook_behind_a_service_and_proxies_to_pods(cluster):
    authority = base64.b64encode((cluster.directory / "pki/ca.crt").read_bytes()).decode()
    rule = {"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"]}
    webhook = {
        "name": "refuse.example.com",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "rules": [rule | {"resources": ["secrets"]}],
        "clientConfig": {
            "caBundle": authority,
            "service": {"namespace": "kube-system", "name": "hook"},
        },
    }
    configuration = {
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "ValidatingWebhookConfiguration",
        "metadata": {"name": "refuse"},
        "webhooks": [webhook],
    }
    create(cluster, service("hook", SECOND), configuration)
    second = ip(cluster, SECOND)

    def is_refused():
        try:
            kubectl(cluster, "create", "secret", "generic", "s", "--dry-run=server")
        except AssertionError as error:
            return f"refused by {second}" in str(error)
        return False

    await until(is_refused)
    for target in (f"pods/{SECOND}:8080", "services/hook:p80"):
        answer = kubectl(cluster, "get", "--raw", f"/api/v1/namespaces/kube-system/{target}/proxy/")
        assert answer.split()[0] == second


async def test_one_node_restarts_or_reboots_and_the_others_run_on(cluster):
    def pids():
        return [cluster.pid(node.component) for node in cluster.nodes.values()]

    create(cluster, service("third", THIRD))
    before, address = pids(), ip(cluster, THIRD)
    await cluster.restart_node(THIRD, kill=True, config={"maxPods": 17})
    assert (cluster.options.config, cluster.options.configs) == ({}, {THIRD: {"maxPods": 17}})
    assert get(cluster, FIRST, address, 8080)[0] == ip(cluster, THIRD) == address

    marks = [node.paths.cdi / "mark" for node in cluster.nodes.values()]
    for mark in marks:
        mark.touch()
    reboot = command("restart-node", "--name", THIRD, "--reboot", "--dir", cluster.directory)
    subprocess.run(reboot, check=True)
    assert [mark.exists() for mark in marks] == [True, True, False]
    assert [old == new for old, new in zip(before, pids(), strict=True)] == [True, True, False]
    await until(lambda: status(cluster, THIRD)["containerStatuses"][0]["restartCount"])
    wait_until_ready(cluster)
    assert status(cluster, THIRD)["podIPs"] == [{"ip": ip(cluster, THIRD)}]
    await reaches(cluster, FIRST, "third", 80, THIRD)
    await reaches(cluster, THIRD, "third", 80, THIRD)
    await reaches(cluster, FIRST, cluster.nodes[THIRD].address, 30, THIRD)
    with pytest.raises(UsageError, match="no node 'other', only kubeletkit, kubeletkit-2"):
        await cluster.restart_node("other")


async def test_a_loaded_image_reaches_every_node(cluster, tmp_path):
    (archive := tmp_path / "image.tar").write_bytes(tiny_image())
    await cluster.load(archive, "example.com/loaded:1")
    for node in NAMES:
        pod = server(cluster, f"loaded-{node}", node, restartPolicy="Never")
        pod["spec"]["containers"] = [
            {
                "name": "c",
                "image": "example.com/loaded:1",
                "imagePullPolicy": "Never",
                "args": ["cat"],
            }
        ]
        pod["metadata"]["namespace"] = "default"
        create(cluster, pod)
    succeeded = "--for=jsonpath={.status.phase}=Succeeded"
    kubectl(cluster, "wait", succeeded, "pods", "--all", f"--timeout={PATIENCE}s")
