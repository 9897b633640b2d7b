"""A Kubernetes cluster on this machine, from plain programs.

async with local_cluster() as cluster:
    print(cluster.kubeconfig, cluster.paths.root)
"""

from kubeletkit.cluster._errors import ClusterError
from kubeletkit.cluster._handle.cluster import Cluster, local_cluster
from kubeletkit.cluster._options import ClusterOptions
from kubeletkit.cluster._status import ClusterNode, ClusterStatus, ComponentStatus, SimulatedDevice
from kubeletkit.internal.cgroups import Cgroup, CgroupError, Reading
from kubeletkit.internal.cgroups.limits import Limits

__all__ = [
    "Cgroup",
    "CgroupError",
    "Cluster",
    "ClusterError",
    "ClusterNode",
    "ClusterOptions",
    "ClusterStatus",
    "ComponentStatus",
    "Limits",
    "Reading",
    "SimulatedDevice",
    "local_cluster",
]

# A supervisor that has outlived an upgrade starts our modules by the names that it knows.
__path__.append(f"{__path__[0]}/_released")
