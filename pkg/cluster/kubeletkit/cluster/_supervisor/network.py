"""The cluster's network namespaces, and the few ways in and out of them.

Each node has a namespace, where its pods' links end and its kube-proxy runs. A bridge in one more
namespace, the switch, links the nodes, and each has routes to the others' pods. No link leads to
the machine's network. What must cross is relayed, through sockets that this process holds in both:
pods' requests to the API server and to DNS, and the API server's to nodes, pods and Services.
"""

import asyncio
import contextlib
import ipaddress
import socket
from collections.abc import Callable
from pathlib import Path

from kubeletkit.cluster._components.component import DNS_IP, SERVICE_IP, SERVICE_RANGE
from kubeletkit.cluster._components.network import DNS, SWITCH
from kubeletkit.cluster._components.node import Node
from kubeletkit.cluster._components.nodes import nodes
from kubeletkit.cluster._errors import ClusterError
from kubeletkit.cluster._supervisor import dns
from kubeletkit.cluster.record import Setup
from kubeletkit.internal import relay
from kubeletkit.internal.linux.networks import CniError, NetworkNamespace

# Nobody has this address. A node needs some route for Services, or it would send no packet for
# kube-proxy's rules to redirect.
_SERVICE_GATEWAY = "192.0.2.254"
_SERVICE_PATIENCE = 10.0
_REFUSAL_PATIENCE = 1.0


class Network:
    """`need_dns` is called for each query, and sees to it that CoreDNS runs."""

    def __init__(self, setup: Setup, need_dns: Callable[[], None]) -> None:
        self.namespaces: dict[str, NetworkNamespace] = {}
        """The switch's, and those of the nodes that are powered on."""
        self._setup = setup
        self._need_dns = need_dns
        self._held: dict[str, contextlib.AsyncExitStack] = {}

    async def add(self, node: Node) -> NetworkNamespace:
        """Makes a node's namespace, with its relays. `link` then connects it."""
        if SWITCH not in self.namespaces:
            await self._create(SWITCH)
        # With these on its loopback, pods reach the API server and DNS without kube-proxy.
        addresses = [SERVICE_IP, DNS_IP]
        if self._setup.options.nodes == 1:
            addresses += [node.address]  # It can then run before `link`, or without.
        namespace = await self._create(node.name, *addresses)
        await self._serve(node.name, (SERVICE_IP, 443), relay.forward(self._api_port))
        if DNS in self._setup.programs:
            await self._held[node.name].enter_async_context(
                dns.serve(namespace, self.namespaces[SWITCH], self._need_dns)
            )
        return namespace

    async def link(self, node: Node) -> None:
        """Gives a node its address and its routes."""
        routes = {each.pod_range: each.address for each in nodes(self._setup) if each != node}
        routes[SERVICE_RANGE] = _SERVICE_GATEWAY
        config = {
            "name": "nodes",
            "type": "bridge",
            # After a reboot, the others still remember the old one.
            "runtimeConfig": {"mac": f"02:00:c0:00:02:{node.number:02x}"},
            "ipam": {
                "type": "static",
                "addresses": [{"address": f"{node.address}/24"}],
                "routes": [{"dst": to, "gw": through} for to, through in routes.items()],
            },
        }
        plugins, peer = Path(self._setup.programs["cni"]), self.namespaces[node.name].path
        try:
            await asyncio.to_thread(self.namespaces[SWITCH].cni, "ADD", plugins, config, peer)
        except (CniError, OSError) as error:
            raise ClusterError(
                f"cannot link {node.name} to the cluster's network, for which the kernel needs "
                f"its veth and bridge modules: {error}"
            ) from None

    async def remove(self, node: Node) -> None:
        """Unlinks a node at once. Its namespace may linger, and must not answer for the next."""
        if namespace := self.namespaces.pop(node.name, None):
            plugins = Path(self._setup.programs["cni"])
            config = {"name": "nodes", "type": "bridge"}
            async with self._held.pop(node.name):
                with contextlib.suppress(CniError, OSError):
                    switch = self.namespaces[SWITCH]
                    await asyncio.to_thread(switch.cni, "DEL", plugins, config, namespace.path)

    async def close(self) -> None:
        """Lets go of all. The kernel removes the links and rules along with the namespaces."""
        self.namespaces.clear()
        while self._held:
            await self._held.popitem()[1].aclose()

    async def connect(self, host: str, port: int) -> relay.Streams:
        """Connects to a node's, a pod's or a Service's address, from any node that is on."""
        if not is_service(host):
            return await self._connect(host, port)
        # kube-proxy may still be starting, or be a moment behind an endpoint that has become
        # ready. Only a new connection meets its new rules.
        clock = asyncio.get_running_loop().time
        began = clock()
        while True:
            try:
                return await asyncio.wait_for(self._connect(host, port), 1)
            except OSError as error:
                refused = isinstance(error, ConnectionRefusedError)
                if clock() - began > (_REFUSAL_PATIENCE if refused else _SERVICE_PATIENCE):
                    cause = "connection refused" if refused else "i/o timeout"
                    raise ClusterError(f"dial tcp {host}:{port}: {cause}") from None
            await asyncio.sleep(0.05)

    @property
    def _api_port(self) -> int:
        return self._setup.ports["apiserver"]

    async def _connect(self, host: str, port: int) -> relay.Streams:
        powered = [node for node in nodes(self._setup) if node.name in self.namespaces]
        if not (powered and _is_in(host, "0.0.0.0/0")):
            raise ClusterError(f"this cluster has no route to {host}:{port}")
        owners = (node for node in powered if host == node.address or _is_in(host, node.pod_range))
        return await relay.connect(
            self.namespaces[next(owners, powered[0]).name].open_socket(), (host, port)
        )

    async def _create(self, name: str, *addresses: str) -> NetworkNamespace:
        try:
            namespace = NetworkNamespace.create(*addresses)
        except OSError as error:
            raise ClusterError(
                f"this machine forbids network namespaces ({error.strerror}). "
                "In a container, start it with --privileged."
            ) from None
        self.namespaces[name], self._held[name] = namespace, contextlib.AsyncExitStack()
        self._held[name].callback(namespace.close)
        # So one kubeconfig serves in every namespace.
        await self._serve(name, ("127.0.0.1", self._api_port), relay.forward(self._api_port))
        return namespace

    async def _serve(self, name: str, address: tuple[str, int], handler: relay.Handler) -> None:
        listener = self.namespaces[name].open_socket(socket.SOCK_STREAM)
        listener.bind(address)
        await self._held[name].enter_async_context(relay.serve(listener, handler))


def is_service(host: str) -> bool:
    """Whether an address takes kube-proxy to reach."""
    return _is_in(host, SERVICE_RANGE) and host not in (SERVICE_IP, DNS_IP)


def _is_in(host: str, network: str) -> bool:
    try:
        return ipaddress.IPv4Address(host) in ipaddress.IPv4Network(network)
    except ValueError:
        return False
