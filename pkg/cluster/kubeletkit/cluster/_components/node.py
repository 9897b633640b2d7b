"""One node of a cluster, and what its back end must supply.

`Node` holds what tells one node from the next. A subclass is a back end: it holds all that differs
between the built-in node and the real kubelet, so that other code need not ask which one it has.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from kubeletkit.cluster._components.component import (
    DNS_IP,
    DOMAIN,
    Answers,
    Component,
    Condition,
    Listens,
)
from kubeletkit.cluster._options import FIRST_NODE, ClusterOptions, numbered, of_node
from kubeletkit.cluster.folder import Folder
from kubeletkit.cluster.record import Setup

if TYPE_CHECKING:
    from kubeletkit.machine.hardware import Machine

NODE_NETWORK = Path("/run/kubeletkit/node-network")
"""Where a node whose processes stay in the machine's network finds its own."""


@dataclass(frozen=True)
class Node(ABC):
    number: int
    """Counted from 1."""

    folder: Folder
    """Holds its kubelet root, CDI folder, configuration, keys and runtime state."""

    cgroups: Mapping[str, str]

    own_network: ClassVar[bool] = False
    """Whether its processes run in its network, with UTS and IPC namespaces, or the machine's."""

    our_controllers: ClassVar[bool] = False
    """Whether our claim controller and PodGroup layer run beside it."""

    api_server_gates: ClassVar[Mapping[str, bool]] = {}
    kubernetes_programs: ClassVar[tuple[str, ...]] = ()
    system_programs: ClassVar[tuple[str, ...]] = ()
    pinned_programs: ClassVar[Mapping[str, tuple[str, str]]]
    """The group of packages that has each, and its path in their prefix."""

    @staticmethod
    @abstractmethod
    def check(options: ClusterOptions, cgroups: Mapping[str, str]) -> None:
        """Refuses what such a node could not run with, before anything is started or stopped."""

    @staticmethod  # noqa: B027
    def check_machine(machine: "Machine") -> None:
        """Likewise, for a machine that it is to simulate."""

    @abstractmethod
    def components(self, setup: Setup) -> list[Component]:
        """Declares its processes, each after those that it depends on."""

    @abstractmethod
    async def load(self, setup: Setup, archive: Path, name: str | None) -> list[str]:
        """Adds the images of an archive, and returns their names."""

    @property
    def name(self) -> str:
        return self.named(FIRST_NODE)

    @property
    def address(self) -> str:
        """Its own in the cluster's network, from a range that is reserved for documentation."""
        return f"192.0.2.{self.number}"

    @property
    def pod_range(self) -> str:
        """Its sixteenth of the cluster's."""
        return f"10.244.{16 * (self.number - 1)}.0/20"

    @property
    def pod_network(self) -> dict[str, Any]:
        """The CNI configuration of its pods' links."""
        # Routed, since on a bridge the replies of a Service would pass by kube-proxy's rules.
        ipam = {"type": "host-local", "subnet": self.pod_range, "routes": [{"dst": "0.0.0.0/0"}]}
        return {"name": "pods", "type": "ptp", "ipam": ipam}

    @property
    def ready(self) -> Answers:
        return Answers(f"/api/v1/nodes/{self.name}", condition="Ready")

    def named(self, component: str) -> str:
        """The name of its own instance of a component. The first node's have no suffix."""
        return numbered(component, self.number)

    def port(self, setup: Setup) -> int:
        return setup.ports[self.named("node")]

    def _kubelet(
        self,
        setup: Setup,
        command: tuple[str, ...],
        defaults: Mapping[str, Any],
        gates: Mapping[str, bool],
        after: tuple[Condition, ...],
        ready: tuple[Condition, ...] = (),
    ) -> Component:
        """Declares a program that takes the kubelet's flags and configuration."""
        pki, paths, path = self.folder.pki, self.folder.paths, self.folder.config("kubelet.json")
        chosen = of_node(setup.options, self.name).config
        # The configuration's gates beat our defaults, and lose to the cluster's explicit ones.
        explicit = {name: on for name, on in gates.items() if name in setup.options.feature_gates}
        configuration = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "port": self.port(setup),
            "tlsCertFile": str(pki / "node-server.crt"),
            "tlsPrivateKeyFile": str(pki / "node-server.key"),
            "authentication": {"x509": {"clientCAFile": str(setup.folder.pki / "ca.crt")}},
            "nodeStatusUpdateFrequency": "1s",
            "clusterDNS": [DNS_IP],
            "clusterDomain": DOMAIN,
            **defaults,
            **chosen,
            "featureGates": {**gates, **chosen.get("featureGates", {}), **explicit},
        }
        sockets = Listens(paths.kubelet_socket), Listens(paths.pod_resources_socket)
        return Component(
            name=self.named("node"),
            command=(
                *command,
                f"--kubeconfig={pki / 'node.kubeconfig'}",
                f"--config={path}",
                f"--hostname-override={self.name}",
                f"--node-ip={self.address}",
            ),
            files={path: json.dumps(configuration, indent=1)},
            after=after,
            # After a restart the Node still says Ready, so the process itself is asked too.
            ready=(*sockets, self.ready, Answers(f"{self.ready.path}/proxy/healthz"), *ready),
            on_node=self.name,
        )
