"""Which nodes a cluster has."""

from kubeletkit.cluster._components.builtin import BuiltinNode
from kubeletkit.cluster._components.kubelet import KubeletNode
from kubeletkit.cluster._components.node import FIRST_NODE, Node
from kubeletkit.cluster._options import ClusterOptions
from kubeletkit.cluster.record import Setup

# The API server will not proxy to loopback, so a node advertises an address that is reserved
# for documentation, and the egress relay takes connections to where the node really listens.
FIRST_ADDRESS = "192.0.2.1"

_BACK_ENDS: dict[str, type[Node]] = {"builtin": BuiltinNode, "kubelet": KubeletNode}


def back_ends(options: ClusterOptions) -> list[type[Node]]:
    return [_BACK_ENDS[options.node]] if options.node else []


def nodes(setup: Setup) -> list[Node]:
    """The first has the cluster's own folder and cgroups."""
    first = FIRST_NODE, FIRST_ADDRESS, setup.ports["node"], setup.folder, setup.cgroups
    return [back_end(*first) for back_end in back_ends(setup.options)]


def node_named(setup: Setup, name: str) -> Node:
    return {node.name: node for node in nodes(setup)}[name]
