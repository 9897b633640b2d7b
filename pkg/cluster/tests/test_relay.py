import asyncio
import contextlib
import dataclasses
import socket

import pytest

from kubeletkit.cluster._supervisor.supervisor import Supervisor
from kubeletkit.internal import relay

from .fakes import killed_cluster

FIRST_ADDRESS = "192.0.2.1"


async def shout(reader, writer):
    writer.write((await reader.read()).upper())
    await writer.drain()


@contextlib.asynccontextmanager
async def egress(folder):
    """Yields a function that sends bytes to the relay, the node's port, and another port."""
    node, other = socket.create_server(("127.0.0.1", 0)), socket.create_server(("127.0.0.1", 0))
    setup = dataclasses.replace(killed_cluster(folder), ports={"node": node.getsockname()[1]})

    async def exchange(request):
        reader, writer = await asyncio.open_unix_connection(setup.folder.egress_socket)
        with contextlib.closing(writer):
            writer.write(request)
            writer.write_eof()
            return await reader.read()

    async with (
        relay.serve(node, shout),
        relay.serve(other, shout),
        Supervisor(setup, lock=-1).running(),
    ):
        yield exchange, node.getsockname()[1], other.getsockname()[1]


async def test_the_nodes_advertised_address_leads_to_loopback_and_half_closes_pass(short_tmp):
    async with egress(short_tmp) as (exchange, port, _):
        body = b"x" * 1_000_000
        answer = await exchange(f"CONNECT {FIRST_ADDRESS}:{port} HTTP/1.1\r\n\r\n".encode() + body)
        assert answer == b"HTTP/1.1 200 OK\r\n\r\n" + body.upper()


@pytest.mark.parametrize("host", [FIRST_ADDRESS, "127.0.0.1", "localhost"])
async def test_a_port_that_is_not_the_clusters_cannot_be_reached(short_tmp, host):
    async with egress(short_tmp) as (exchange, _, other):
        answer = await exchange(f"CONNECT {host}:{other} HTTP/1.1\r\n\r\n".encode())
        assert answer.startswith(b"HTTP/1.1 502 this cluster has no route to")


@pytest.mark.parametrize(
    "head", [b"GET / HTTP/1.1", b"CONNECT localhost:99999 HTTP/1.1", b"\xff" * 70_000], ids=len
)
async def test_anything_but_a_small_connect_is_refused(short_tmp, head):
    async with egress(short_tmp) as (exchange, _, _):
        assert (await exchange(head + b"\r\n\r\n")).startswith(b"HTTP/1.1 400")
