"""A simulated machine, as both nodes, their pods and a checked program find it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from kubeletkit.cluster import ClusterOptions, local_cluster
from kubeletkit.podresources import Client

from .clusters import AS_ORDINARY_USER, NODES, host_state, kubectl, run_pod

MACHINE = """
version: 1
sockets: 2
coresPerSocket: 4
threadsPerCore: 2
caches: 4
memory: 512Gi
hugepages: {2Mi: [0, 64]}
devices: [{name: nic, numaNodes: [1], pciAddress: "0000:af:00.0", vendor: 15b3}]
"""
STATIC = {
    "cpuManagerPolicy": "static",
    "reservedSystemCPUs": "0",
    "memoryManagerPolicy": "Static",
    "reservedMemory": [{"numaNode": 0, "limits": {"memory": "100Mi"}}],
    "topologyManagerPolicy": "single-numa-node",
}
NODE_SYSFS = {
    "spec": {"volumes": [{"name": "sys", "hostPath": {"path": "/sys"}}]},
    "volumeMounts": [{"name": "sys", "mountPath": "/host/sys"}],
}
# It offers what it finds on the bus, as plugins for real hardware do.
SCANNER = """
from pathlib import Path
from kubeletkit.deviceplugin import Allocation, Device, DevicePlugin

class Scanner(DevicePlugin):
    resource = "example.com/found"

    def devices(self):
        found = list(Path("/sys/devices").glob("pci0008:*/*"))
        assert [path.name for path in found] == ["0008:00:00.0"]
        return [Device(p.name, numa_nodes=[int((p / "numa_node").read_text())]) for p in found]

    def allocate(self, devices):
        return Allocation()

Scanner().run()
"""


def host_hardware():
    pages = Path("/sys").glob("kernel/mm/hugepages/*/nr_hugepages")
    return {
        "pages": {path: path.read_text() for path in pages},
        "cpus": Path("/sys/devices/system/cpu/online").read_text(),
        "folders": [sorted(Path("/sys").glob(each)) for each in ("devices/*", "bus/pci/devices/*")],
        "mounts": host_state()["mounts"],
    }


def run(cluster, pod, *command):
    return kubectl(cluster, "exec", pod, "--", *command).split()


def lscpu(cluster, pod):
    """For each CPU, its socket and NUMA node."""
    lines = run(cluster, pod, "sh", "-c", "lscpu --parse=SOCKET,NODE | grep -v '#'")
    return [tuple(map(int, line.split(","))) for line in lines]


@pytest.mark.parametrize("node", NODES)
async def test_a_node_and_its_pods_have_the_machine_and_the_host_keeps_its_own(node, tmp_path):
    before = host_hardware()
    (machine := tmp_path / "machine.yaml").write_text(MACHINE)
    async with local_cluster(ClusterOptions(node=node, machine=machine, config=STATIC)) as cluster:
        machine.unlink()
        status = json.loads(kubectl(cluster, "get", "node", "kubeletkit", "-ojson"))["status"]
        amounts = [status["capacity"][name] for name in ("cpu", "memory", "hugepages-2Mi")]
        assert amounts == ["16", "512Gi", "128Mi"]

        limits = {"cpu": "2", "memory": "200Mi", "hugepages-2Mi": "64Mi"}
        privileged = {"privileged": True}
        run_pod(cluster, resources={"limits": limits}, securityContext=privileged, **NODE_SYSFS)
        with Client(cluster.paths) as client:
            (held,) = client.get("p", namespace="default").containers
        assert set(held.cpus) == {4, 12}  # Beside the huge pages.
        assert {(each.type, *each.numa_nodes) for each in held.memory} == {
            ("memory", 1),
            ("hugepages-2Mi", 1),
        }

        assert lscpu(cluster, "p") == ([(0, 0)] * 4 + [(1, 1)] * 4) * 2
        for nic in ("/sys/bus/pci/devices", "/host/sys/devices/pci0000:af"):
            files = (f"{nic}/0000:af:00.0/{name}" for name in ("vendor", "local_cpulist"))
            assert run(cluster, "p", "cat", *files) == ["0x15b3", "4-7,12-15"]
        assert run(cluster, "p", "ls", "/sys/class/net/eth0/address")
        # Even a privileged pod has no way from these to the host's huge pages.
        pools = ("kernel/mm", "devices/system/node/node0")
        paths = [f"{root}/{pool}/hugepages" for root in ("/sys", "/host/sys") for pool in pools]
        assert run(cluster, "p", "stat", "-f", "-c%T", *paths) == ["tmpfs"] * 4
        assert run(cluster, "p", "find", *paths, "-writable") == []
        assert host_hardware() == before

        def drop_checkpoints():
            for name in ("cpu_manager_state", "memory_manager_state"):
                (cluster.paths.root / name).unlink()

        kubectl(cluster, "delete", "pod", "p")
        await cluster.restart_node(machine="3x1x1", config={}, while_stopped=drop_checkpoints)
        run_pod(cluster, "other")
        assert lscpu(cluster, "other") == [(0, 0), (1, 1), (2, 2)]

        await cluster.restart_node(machine="")
        run_pod(cluster, "real")
        online = run(cluster, "real", "cat", "/sys/devices/system/cpu/online")
        assert online == before["cpus"].split()
        assert len(lscpu(cluster, "other")) == 3
    assert host_hardware() == before


def test_a_checked_program_finds_the_machine_without_root():
    check = [sys.executable, "-m", "kubeletkit.cli", "check", "device-plugin", "--only=topology"]
    program = ["--timeout=120", "--machine=chiplets", "--", sys.executable, "-c", SCANNER]
    done = subprocess.run([*AS_ORDINARY_USER, *check, *program], capture_output=True, text=True)
    assert "1 passed, 0 failed, 0 warned" in done.stdout, done.stdout + done.stderr
