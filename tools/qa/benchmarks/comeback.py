"""How soon a plugin on our library is registered again after the real kubelet restarts."""

import asyncio
import logging
from collections.abc import AsyncIterator
from logging.handlers import QueueHandler

from kubeletkit.cluster import ClusterOptions, local_cluster
from tools.qa.benchmarks.figure import Figure
from tools.qa.benchmarks.library_plugin import Widgets


async def comeback(samples: int) -> AsyncIterator[Figure]:
    registrations: asyncio.Queue[logging.LogRecord] = asyncio.Queue()
    handler = QueueHandler(registrations)
    handler.addFilter(lambda record: "registered at" in record.getMessage())
    log = logging.getLogger("kubeletkit.deviceplugin")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    async with local_cluster(ClusterOptions(node="kubelet")) as cluster:
        for way in ("direct", "watcher"):
            delays = []
            async with Widgets().serve(paths=cluster.paths, registration=way):
                await asyncio.wait_for(registrations.get(), 60)
                for _ in range(samples):
                    await cluster.restart_node()
                    returned, back = cluster.paths.kubelet_socket.stat().st_mtime, 0.0
                    while back < returned:  # The kubelet before may have registered it twice.
                        back = (await asyncio.wait_for(registrations.get(), 60)).created
                    delays.append((back - returned) * 1000)
            name = f"plugin back after a kubelet restart, {way}"
            yield Figure(name, "ms", delays, "kubelet.sock returning", [0], "difference")
