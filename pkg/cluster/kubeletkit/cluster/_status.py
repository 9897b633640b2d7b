"""What a cluster reports about itself."""

from dataclasses import dataclass

from kubeletkit.core import KubeletPaths
from kubeletkit.internal.cgroups import Cgroup


@dataclass(frozen=True)
class ClusterNode:
    """One of a cluster's nodes.

    Attributes:
        name: That of its Node object.
        address: Its InternalIP, in the cluster's own network.
        paths: Its sockets and folders, as a process outside it reaches them.
        cgroup: Its root cgroup. None where limits are not enforced.
        component: Its kubelet or built-in node, for the cluster's `log`, `pid` and `restart`.
    """

    name: str
    address: str
    paths: KubeletPaths
    cgroup: Cgroup | None
    component: str


@dataclass(frozen=True)
class ComponentStatus:
    """One supervised process. `pid` is as the caller sees it, and None while it is not running."""

    name: str
    pid: int | None
    restarts: int


@dataclass(frozen=True)
class ClusterStatus:
    """A snapshot. `running` is False where only the folder of a killed cluster is left."""

    running: bool
    api_ready: bool = False
    node_ready: bool = False
    """Whether every node is."""
    components: tuple[ComponentStatus, ...] = ()
