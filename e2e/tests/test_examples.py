"""The example plugin and driver as DaemonSets, from their own manifests and images.

KUBELETKIT_E2E_NODE=kubelet runs this on the real kubelet.
"""

import asyncio
import contextlib
import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml

from kubeletkit.cluster import ClusterOptions, local_cluster

from .clusters import command, kubectl, kubectl_command
from .images import write_image

EXAMPLES = Path(__file__).parents[2] / "examples"
PLUGIN, DRIVER = EXAMPLES / "device-plugin", EXAMPLES / "dra-driver"
NODE = os.environ.get("KUBELETKIT_E2E_NODE", "builtin")
PATIENCE = "--timeout=300s"


@pytest.fixture(scope="module")
def cluster():
    running = local_cluster(ClusterOptions(node=NODE))
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        yield runner.run(running.__aenter__())
        runner.run(running.__aexit__(None, None, None))


def install(cluster, example, folder, *manifests):
    """Loads the example's image and applies its manifests. Returns the DaemonSet's name."""
    daemon_set = yaml.safe_load((example / "daemonset.yaml").read_text())
    (container,) = daemon_set["spec"]["template"]["spec"]["containers"]
    write_image(archive := folder / "image.tar", container["image"], example)
    load = command("load", f"--dir={cluster.directory}", archive)
    assert subprocess.check_output(load, text=True).split() == [container["image"]]
    archive.unlink()
    kubectl(cluster, "apply", *(f"-f{example / name}" for name in (*manifests, "daemonset.yaml")))
    rollout(cluster, "status", daemon_set["metadata"]["name"], PATIENCE)
    return daemon_set["metadata"]["name"]


def rollout(cluster, verb, name, *flags):
    kubectl(cluster, "-nkube-system", "rollout", verb, f"daemonset/{name}", *flags)


def instances(cluster, name):
    found = kubectl(
        cluster, "-nkube-system", "get", "pods", f"-lapp.kubernetes.io/name={name}", "-ojson"
    )
    return {pod["metadata"]["name"]: pod["status"] for pod in json.loads(found)["items"]}


def replace_instance(cluster, name):
    (old,) = instances(cluster, name)
    rollout(cluster, "restart", name)
    kubectl(cluster, "-nkube-system", "wait", "--for=delete", f"pod/{old}", PATIENCE)
    rollout(cluster, "status", name, PATIENCE)
    (status,) = instances(cluster, name).values()
    assert [(c["ready"], c["restartCount"]) for c in status["containerStatuses"]] == [(True, 0)]


def run_pod(cluster, example, name):
    """Runs the example's pod to its end, and returns what it printed."""
    kubectl(cluster, "apply", f"-f{example}/pod.yaml")
    kubectl(cluster, "wait", "--for=jsonpath={.status.phase}=Succeeded", f"pod/{name}", PATIENCE)
    printed = kubectl(cluster, "logs", name)
    kubectl(cluster, "delete", f"pod/{name}", PATIENCE)
    return printed


@contextlib.contextmanager
def widget_counts(cluster):
    """Gives a list that ends up with every (capacity, allocatable) that the node has shown."""
    counts = [f"{{.status.{key}.example\\.com/widget}}" for key in ("capacity", "allocatable")]
    arguments = ["get", "nodes", "--watch", f'-ojsonpath={" ".join(counts)}{{"\\n"}}']
    words = kubectl_command(cluster, *arguments)
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as watch:
        try:
            yield (seen := [tuple(watch.stdout.readline().split())])
            assert watch.poll() is None
        finally:
            watch.terminate()
        seen += [tuple(line.split()) for line in watch.stdout]


def wait_for_widgets(cluster):
    both = r"--for=jsonpath={.status.allocatable.example\.com/widget}=2"
    kubectl(cluster, "wait", both, f"node/{cluster.node_name}", PATIENCE)


def test_the_plugin_serves_a_pod_and_keeps_its_resource_through_a_rollout(cluster, tmp_path):
    name = install(cluster, PLUGIN, tmp_path)
    assert run_pod(cluster, PLUGIN, "widget-user") in ("I have w0\n", "I have w1\n")
    with widget_counts(cluster) as seen:
        replace_instance(cluster, name)
        wait_for_widgets(cluster)
        assert run_pod(cluster, PLUGIN, "widget-user") in ("I have w0\n", "I have w1\n")
    print("capacity and allocatable:", seen)
    # Before 1.37, a kubelet drops the resource until the survivor has registered again.
    gap = {("2", "0")} if NODE == "kubelet" else set()
    assert set(seen) - gap == {("2", "2")}
    assert seen[-1] == ("2", "2")


def test_the_driver_serves_a_pod_and_keeps_its_slices_through_a_rollout(cluster, tmp_path):
    def slices():
        fields = "{.items[*].metadata.uid} {.items[*].metadata.generation}"
        return kubectl(cluster, "get", "resourceslices", f"-ojsonpath={fields}").split()

    name = install(cluster, DRIVER, tmp_path, "rbac.yaml", "deviceclass.yaml")
    assert run_pod(cluster, DRIVER, "widget-claimer") == "I have /dev/widget2 in mode fast\n"
    assert (before := slices())
    replace_instance(cluster, name)
    assert run_pod(cluster, DRIVER, "widget-claimer") == "I have /dev/widget2 in mode fast\n"
    assert slices() == before
    assert list((cluster.paths.plugins / "widgets.example.com/scratch").iterdir()) == []
