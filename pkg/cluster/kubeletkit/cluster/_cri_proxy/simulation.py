"""What the real kubelet needs to run on a simulated machine, beside the made-up sysfs."""

from pathlib import Path

from kubeletkit.cluster import _cgroups
from kubeletkit.machine import file
from kubeletkit.podresources.numa import Cpu, note_simulated_topology
from kubeletkit.proto.cri.v1 import api_pb2 as pb


def prepare(spec: str | None, kubelet_root: Path) -> None:
    """Runs before the kubelet starts. None is the real machine."""
    places = file.load(spec).places if spec else {}
    cpus = [Cpu(cpu, p.numa_node, p.socket, p.core, p.cache) for cpu, p in places.items()]
    note_simulated_topology(kubelet_root, cpus)
    if spec:
        # Without the static CPU policy, the kubelet writes all of its CPUs to this cgroup. When
        # the kernel refuses, it exits if it was creating the cgroup, and else only warns.
        _cgroups.node_root().child("kubepods").create()


def create_container(raw: bytes, shown: list[Path]) -> bytes:
    """Gives the container the made-up paths, but for those that its own mounts cover."""
    request = pb.CreateContainerRequest.FromString(raw)
    _unpin(request.config.linux.resources)
    taken = {Path("/", mount.container_path) for mount in request.config.mounts}
    for path in shown:
        if taken.isdisjoint((path, *path.parents)):
            request.config.mounts.add(container_path=str(path), host_path=str(path), readonly=True)
    return request.SerializeToString()


def update_container(raw: bytes) -> bytes:
    request = pb.UpdateContainerResourcesRequest.FromString(raw)
    _unpin(request.linux)
    return request.SerializeToString()


def _unpin(resources: pb.LinuxContainerResources) -> None:
    """The kernel would refuse CPUs, NUMA nodes and page sizes that it does not have."""
    resources.cpuset_cpus = resources.cpuset_mems = ""
    del resources.hugepage_limits[:]
