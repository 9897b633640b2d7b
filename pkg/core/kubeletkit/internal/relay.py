"""Carries TCP connections in and out of network namespaces, such as a node's or a pod's."""

import asyncio
import contextlib
import re
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

from kubeletkit.core import KubeletKitError
from kubeletkit.internal.tasks import Tasks

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
Handler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]

_CONNECT = re.compile(rb"CONNECT ([\w.-]{1,253}):(\d{1,5}) HTTP/1\.[01]\r\n")


@contextlib.asynccontextmanager
async def serve(listener: socket.socket, handle: Handler) -> AsyncIterator[None]:
    """Serves a bound socket. Leaving the block closes it and every connection."""

    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            await handle(reader, writer)

    async with Tasks() as tasks:

        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            tasks.spawn(converse(reader, writer))

        # In two steps, so that a cancellation cannot leave the loop watching the socket.
        server = await asyncio.start_server(accept, sock=listener, start_serving=False)
        with contextlib.closing(server):
            await server.start_serving()
            yield


def unix_listener(path: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    return listener


async def connect(connection: socket.socket, address: tuple[str, int]) -> Streams:
    """Connects a socket that does not block, which may be of another network. Takes it over."""
    try:
        await asyncio.get_running_loop().sock_connect(connection, address)
    except BaseException:
        connection.close()
        raise
    return await asyncio.open_connection(sock=connection)


def tunnel(dial: Callable[[str, int], Awaitable[Streams]]) -> Handler:
    """Returns an HTTP CONNECT proxy. `dial` decides what it may reach. A request has 64 KiB."""

    async def handle(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            target = _CONNECT.match(await reader.readuntil(b"\r\n\r\n"))
        except asyncio.LimitOverrunError:
            target = None
        if not target or int(target[2]) > 0xFFFF:
            writer.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            return
        try:
            far = await dial(target[1].decode(), int(target[2]))
        except (OSError, KubeletKitError) as error:
            writer.write(f"HTTP/1.1 502 {' '.join(str(error).split())}\r\n\r\n".encode())
            return
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await splice((reader, writer), far)

    return handle


def forward(port: int, host: str = "127.0.0.1") -> Handler:
    """Returns a handler that passes each connection to an address in this process's network."""

    async def handle(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await splice((reader, writer), await asyncio.open_connection(host, port))

    return handle


async def carry(listener: socket.socket, host: str, port: int) -> None:
    """Forwards each connection to `listener` until it is cancelled, and then closes it."""
    async with serve(listener, forward(port, host)):
        await asyncio.Event().wait()


async def splice(near: Streams, far: Streams) -> None:
    """Carries both directions to their ends, and closes `far`."""
    with contextlib.closing(far[1]):
        await asyncio.gather(_pump(near[0], far[1]), _pump(far[0], near[1]))


async def _pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    # asyncio does this only for sockets that it made. A unix socket has no such option.
    with contextlib.suppress(OSError):
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    try:
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
        writer.write_eof()
    except OSError:
        writer.close()  # That ends the opposite direction too.
