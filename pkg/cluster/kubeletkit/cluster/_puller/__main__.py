"""Pulls for every node: `python -m kubeletkit.cluster._puller FOLDER LISTENER_FD`.

It runs in the machine's network, with the environment of the user who started the cluster.
"""

import asyncio
import functools
import os
import socket
import sys
from pathlib import Path

from kubeletkit.cluster import programs
from kubeletkit.cluster.folder import Folder
from kubeletkit.images.cache import ImageCache
from kubeletkit.images.crane import Crane
from kubeletkit.images.pull_socket import Server
from kubeletkit.images.puller import Puller
from kubeletkit.images.settings import PullSettings
from kubeletkit.internal.tasks import Tasks
from kubeletkit.internal.tasks.program import log_to_stderr, until_signalled


async def main(folder: Folder, listener: socket.socket) -> None:
    settings = PullSettings.read(os.environ)
    cache = os.environ.get("KUBELETKIT_IMAGE_CACHE") or programs.cache_directory() / "images"
    crane = Crane(
        functools.partial(programs.find_program, "crane"),
        folder.path / "run/crane",
        os.environ,
        settings.insecure,
    )
    puller = Puller(ImageCache(Path(cache)), crane, settings, os.environ)
    async with Tasks() as tasks:
        tasks.spawn(Server(puller.pull).run(listener))
        await until_signalled()


if __name__ == "__main__":
    log_to_stderr()
    asyncio.run(main(Folder(Path(sys.argv[1])), socket.socket(fileno=int(sys.argv[2]))))
