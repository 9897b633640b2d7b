"""Notices the first Service that needs kube-proxy, and tells each Service if it cannot have it."""

import os
import shutil
from collections.abc import Callable
from typing import Any

from kubeletkit.cluster._components.network import NFT_PATH, PROXY
from kubeletkit.cluster._supervisor import objects
from kubeletkit.cluster._supervisor.network import is_service
from kubeletkit.cluster.record import Setup

INSTALL_NFT = "install the nftables package (on Debian and Ubuntu: apt-get install nftables)"


def find_nft() -> str | None:
    return shutil.which("nft", path=f"{os.environ.get('PATH', os.defpath)}:{NFT_PATH}")


def lacking(setup: Setup) -> str | None:
    """Says what must be installed before kube-proxy can run, if anything."""
    if PROXY not in setup.programs:
        return "Services carry no traffic without kube-proxy; put it beside kube-apiserver"
    if not find_nft():
        return (
            f"Services carry no traffic, since kube-proxy needs nft; {INSTALL_NFT}, and create or "
            "change a Service"
        )
    return None


class Services:
    """`need_proxy` is called whenever there is a Service with an address, and starts kube-proxy."""

    def __init__(self, setup: Setup, need_proxy: Callable[[], None]) -> None:
        self._setup = setup
        self._need_proxy = need_proxy
        self._warnings = objects.Warnings(setup, "NoServiceProxy")
        self._services: list[dict[str, Any]] = []

    async def run(self) -> None:
        """Runs until cancelled."""
        await objects.watch(self._setup, "services", "spec", self.observe)

    async def observe(self, services: objects.Objects) -> None:
        self._services = [
            s for s in services.values() if is_service(s["spec"].get("clusterIP", ""))
        ]
        if self._services and (message := lacking(self._setup)):
            await self.warn(message)
        elif self._services:
            self._need_proxy()

    async def warn(self, message: str) -> None:
        for service in self._services:
            await self._warnings.tell(service, message)
