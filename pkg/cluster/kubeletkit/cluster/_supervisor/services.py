"""Notices the first Service that needs kube-proxy, and tells each Service if it cannot have it."""

import asyncio
import contextlib
import json
import os
import shutil
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from kubeletkit.cluster._components.component import API_READY, Exists
from kubeletkit.cluster._components.network import NFT_PATH, PROXY
from kubeletkit.cluster._supervisor import conditions
from kubeletkit.cluster._supervisor.network import is_service
from kubeletkit.cluster.record import Setup

_MAX_OBJECT = 4 << 20
_MAX_MESSAGE = 1024


def lacking(setup: Setup) -> str | None:
    """Says what must be installed before kube-proxy can run, if anything."""
    if PROXY not in setup.programs:
        return "Services carry no traffic without kube-proxy; put it beside kube-apiserver"
    if not shutil.which("nft", path=f"{os.environ.get('PATH', os.defpath)}:{NFT_PATH}"):
        return (
            "Services carry no traffic, since kube-proxy needs nft; install the nftables package "
            "(on Debian and Ubuntu: apt-get install nftables), and create or change a Service"
        )
    return None


class Services:
    """`need_proxy` is called for each Service that has an address, and starts kube-proxy."""

    def __init__(self, setup: Setup, need_proxy: Callable[[], None]) -> None:
        self._setup = setup
        self._need_proxy = need_proxy
        self._known: dict[str, dict[str, Any]] = {}

    async def run(self) -> None:
        """Runs until cancelled."""
        while True:
            await conditions.until(self._setup, API_READY)
            with contextlib.suppress(OSError, ValueError):
                await self._watch()
            await asyncio.sleep(0.2)

    async def warn(self, message: str) -> None:
        """Gives every Service an event."""
        for metadata in list(self._known.values()):
            await self._warn(metadata, message)

    async def _watch(self) -> None:
        """In HTTP/1.0 a watch is plain lines, which spares the supervisor a whole API client."""
        reader, writer = await asyncio.open_connection(
            "127.0.0.1",
            self._setup.ports["apiserver"],
            ssl=conditions.tls(self._setup.folder.pki),
            limit=_MAX_OBJECT,
        )
        try:
            writer.write(b"GET /api/v1/services?watch=true HTTP/1.0\r\n\r\n")
            self._known.clear()
            async for line in reader:
                if line.startswith(b'{"type"'):
                    await self._observe(**json.loads(line))
        finally:
            writer.transport.abort()

    async def _observe(self, type: str, object: dict[str, Any]) -> None:
        metadata = object["metadata"]
        self._known.pop(metadata.get("uid"), None)
        if type != "DELETED" and is_service(object.get("spec", {}).get("clusterIP", "")):
            self._known[metadata["uid"]] = metadata
            if message := lacking(self._setup):
                await self._warn(metadata, message)
            else:
                self._need_proxy()

    async def _warn(self, metadata: dict[str, Any], message: str) -> None:
        service = {key: metadata[key] for key in ("namespace", "name", "uid")}
        now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        event = {
            # The same name each time, so that a Service is told once.
            "metadata": {"name": f"{service['name']}.{service['uid']}"},
            "involvedObject": {"apiVersion": "v1", "kind": "Service", **service},
            "type": "Warning",
            "reason": "NoServiceProxy",
            "message": message[:_MAX_MESSAGE],
            "source": {"component": "kubeletkit"},
            "firstTimestamp": now,
            "lastTimestamp": now,
        }
        path = f"/api/v1/namespaces/{service['namespace']}/events"
        await conditions.holds(self._setup, Exists(path, event))
