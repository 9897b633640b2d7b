"""Counts requests on their way to an API server."""

import asyncio
import contextlib
import json
import re
import socket
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NamedTuple

from yarl import URL

from kubeletkit.internal import relay
from kubeletkit.internal.kube import connect
from kubeletkit.internal.tasks import Tasks

_REQUEST_LINE = re.compile(rb"([A-Z]{3,6}) (/\S*) HTTP/1\.1\r\n")
_CHUNK = 1 << 16


class Request(NamedTuple):
    time: float
    verb: str
    """The method, or WATCH."""


@contextlib.asynccontextmanager
async def counted(kubeconfig: Path) -> AsyncIterator[tuple[Path, list[Request]]]:
    """The kubeconfig of a relay that takes plain HTTP on loopback, and the requests that it gets.

    A request counts even while the server is down, and then loses its connection.
    """
    async with connect(kubeconfig) as client:
        server, identity = URL(client.credentials.server), await client.credentials.identify(None)
    requests: list[Request] = []

    def count(data: bytes) -> bytes:
        for method, target in _REQUEST_LINE.findall(data):
            verb = "WATCH" if b"watch=true" in target else method.decode()
            requests.append(Request(time.monotonic(), verb))
        return data

    async def handle(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        data = count(await reader.read(_CHUNK))
        replies, far = await asyncio.open_connection(server.host, server.port, ssl=identity.tls)

        async def answer() -> None:
            with contextlib.closing(writer), contextlib.suppress(OSError):
                while reply := await replies.read(_CHUNK):
                    writer.write(reply)

        with contextlib.closing(far):
            async with Tasks() as tasks:
                tasks.spawn(answer())
                while data:
                    far.write(data)
                    data = count(await reader.read(_CHUNK))

    listener = socket.create_server(("127.0.0.1", 0))
    cluster = {"server": f"http://127.0.0.1:{listener.getsockname()[1]}"}
    config = {
        "current-context": "relay",
        "contexts": [{"name": "relay", "context": {"cluster": "relay", "user": "relay"}}],
        "clusters": [{"name": "relay", "cluster": cluster}],
        "users": [{"name": "relay", "user": {}}],
    }
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kubeconfig")).write_text(json.dumps(config))
        async with relay.serve(listener, handle):
            yield path, requests
