"""The accelerator example from its own manifests and image, under its own service accounts.

KUBELETKIT_E2E_NODE=kubelet runs this on the real kubelet, and KUBELETKIT_E2E_KUBERNETES_BIN on the
programs in that folder. From 1.36 on, the API server checks the rules on `resourceclaims/driver`.
"""

import asyncio
import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from kubeletkit.cluster import ClusterOptions, local_cluster

from .clusters import command, kubectl, kubectl_command
from .images import write_image

EXAMPLE = Path(__file__).parents[2] / "examples/dra-accelerator"
NODE = os.environ.get("KUBELETKIT_E2E_NODE", "builtin")
PROGRAMS = os.environ.get("KUBELETKIT_E2E_KUBERNETES_BIN")
PATIENCE = "--timeout=600s"
IN_ITS_NAMESPACE = "--namespace=accelerator"


def gates_in_the_readme():
    gates = re.findall(r"(\w+)=true", (EXAMPLE / "README.md").read_text())
    return {gate: True for gate in gates if NODE == "builtin" or "Workload" not in gate}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    options = ClusterOptions(
        node=NODE,
        kubernetes_bin=PROGRAMS and Path(PROGRAMS),
        feature_gates=gates_in_the_readme(),
        nodes=2,
    )
    running = local_cluster(options)
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        started = runner.run(running.__aenter__())
        try:
            install(started, tmp_path_factory.mktemp("image") / "image.tar")
            yield started
        finally:
            runner.run(running.__aexit__(None, None, None))


def install(cluster, archive):
    write_image(archive, "example.com/accelerator-driver:1", EXAMPLE)
    subprocess.run(command("load", f"--dir={cluster.directory}", archive), check=True)
    archive.unlink()
    apply(cluster, "rbac.yaml", "deviceclasses.yaml", "daemonset.yaml", "fabric.yaml")
    for workload in ("daemonset/accelerator-driver", "deployment/accelerator-fabric"):
        kubectl(cluster, IN_ITS_NAMESPACE, "rollout", "status", workload, PATIENCE)


def apply(cluster, *manifests):
    kubectl(cluster, "apply", *(f"-f{EXAMPLE / name}" for name in manifests))


def get(cluster, *what):
    return json.loads(kubectl(cluster, "get", *what, "-ojson"))


def first_lines(cluster, pod, count):
    """A pod can be Ready before it has printed anything."""
    follow = kubectl_command(cluster, "logs", "--follow", pod)
    with subprocess.Popen(follow, stdout=subprocess.PIPE, text=True) as logs:
        try:
            return [logs.stdout.readline().strip() for _ in range(count)]
        finally:
            logs.terminate()


def wait_for_status(cluster, device, ready):
    found = f'{{.status.devices[?(@.device=="{device}")].conditions[0].status}}'
    kubectl(cluster, "wait", f"--for=jsonpath={found}={ready}", "resourceclaim/inference", PATIENCE)


def assert_nothing_was_refused(cluster):
    for pod in get(cluster, IN_ITS_NAMESPACE, "pods")["items"]:
        log = kubectl(cluster, IN_ITS_NAMESPACE, "logs", pod["metadata"]["name"])
        assert not re.search("(?i)forbidden|Traceback|API server drops", log), log


def test_a_pod_gets_aligned_devices_with_status_and_is_evicted_when_its_card_breaks(cluster):
    apply(cluster, "pod.yaml")
    kubectl(cluster, "wait", "--for=condition=Ready", "pod/inference", PATIENCE)
    results = get(cluster, "resourceclaim/inference")["status"]["allocation"]["devices"]["results"]
    gpu, half, nic = (result["device"] for result in results)
    files, *variables = first_lines(cluster, "inference", 3)

    assert sorted(files.split()) == sorted(f"/dev/{name}" for name in (gpu, half, nic))
    assert sorted(line.partition("=")[2] for line in variables) == [
        "100% in short slices",
        "25% in long slices",
    ]
    assert gpu[4] != half[4]
    assert int(gpu[4]) // 2 == int(half[4]) // 2 == int(nic[4])
    for device in (gpu, half, nic):
        wait_for_status(cluster, device, ready=True)

    faults = cluster.nodes[results[0]["pool"]].paths.plugins / "gpu.example.com/faults"
    faults.mkdir()
    (faults / gpu).touch()
    kubectl(cluster, "wait", "--for=delete", "pod/inference", PATIENCE)
    assert_nothing_was_refused(cluster)


@pytest.mark.skipif(NODE != "builtin", reason="group.yaml is for the PodGroup layer")
def test_the_trainers_share_a_channel_across_nodes_until_their_group_goes(cluster):
    apply(cluster, "group.yaml")
    kubectl(cluster, "rollout", "status", "deployment/trainers", PATIENCE)
    trainers = get(cluster, "pods", "-lapp=trainer")["items"]
    claim = get(cluster, "podgroup/trainers")["status"]["resourceClaimStatuses"][0]

    assert {pod["spec"]["nodeName"] for pod in trainers} == set(cluster.nodes)
    for pod in trainers:
        (line,) = first_lines(cluster, pod["metadata"]["name"], 1)
        assert re.fullmatch(rf"/dev/gpu-\d in default\.{claim['resourceClaimName']}", line)

    records = IN_ITS_NAMESPACE, "configmaps", "-lkubeletkit.dev/attachment-of"
    (record,) = get(cluster, *records)["items"]
    kubectl(cluster, "delete", f"-f{EXAMPLE}/group.yaml", PATIENCE)
    name = f"configmap/{record['metadata']['name']}"
    kubectl(cluster, IN_ITS_NAMESPACE, "wait", "--for=delete", name, PATIENCE)
    assert_nothing_was_refused(cluster)
