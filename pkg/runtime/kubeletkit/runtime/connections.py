"""TCP connections made from inside a pod's network, on top of `Runtime.open_socket`."""

import asyncio
import socket
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from kubeletkit.internal import relay
from kubeletkit.runtime import Runtime


async def open_connection(runtime: Runtime, uid: str, host: str, port: int) -> relay.Streams:
    """Try each address of `host`, which the node resolves. Raises the first one's `OSError`."""
    loop = asyncio.get_running_loop()
    failures = []
    for family, *_, address in await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM):
        connection = runtime.open_socket(uid, family)
        try:
            await loop.sock_connect(connection, address)
            return await asyncio.open_connection(sock=connection)
        except BaseException as error:
            connection.close()
            if not isinstance(error, OSError):
                raise
            failures.append(error)
    raise failures[0]


@asynccontextmanager
async def unix_bridge(runtime: Runtime, uid: str, host: str, port: int) -> AsyncIterator[Path]:
    """Connect, and yield a unix socket that leads to that one connection.

    It is for clients that make their own sockets, as gRPC does.
    """
    far = await open_connection(runtime, uid, host, port)
    unused = [far]

    async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if unused:
            await relay.splice((reader, writer), unused.pop())

    try:
        # Not in $TMPDIR, since a socket's path must be short.
        with tempfile.TemporaryDirectory(prefix="kubeletkit-", dir="/tmp") as directory:
            path = Path(directory, "socket")
            async with relay.serve(relay.unix_listener(path), carry):
                yield path
    finally:
        far[1].close()
