"""Leads each pod's `hostPort` from its node's address to the pod, on either kind of node.

The CNI plugin for this needs iptables, so these are nftables rules in the node's network.
"""

import asyncio
import contextlib
import functools
import subprocess
from collections.abc import Iterable, Mapping
from typing import Any

from kubeletkit.cluster._components.node import Node
from kubeletkit.cluster._components.nodes import nodes
from kubeletkit.cluster._supervisor import objects
from kubeletkit.cluster._supervisor.services import INSTALL_NFT, find_nft
from kubeletkit.cluster.record import Setup
from kubeletkit.internal.linux.networks import NetworkNamespace

Pod = dict[str, Any]


def rules(address: str, pods: Iterable[Pod]) -> str:
    """The script that replaces a node's table. The API server has checked every value in it."""
    redirects, returns = [], []
    for pod in pods:
        ip = pod["status"]["podIP"]
        for port in _ports(pod):
            if _is_for(address, port):
                match = f"{port['protocol'].lower()} dport {port['hostPort']}"
                redirects += [f"ip daddr {address} {match} dnat to {ip}:{port['containerPort']};"]
        # A pod would drop a packet that comes from its own address.
        returns += [f"ip saddr {ip} ip daddr {ip} masquerade;"]
    return f"""
        table ip hostports
        delete table ip hostports
        table ip hostports {{
            chain prerouting {{ type nat hook prerouting priority -100; {" ".join(redirects)} }}
            chain output {{ type nat hook output priority -100; {" ".join(redirects)} }}
            chain postrouting {{ type nat hook postrouting priority 100; {" ".join(returns)} }}
        }}
    """


class HostPorts:
    """`networks` holds the namespaces of the nodes that are on, by name."""

    def __init__(self, setup: Setup, networks: Mapping[str, NetworkNamespace]) -> None:
        self._setup = setup
        self._networks = networks
        self._warnings = objects.Warnings(setup, "NoHostPort")
        self._with_rules: set[str] = set()

    async def run(self) -> None:
        """Runs until cancelled. After a reboot, the pods' new status brings the rules back."""
        await objects.watch(self._setup, "pods", "hostPort", self.observe)

    async def observe(self, pods: objects.Objects) -> None:
        for node in nodes(self._setup):
            its = [pod for pod in pods.values() if _needs_rules(pod, node.name)]
            if its or node.name in self._with_rules:
                self._with_rules.add(node.name)
                failure = await self._apply(node, its)
                for pod in its:
                    if not all(_is_for(node.address, port) for port in _ports(pod)):
                        message = f"A hostPort works only with no hostIP, or with {node.address}"
                        await self._warnings.tell(pod, message)
                    elif failure:
                        await self._warnings.tell(pod, f"The hostPort is closed: {failure}")

    async def _apply(self, node: Node, pods: list[Pod]) -> str | None:
        """Returns what went wrong."""
        if not (nft := find_nft()):
            return f"it needs nft; {INSTALL_NFT}, and change or recreate the pod"
        script = rules(node.address, pods)
        run = functools.partial(
            subprocess.run, [nft, "-f", "-"], input=script, capture_output=True, text=True
        )
        with contextlib.suppress(KeyError, OSError):  # The node is off.
            done = await asyncio.to_thread(self._networks[node.name].call, run)
            return done.stderr if done.returncode else None
        return None


def _needs_rules(pod: Pod, node: str) -> bool:
    spec, status = pod["spec"], pod["status"]
    lives = status.get("podIP") and status.get("phase") not in ("Succeeded", "Failed")
    return bool(lives and spec.get("nodeName") == node and _ports(pod))


def _ports(pod: Pod) -> list[dict[str, Any]]:
    spec = pod["spec"]
    sidecars = [each for each in spec.get("initContainers", ()) if each.get("restartPolicy")]
    containers = [] if spec.get("hostNetwork") else [*sidecars, *spec["containers"]]
    return [port for each in containers for port in each.get("ports", ()) if port.get("hostPort")]


def _is_for(address: str, port: Mapping[str, Any]) -> bool:
    return port.get("hostIP", address) in (address, "0.0.0.0")
