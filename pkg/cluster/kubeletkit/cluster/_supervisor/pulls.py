"""Starts the puller when a node first asks for an image, so that other clusters pay nothing."""

import asyncio
import os
import socket
from collections.abc import Mapping
from pathlib import Path

from kubeletkit.cluster._process import python
from kubeletkit.cluster.folder import Folder
from kubeletkit.internal.linux import readable
from kubeletkit.internal.linux.processes import Supervised

_GRACE = 2.0
_REST = 1.0


async def serve_pulls(folder: Folder, lock: int, environment: Mapping[str, str]) -> None:
    """Runs until cancelled. A request waits in the socket's queue until the puller is up."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(str(folder.pull_socket))
        listener.listen(socket.SOMAXCONN)
        while True:
            await readable(listener.fileno())
            puller = Supervised.start(
                python("kubeletkit.cluster._puller", folder.path, listener.fileno()),
                log=folder.log("puller"),
                directory=Path("/"),
                inherit=(listener.fileno(), lock),
                env={**environment, **os.environ},
            )
            try:
                await puller.wait()
            finally:
                await puller.stop(_GRACE)
            await asyncio.sleep(_REST)
