"""A vendor's Helm chart on three nodes: it installs, rolls out and survives a drain.

It needs `helm` and `nft` on PATH.
"""

import json
import subprocess
from pathlib import Path

import pytest

from kubeletkit.cluster import Cluster

from .clusters import PATIENCE, ROOT_ONLY, command, helm, kubectl, kubectl_command
from .registry import local_registry, tiny_image

CHART = Path(__file__).with_name("chart")
WAIT = ("--wait", f"--timeout={PATIENCE}s")

# To the cluster this is a user with no privilege, who can still read the checkout and its Python.
AS_A_USER = ["unshare", "--user", "--map-user=1000", "--map-group=1000"]


@pytest.fixture
def registry(short_tmp):
    with local_registry(short_tmp / "registry") as registry:
        yield registry


@pytest.fixture(
    params=[
        pytest.param(("builtin", []), id="builtin"),
        pytest.param(("builtin", AS_A_USER), id="builtin-without-root", marks=ROOT_ONLY),
        pytest.param(("kubelet", []), id="kubelet", marks=ROOT_ONLY),
    ]
)
def cluster(request, short_tmp, registry):
    (node, user), folder = request.param, short_tmp / "cluster"
    up = command("up", "--dir", folder, "--node", node, "--nodes", "3")
    subprocess.run([*user, *up], check=True)
    yield Cluster.open(folder)
    subprocess.run([*user, *command("down", "--dir", folder)], check=True)


def ready_pods(cluster, app):
    pods = json.loads(kubectl(cluster, "get", "pods", f"-lapp={app}", "-ojson"))["items"]
    return {
        pod["metadata"]["name"]: pod["spec"]["nodeName"]
        for pod in pods
        if "deletionTimestamp" not in pod["metadata"]
        and any(status["ready"] for status in pod["status"].get("containerStatuses", ()))
    }


def agents_versions(cluster):
    pods = ready_pods(cluster, "agent").items()
    return {node: kubectl(cluster, "exec", pod, "--", "cat", "/version") for pod, node in pods}


def answering_webhook(cluster):
    create = ("create", "configmap", "widget", "--dry-run=server")
    return kubectl(cluster, *create, "-ojsonpath={.data.by}")


def drain(node):
    return ("drain", node, "--ignore-daemonsets", f"--timeout={PATIENCE}s")


def test_a_chart_installs_rolls_out_and_survives_a_drain(cluster, registry):
    old, new = (registry.push(f"agent:{n}", tiny_image({"/version": n})) for n in "12")

    helm(cluster, "install", "widgets", CHART, f"--set=image={old}", *WAIT)
    assert answering_webhook(cluster) in ready_pods(cluster, "webhook")
    kubectl(cluster, "rollout", "status", "daemonset/agent", f"--timeout={PATIENCE}s")
    assert agents_versions(cluster) == dict.fromkeys(cluster.nodes, "1")

    helm(cluster, "upgrade", "widgets", CHART, f"--set=image={new}", *WAIT)
    kubectl(cluster, "rollout", "status", "daemonset/agent", f"--timeout={PATIENCE}s")
    assert agents_versions(cluster) == dict.fromkeys(cluster.nodes, "2")
    for node in cluster.nodes.values():
        assert (node.paths.root / "widgets/stopped").read_text() == "1"  # By preStop, once.

    spare = min(cluster.nodes, key=list(ready_pods(cluster, "webhook").values()).count)
    for node in set(cluster.nodes) - {spare}:
        kubectl(cluster, *drain(node))
        kubectl(cluster, "rollout", "status", "deployment/webhook", f"--timeout={PATIENCE}s")
        assert answering_webhook(cluster) in ready_pods(cluster, "webhook")
    assert list(ready_pods(cluster, "webhook").values()) == [spare, spare]

    # The last replica has nowhere to go, so the budget keeps it.
    last = kubectl_command(cluster, *drain(spare))
    with subprocess.Popen(last, stderr=subprocess.PIPE, text=True) as draining:
        refused = any("disruption budget" in line for line in draining.stderr)
        draining.kill()
    assert refused
    assert spare in ready_pods(cluster, "webhook").values()

    helm(cluster, "uninstall", "widgets", *WAIT)
    assert kubectl(cluster, "get", "daemonsets,deployments,secrets", "-oname") == ""
