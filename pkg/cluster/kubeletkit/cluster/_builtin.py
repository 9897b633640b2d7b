"""Declares the built-in node."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kubeletkit.cluster._component import (
    NODE_IP,
    NODE_NAME,
    NODE_READY,
    Answers,
    Component,
    Condition,
    Exists,
    Listens,
    Setup,
    python,
)
from kubeletkit.internal.releases import for_ours

# The Node authorizer learns of a pod no sooner than the node does, and this node is quick
# enough to ask for the pod's token or claim first.
_NODE_RIGHTS = Exists(
    "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings",
    {
        "metadata": {"name": "kubeletkit:node"},
        "roleRef": {"kind": "ClusterRole", "name": "system:node"},
        "subjects": [{"kind": "Group", "name": "system:nodes"}],
    },
)


def node(setup: Setup) -> Component:
    path = setup.folder.config("kubelet.json")
    defaults = {"address": "127.0.0.1", **({"cgroupRoot": "/"} if setup.cgroups else {})}
    machine = setup.options.machine
    return Component(
        name="node",
        command=python(
            "kubeletkit.node",
            f"--kubeconfig={setup.folder.pki / 'node.kubeconfig'}",
            f"--config={path}",
            f"--hostname-override={NODE_NAME}",
            f"--node-ip={NODE_IP}",
            f"--image-dir={setup.folder.images}",
            f"--programs={Path(setup.programs['crun']).parent}",
            *([] if machine is None else [f"--machine={machine}"]),
        ),
        files={path: kubelet_configuration(setup, defaults, for_ours(setup.gates, "node"))},
        # The API server binds its port long before it serves: the node loads in that time.
        after=(Listens(setup.ports["apiserver"]),),
        ready=(*node_is_up(setup), _NODE_RIGHTS),
        on_node=True,
    )


def kubelet_configuration(
    setup: Setup, defaults: Mapping[str, Any], gates: Mapping[str, bool]
) -> str:
    """Lays the user's configuration over the defaults of one kind of node."""
    pki, chosen = setup.folder.pki, setup.options.config
    # The configuration's gates beat our defaults, and lose to the cluster's explicit ones.
    explicit = {name: on for name, on in gates.items() if name in setup.options.feature_gates}
    return json.dumps(
        {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "port": setup.ports["node"],
            "tlsCertFile": str(pki / "node-server.crt"),
            "tlsPrivateKeyFile": str(pki / "node-server.key"),
            "authentication": {"x509": {"clientCAFile": str(pki / "ca.crt")}},
            "nodeStatusUpdateFrequency": "1s",
            **defaults,
            **chosen,
            "featureGates": {**gates, **chosen.get("featureGates", {}), **explicit},
        },
        indent=1,
    )


def node_is_up(setup: Setup) -> tuple[Condition, ...]:
    """After a restart the Node still says Ready, so the process itself is asked too."""
    paths = setup.folder.paths
    return (
        Listens(paths.kubelet_socket),
        Listens(paths.pod_resources_socket),
        NODE_READY,
        Answers(f"{NODE_READY.path}/proxy/healthz"),
    )
