"""The example DRA driver, applied with kubectl from its own manifests."""

import asyncio
import json
from pathlib import Path

import pytest
import yaml

from kubeletkit.cluster import ClusterOptions, local_cluster

from .clusters import NODES, kubectl

EXAMPLE = Path(__file__).parents[2] / "examples/dra-driver"
PATIENCE = "--timeout=300s"


def daemon_set():
    """The manifest, with the source in place of an image built from it."""
    manifest = yaml.safe_load((EXAMPLE / "daemonset.yaml").read_text())
    manifest["spec"]["template"]["spec"]["containers"][0] |= {
        "image": "kubeletkit.invalid/host",
        "imagePullPolicy": "Never",
        "command": ["python3", "-c", (EXAMPLE / "driver.py").read_text()],
    }
    return json.dumps(manifest)


def serve_pods_through_a_rollout(cluster):
    def rollout(verb, *flags):
        kubectl(cluster, "-nkube-system", "rollout", verb, "daemonset/widget-driver", *flags)

    def slices():
        return kubectl(cluster, "get", "resourceslices", "-ojsonpath={..uid} {..generation}")

    def run_the_pod():
        kubectl(cluster, "apply", f"-f{EXAMPLE}/pod.yaml")
        done = "--for=jsonpath={.status.phase}=Succeeded"
        kubectl(cluster, "wait", done, "pod/widget-claimer", PATIENCE)
        assert kubectl(cluster, "logs", "widget-claimer") == "I have /dev/widget2 in mode fast\n"
        kubectl(cluster, "delete", "pod/widget-claimer", PATIENCE)

    kubectl(cluster, "apply", f"-f{EXAMPLE}/rbac.yaml", f"-f{EXAMPLE}/deviceclass.yaml")
    kubectl(cluster, "apply", "-f-", stdin=daemon_set())
    rollout("status", PATIENCE)
    run_the_pod()
    before = slices()
    rollout("restart")
    rollout("status", PATIENCE)
    run_the_pod()
    assert slices() == before
    assert list((cluster.paths.plugins / "widgets.example.com/scratch").iterdir()) == []


@pytest.mark.parametrize("node", NODES)
async def test_it_serves_a_pod_before_and_after_a_rollout_that_leaves_its_slices_alone(node):
    async with local_cluster(ClusterOptions(node=node)) as cluster:
        await asyncio.to_thread(serve_pods_through_a_rollout, cluster)
