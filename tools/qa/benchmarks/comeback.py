"""How soon a plugin on our library is registered again after the real kubelet restarts."""

import asyncio
import logging
from collections.abc import AsyncIterator

from kubeletkit.cluster import ClusterOptions, local_cluster
from tools.qa.benchmarks.figure import Figure
from tools.qa.benchmarks.rig import Widgets


class _Registrations(logging.Handler):
    """When the library logged each one."""

    def __init__(self) -> None:
        super().__init__()
        self.times: asyncio.Queue[float] = asyncio.Queue()

    def emit(self, record: logging.LogRecord) -> None:
        if "registered at" in record.getMessage():
            self.times.put_nowait(record.created)


async def comeback(samples: int) -> AsyncIterator[Figure]:
    log, registrations = logging.getLogger("kubeletkit.deviceplugin"), _Registrations()
    log.addHandler(registrations)
    log.setLevel(logging.INFO)
    log.propagate = False
    async with local_cluster(ClusterOptions(node="kubelet")) as cluster:
        for way in ("direct", "watcher"):
            delays = []
            async with Widgets("example.com/widget", 2).serve(
                paths=cluster.paths, registration=way
            ):
                await asyncio.wait_for(registrations.times.get(), 60)
                for _ in range(samples):
                    await cluster.restart_node()
                    back = await asyncio.wait_for(registrations.times.get(), 60)
                    delays.append((back - cluster.paths.kubelet_socket.stat().st_mtime) * 1000)
            name = f"plugin back after a kubelet restart, {way}"
            yield Figure(name, "ms", delays, "kubelet.sock returning", [0], "difference")
