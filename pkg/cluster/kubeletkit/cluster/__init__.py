"""A single-node Kubernetes cluster on this machine, from plain programs.

async with local_cluster() as cluster:
    print(cluster.kubeconfig, cluster.paths.root)
"""

from kubeletkit.cluster._cluster import Cluster, local_cluster
from kubeletkit.cluster._errors import ClusterError
from kubeletkit.cluster._options import ClusterOptions
from kubeletkit.cluster._status import ClusterStatus, ComponentStatus

__all__ = [
    "Cluster",
    "ClusterError",
    "ClusterOptions",
    "ClusterStatus",
    "ComponentStatus",
    "local_cluster",
]
