import asyncio
import socket
from types import SimpleNamespace

import pytest

from kubeletkit.internal import relay
from kubeletkit.runtime.connections import open_connection, unix_bridge

RUNTIME = SimpleNamespace(
    open_socket=lambda _, family: socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
)


async def shout(reader, writer):
    writer.write((await reader.read()).upper())


async def test_a_bridge_leads_to_the_pods_port():
    listener = socket.create_server(("127.0.0.1", 0))
    async with (
        relay.serve(listener, shout),
        unix_bridge(RUNTIME, "uid", "localhost", listener.getsockname()[1]) as path,
    ):
        reader, writer = await asyncio.open_unix_connection(path)
        writer.write(b"hello")
        writer.write_eof()
        assert await reader.read() == b"HELLO"
        writer.close()
    assert not path.parent.exists()


async def test_a_closed_port_refuses():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionRefusedError):
            await open_connection(RUNTIME, "uid", *unused.getsockname())
