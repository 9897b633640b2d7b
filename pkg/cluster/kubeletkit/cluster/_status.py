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
class SimulatedDevice:
    """A device of a node's machine file, or a partition of one.

    Attributes:
        resource: The extended resource that a device plugin serves it as, or else None.
        driver: The DRA driver that serves it, or else None.
        address: On the PCI bus. A partition has that of its device.
        numa_node: None if it has no affinity.
    """

    name: str
    resource: str | None
    driver: str | None
    address: str
    numa_node: int | None
    healthy: bool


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
