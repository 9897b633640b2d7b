"""What a running local cluster offers, on either node."""

import contextlib
import http.client
import json
import ssl
import subprocess

import pytest

from kubeletkit.cluster import ClusterError, ClusterOptions, local_cluster
from kubeletkit.core import KubeletKitError, UsageError

from .clusters import (
    NODES,
    ROOT_ONLY,
    command,
    container_status,
    family,
    kubectl,
    listeners,
    run_pod,
    supervisor_pid,
    until,
)

ASK_THE_API = """
import os, ssl, urllib.error, urllib.request
secrets = "/var/run/secrets/kubernetes.io/serviceaccount/"
server = "https://{KUBERNETES_SERVICE_HOST}:{KUBERNETES_SERVICE_PORT}".format(**os.environ)
headers = {"Authorization": "Bearer " + open(secrets + "token").read()}
context = ssl.create_default_context(cafile=secrets + "ca.crt")
for path in ("/version", "/api/v1/secrets"):
    try:
        request = urllib.request.Request(server + path, headers=headers)
        print(urllib.request.urlopen(request, context=context).status)
    except urllib.error.HTTPError as error:
        print(error.code)
"""


def anonymous_get(port, path, tls):
    """Returns the status, or None if the server ends the connection without one."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    connection = (
        http.client.HTTPSConnection("127.0.0.1", port, context=context, timeout=60)
        if tls
        else http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    )
    refused = (ConnectionError, ssl.SSLError, http.client.HTTPException)
    with contextlib.closing(connection), contextlib.suppress(*refused):
        connection.request("GET", path)
        return connection.getresponse().status
    return None


@pytest.mark.parametrize("node", NODES)
async def test_every_port_is_on_loopback_and_refuses_an_unauthenticated_caller(node):
    async with local_cluster(ClusterOptions(node=node)) as cluster:
        found = listeners(family(supervisor_pid(cluster)))
        assert {host for host, _ in found} == {"127.0.0.1"}
        for _, port in found:
            for path in ("/", "/healthz", "/version", "/metrics", "/pods", "/api/v1/pods"):
                assert anonymous_get(port, path, tls=True) in (None, 401, 403), (port, path)
                assert anonymous_get(port, path, tls=False) in (None, 400), (port, path)
        assert cluster.directory.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("node", NODES)
async def test_a_pod_has_logs_exec_and_the_api_with_its_accounts_rights(node):
    async with local_cluster(ClusterOptions(node=node)) as cluster:
        run_pod(cluster)
        await until(lambda: kubectl(cluster, "logs", "p") == "started\n")
        answers = kubectl(cluster, "exec", "p", "--", "python", "-c", ASK_THE_API)
        assert answers.split() == ["200", "403"]


@pytest.mark.parametrize("node", NODES)
async def test_containers_survive_any_restart_but_not_a_reboot(node):
    async with local_cluster(ClusterOptions(node=node)) as cluster:
        run_pod(cluster)
        kubectl(cluster, "exec", "p", "--", "touch", "/tmp/mark")
        (spec := cluster.paths.cdi / "left-over").touch()
        before = cluster.pid("node")
        await cluster.restart_node()
        assert cluster.pid("node") not in (None, before)
        for component in (await cluster.status()).components:
            await cluster.restart(component.name, kill=True)
        run_pod(cluster, "later")
        assert kubectl(cluster, "exec", "p", "--", "ls", "/tmp/mark") == "/tmp/mark\n"
        assert spec.exists()
        await cluster.restart_node(reboot=True)
        assert not spec.exists()
        await until(lambda: container_status(cluster)["restartCount"] == 1)


@pytest.mark.parametrize("node", NODES)
async def test_the_node_takes_a_new_configuration_and_keeps_it_over_a_bad_one(node):
    def max_pods():
        return kubectl(cluster, "get", "node", "kubeletkit", "-ojsonpath={.status.capacity.pods}")

    async with local_cluster(ClusterOptions(node=node)) as cluster:
        seen = []
        await cluster.restart_node(
            config={"maxPods": 17}, while_stopped=lambda: seen.append(cluster.pid("node"))
        )
        assert seen == [None]
        await until(lambda: max_pods() == "17")
        with pytest.raises((ClusterError, UsageError), match="nonsense"):
            await cluster.restart_node(config={"cpuManagerPolicy": "nonsense"})
        assert cluster.options.config == {"maxPods": 17}
        assert (await cluster.status()).node_ready


async def test_a_feature_gate_restarts_what_knows_it_and_nothing_else():
    def pids():
        return {name: cluster.pid(name) for name in ("etcd", "apiserver", "node")}

    def changed(before):
        return {name for name, pid in pids().items() if pid != before[name]}

    allocated_pods = ("get", "--raw", "/api/v1/nodes/kubeletkit/proxy/allocatedPods")
    async with local_cluster() as cluster:
        kubectl(cluster, *allocated_pods)
        before = pids()
        await cluster.set_feature_gates({"KubeletAllocatedPodsEndpoint": False})
        assert changed(before) == {"node"}
        with pytest.raises(AssertionError):
            kubectl(cluster, *allocated_pods)

        before = pids()
        with pytest.raises(UsageError, match="unrecognized feature gate: NoSuchGate"):
            await cluster.set_feature_gates({"NoSuchGate": True})
        assert changed(before) == set()

        switch = command("feature-gates", "DRAConsumableCapacity=true", "--dir", cluster.directory)
        subprocess.run(switch, check=True)
        assert changed(before) == {"apiserver"}  # The node has no part in this gate.
        assert len(cluster.options.feature_gates) == 2
        metrics = kubectl(cluster, "get", "--raw", "/metrics")
        assert 'name="DRAConsumableCapacity",stage="ALPHA"} 1' in metrics


async def test_two_clusters_run_at_once_and_one_outlives_the_other():
    async with local_cluster(ClusterOptions(machine="2x4x2")) as first:
        async with local_cluster() as second:
            run_pod(first, "first")
            run_pod(second, "second")
            assert kubectl(second, "get", "pods", "-oname") == "pod/second\n"
        assert kubectl(first, "exec", "first", "--", "echo", "alive") == "alive\n"
        (node,) = json.loads(kubectl(first, "get", "nodes", "-ojson"))["items"]
        assert node["status"]["capacity"]["cpu"] == "16"


async def test_a_new_namespace_gets_its_service_account_and_authority():
    async with local_cluster(ClusterOptions(node=None)) as cluster:
        kubectl(cluster, "create", "namespace", "new")
        listing = ("get", "serviceaccounts,configmaps", "-oname", "--namespace=new")
        wanted = {"serviceaccount/default", "configmap/kube-root-ca.crt"}
        await until(lambda: set(kubectl(cluster, *listing).split()) == wanted)


async def test_another_folders_kubernetes_programs_are_used(tmp_path):
    async with local_cluster(ClusterOptions(node=None)) as cluster:
        pinned = cluster.kubectl.resolve().parent
    for name in ("kube-apiserver", "kube-scheduler", "kube-controller-manager"):
        (tmp_path / name).write_text(f'#!/bin/sh\necho >> "$0.ran"\nexec "{pinned / name}" "$@"\n')
        (tmp_path / name).chmod(0o755)
    async with local_cluster(ClusterOptions(node=None, kubernetes_bin=tmp_path)) as other:
        assert other.version == cluster.version
        await until(lambda: len(list(tmp_path.glob("*.ran"))) == 3)


@ROOT_ONLY
async def test_a_loaded_image_runs_under_its_new_name_on_either_node(tmp_path):
    async with local_cluster(ClusterOptions(node="kubelet")) as cluster:
        archive = tmp_path / "sleep.tar"
        archive.write_bytes((cluster.directory / "images/pause.tar").read_bytes())
        await load_and_run(cluster, archive)
    async with local_cluster() as cluster:
        await load_and_run(cluster, archive)


async def load_and_run(cluster, archive):
    assert await cluster.load(archive, "example.com/sleep:1") == ["example.com/sleep:1"]
    run_pod(cluster, image="example.com/sleep:1", command=None)
    with pytest.raises(KubeletKitError, match="cannot load"):
        await cluster.load(cluster.kubeconfig)
