"""Which nodes a cluster has."""

from kubeletkit.cluster._components.builtin import BuiltinNode
from kubeletkit.cluster._components.kubelet import KubeletNode
from kubeletkit.cluster._components.node import Node
from kubeletkit.cluster._options import ClusterOptions, check_node_name, node_names
from kubeletkit.cluster.record import Setup

_BACK_ENDS: dict[str, type[Node]] = {"builtin": BuiltinNode, "kubelet": KubeletNode}


def back_ends(options: ClusterOptions) -> list[type[Node]]:
    return [_BACK_ENDS[options.node]] if options.node else []


def nodes(setup: Setup) -> list[Node]:
    """The first has the cluster's own folder and cgroups."""
    return [
        back_end(number, setup.folder.of_node(number), setup.cgroups_of(number))
        for back_end in back_ends(setup.options)
        for number in range(1, setup.options.nodes + 1)
    ]


def node_named(setup: Setup, name: str) -> Node:
    check_node_name(setup.options, name)
    return nodes(setup)[node_names(setup.options).index(name)]
