"""Carries connections between the API server and a node that it cannot dial itself."""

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

        with contextlib.closing(await asyncio.start_server(accept, sock=listener)):
            yield


def unix_listener(path: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    return listener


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
        await _splice((reader, writer), far)

    return handle


def forward(port: int) -> Handler:
    """Returns a handler that passes each connection to a port on this process's loopback."""

    async def handle(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await _splice((reader, writer), await asyncio.open_connection("127.0.0.1", port))

    return handle


async def _splice(near: Streams, far: Streams) -> None:
    with contextlib.closing(far[1]):
        await asyncio.gather(_pump(near[0], far[1]), _pump(far[0], near[1]))


async def _pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
        writer.write_eof()
    except OSError:
        writer.close()  # That ends the opposite direction too.
