"""A machine file's devices, and a real node's configuration, on both nodes."""

import json

import pytest

from kubeletkit.cluster import ClusterOptions, local_cluster
from kubeletkit.core import UsageError

from .clusters import NODES, alive, family, kubectl, run_pod, supervisor_pid

MACHINE = """
version: 1
sockets: 2
coresPerSocket: 2
devices:
  - {name: nic, count: 2, resource: example.com/nic, pciAddress: ["0000:3b:00.0", "0000:af:00.0"]}
  - name: gpu
    count: 2
    driver: gpu.example.com
    pciAddress: ["0000:17:00.0", "0000:97:00.0"]
    capacity: {memory: 8Gi}
    partitions: [{name: half, count: 2, capacity: {memory: 4Gi}}]
"""
SMALLER = (
    "{version: 1, coresPerSocket: 4, devices: [{name: nic, count: 4, resource: example.com/nic}]}"
)
CLOUD = {
    "kubeletconfig": {
        "maxPods": 29,
        "authentication": {"x509": {"clientCAFile": "/etc/kubernetes/pki/ca.crt"}},
        "cgroupDriver": "systemd",
        "staticPodPath": "/etc/kubernetes/manifests",
        "serverTLSBootstrap": True,
        "kubeReservedCgroup": "/runtime",
        "enforceNodeAllocatable": ["pods", "kube-reserved"],
        "featureGates": {"KubeletCredentialProviders": True},
    }
}
HALF = {"cel": {"expression": 'device.attributes["gpu.example.com"].partition == "half"'}}


def allocatable(cluster, resource):
    node = json.loads(kubectl(cluster, "get", "node", "kubeletkit", "-ojson"))
    return node["status"]["allocatable"][resource]


def on_offer(cluster):
    slices = json.loads(kubectl(cluster, "get", "resourceslices", "-ojson"))["items"]
    devices = [device for each in slices for device in each["spec"].get("devices") or ()]
    return {device["name"] for device in devices if "taints" not in device}


def devices_of_a_new_pod(cluster):
    request = {"name": "r", "exactly": {"deviceClassName": "gpu.example.com", "selectors": [HALF]}}
    head = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": "c"}}
    claim = head | {"spec": {"devices": {"requests": [request]}}}
    kubectl(cluster, "create", "--validate=false", "-f-", stdin=json.dumps(claim))
    run_pod(
        cluster,
        spec={"resourceClaims": [{"name": "gpu", "resourceClaimName": "c"}]},
        resources={"limits": {"example.com/nic": 1}, "claims": [{"name": "gpu"}]},
    )
    lines = kubectl(cluster, "exec", "p", "--", "env").splitlines()
    return {line for line in lines if line.startswith(("SIMULATED_DEVICE_", "PCIDEVICE_"))}


@pytest.mark.parametrize("node", NODES)
async def test_devices_are_served_broken_and_replaced(node, tmp_path):
    (machine := tmp_path / "machine.yaml").write_text(MACHINE)
    options = ClusterOptions(node=node, machine=str(machine), config=CLOUD, adapt_config=True)
    async with local_cluster(options) as cluster:
        assert allocatable(cluster, "pods") == "29"
        assert (allocatable(cluster, "example.com/nic"), len(on_offer(cluster))) == ("2", 6)
        with pytest.raises(UsageError, match="no device 'nic-2', only nic-0, nic-1, gpu-0, "):
            await cluster.fail_device("nic-2")

        await cluster.fail_device("nic-0")
        assert allocatable(cluster, "example.com/nic") == "1"
        await cluster.fail_device("gpu-0")
        assert on_offer(cluster) == {"gpu-1", "gpu-1-half-0", "gpu-1-half-1"}

        await cluster.restart_node(while_stopped=lambda: cluster.fail_device("gpu-1-half-0"))
        assert on_offer(cluster) == {"gpu-1", "gpu-1-half-1"}
        assert devices_of_a_new_pod(cluster) == {
            "SIMULATED_DEVICE_NIC_1=0000:af:00.0",
            "PCIDEVICE_EXAMPLE_COM_NIC=0000:af:00.0",
            "SIMULATED_DEVICE_GPU_1_HALF_1=0000:97:00.0",
        }
        await cluster.heal_device("gpu-0")
        assert "gpu-0-half-1" in on_offer(cluster)
        kubectl(cluster, "delete", "pod", "p")

        machine.write_text(SMALLER)
        await cluster.restart_node(machine=str(machine))
        assert allocatable(cluster, "example.com/nic") == "3"
        health = {name: device.healthy for name, device in (await cluster.devices()).items()}
        assert health == {"nic-0": False, "nic-1": True, "nic-2": True, "nic-3": True}
        assert not on_offer(cluster)
        members = family(supervisor_pid(cluster))
    assert not alive(members)
