"""`resources` and `explain` from afar, on the real kubelet with the chart's exporter.

It needs `helm` and containerd on PATH.
"""

import asyncio
import json
import subprocess
import sys

import yaml

from kubeletkit.cluster import ClusterOptions, local_cluster
from kubeletkit.deviceplugin import Allocation, Device, DevicePlugin

from .clusters import ROOT_ONLY, kubectl, run_pod
from .deployments import ROOT, TIMEOUT, install, rolled_out

CLEAR, SPELT = "\x1b[2J", r"\x1b[2J"
MACHINE = """
version: 1
sockets: 2
coresPerSocket: 2
threadsPerCore: 2
memory: 16Gi
devices: [{name: gpu, count: 2, driver: gpu.example.com}]
"""
CONFIG = {
    "cpuManagerPolicy": "static",
    "reservedSystemCPUs": "0,4",
    "memoryManagerPolicy": "Static",
    "evictionHard": {"memory.available": "100Mi"},
    "reservedMemory": [{"numaNode": 0, "limits": {"memory": "100Mi"}}],
    "topologyManagerPolicy": "single-numa-node",
    "nodeStatusUpdateFrequency": "1s",
}
CLAIM = """
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata: {name: gpu}
spec:
  devices:
    requests:
      - name: gpu
        exactly:
          deviceClassName: gpu.example.com
          selectors:
            - cel: {expression: 'device.attributes["resource.kubernetes.io"].numaNode == 1'}
"""


class Cards(DevicePlugin):
    """One on each NUMA node. The second allocation fails."""

    resource = "example.com/card"
    allocated = False

    def devices(self):
        return [Device("a", numa_nodes=[0]), Device(f"b{CLEAR}", numa_nodes=[1])]

    def allocate(self, devices):
        if self.allocated:
            raise RuntimeError(f"jammed{CLEAR}")
        self.allocated = True
        return Allocation()


def guaranteed(cpus):
    return {"limits": {"cpu": cpus, "memory": "64Mi", Cards.resource: 1}}


def reject(cluster, name, cpus):
    main = {"name": "c", "image": "kubeletkit.invalid/host", "resources": guaranteed(cpus)}
    spec = {"nodeName": cluster.node_name, "containers": [main]}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
    kubectl(cluster, "create", "--validate=false", "-f-", stdin=json.dumps(pod))
    kubectl(cluster, "wait", "--for=jsonpath={.status.phase}=Failed", f"pod/{name}", TIMEOUT)


def as_member_of(cluster, group):
    """Runs the command as a user who is only in `group`, and returns all that it prints."""
    config = yaml.safe_load(cluster.kubeconfig.read_text())
    config["users"][0]["user"] |= {"as": "someone", "as-groups": [group]}
    kubeconfig = cluster.kubeconfig.with_name(f"{group}.kubeconfig")
    kubeconfig.write_text(json.dumps(config))

    def run(*words):
        command = [sys.executable, "-m", "kubeletkit.cli", *words, f"--kubeconfig={kubeconfig}"]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        assert done.returncode == 0, done.stdout
        assert "\x1b" not in done.stdout
        return done.stdout

    return run


def cells(text):
    return [line.split() for line in text.splitlines()]


def set_the_scene(cluster):
    kubectl(cluster, "apply", "-nkube-system", f"-f{ROOT}/deploy/reader.yaml")
    smaller = ("--clusterrole=kubeletkit-reader", "--group=no-proxy")
    kubectl(cluster, "create", "clusterrolebinding", "smaller", *smaller)
    image = {"image": "kubeletkit.invalid/host", "command": ["python", "-m", "kubeletkit.cli"]}
    install(cluster, "exporter", image)
    both = r"--for=jsonpath={.status.allocatable.example\.com/card}=2"
    kubectl(cluster, "wait", both, f"node/{cluster.node_name}", TIMEOUT)
    kubectl(cluster, "apply", "-f-", stdin=CLAIM)
    claims = {"resourceClaims": [{"name": "gpu", "resourceClaimName": "gpu"}]}
    # Only NUMA node 1 has three CPUs to give.
    run_pod(cluster, "train", claims, resources=guaranteed(3) | {"claims": [{"name": "gpu"}]})
    reject(cluster, "apart", cpus=3)
    reject(cluster, "jammed", cpus=1)
    rolled_out(cluster, "exporter")


def check(cluster):
    reader = as_member_of(cluster, "kubeletkit-readers")
    assert cells(reader("resources", "list")) == cells(
        f"""NODE NAMESPACE POD CONTAINER RESOURCE NUMA ASSIGNED
        kubeletkit default train c cpu              1 2-3,6
        kubeletkit default train c example.com/card 1 b{SPELT}
        kubeletkit default train c memory           1 64Mi
        kubeletkit default train c claim:gpu        1 gpu.example.com/kubeletkit/gpu-1"""
    )
    free = cells(reader("resources", "free", f"--node={cluster.node_name}"))
    assert ["kubeletkit", "0", "gpu.example.com", "1", "1", "gpu-0"] in free
    assert ["kubeletkit", "1", "cpu", "1", "4", "7"] in free
    drawn = reader("resources", "map")
    assert all(text in drawn for text in ("0 ## ··", "2 AA A·", "A gpu-1", f"A b{SPELT}")), drawn
    why = reader("explain", "apart")
    assert "NUMA 0: 2 CPUs free, 3 needed" in why
    assert "no example.com/card free" in why
    assert "may not" not in why
    assert f"jammed{SPELT}" in reader("explain", "jammed")

    smaller = as_member_of(cluster, "no-proxy")
    missing = "you may not get pods/proxy in namespace kube-system"
    listed = smaller("resources", "list")
    assert missing in listed
    assert "gpu.example.com/kubeletkit/gpu-1" in listed
    assert missing in smaller("explain", "apart")


@ROOT_ONLY
async def test_the_role_in_deploy_is_enough_and_a_smaller_one_is_told_what_it_lacks(tmp_path):
    (machine := tmp_path / "machine.yaml").write_text(MACHINE)
    options = ClusterOptions(node="kubelet", machine=str(machine), config=CONFIG)
    async with local_cluster(options) as cluster, Cards().serve(paths=cluster.paths):
        # The plugin answers on this loop, so the commands may not block it.
        await asyncio.to_thread(set_the_scene, cluster)
        await asyncio.to_thread(check, cluster)
