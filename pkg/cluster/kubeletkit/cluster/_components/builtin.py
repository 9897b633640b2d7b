"""The built-in node as a back end. Its code is imported late, so that a plain start is quick."""

import asyncio
import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from kubeletkit.cluster._components.component import Component, Exists, Listens
from kubeletkit.cluster._components.node import NODE_NETWORK, Node
from kubeletkit.cluster._options import ClusterOptions, of_node
from kubeletkit.cluster._process import python
from kubeletkit.cluster.record import Setup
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


class BuiltinNode(Node):
    our_controllers = True
    # Exec then reaches the node as the client's WebSocket, and not as SPDY.
    api_server_gates: ClassVar = {"TranslateStreamCloseWebsocketRequests": False}
    pinned_programs: ClassVar = {"crun": ("builtin", "bin/crun")}

    @staticmethod
    def check(options: ClusterOptions, cgroups: Mapping[str, str]) -> None:
        if options.config or options.feature_gates:
            from kubeletkit.node.config import parse_config

            parse_config(dict(options.config), for_ours(options.feature_gates, "node"))

    def components(self, setup: Setup) -> list[Component]:
        machine = of_node(setup.options, self.name).machine
        path = self.folder.config("network.json")
        command = python(
            "kubeletkit.node",
            f"--image-dir={self.folder.images}",
            f"--pull-socket={setup.folder.pull_socket}",
            f"--programs={Path(setup.programs['crun']).parent}",
            f"--network={path}",
            *([] if machine is None else [f"--machine={machine}"]),
        )
        defaults = {"address": "127.0.0.1", **({"cgroupRoot": "/"} if self.cgroups else {})}
        gates = for_ours(setup.gates, "node")
        # The API server binds its port long before it serves: the node loads in that time.
        after = (Listens(setup.ports["apiserver"]),)
        node = self._kubelet(setup, command, defaults, gates, after, ready=(_NODE_RIGHTS,))
        network = {
            "node": str(NODE_NETWORK),
            "plugins": setup.programs.get("cni"),  # Release 68e12c3 recorded none.
            "cni": self.pod_network,
            "alone": setup.options.nodes == 1,
        }
        return [dataclasses.replace(node, files={**node.files, path: json.dumps(network)})]

    async def load(self, setup: Setup, archive: Path, name: str | None) -> list[str]:
        from kubeletkit.images.store import ImageStore

        images = await asyncio.to_thread(ImageStore(self.folder.images).load, archive, name)
        return [image.name for image in images]
