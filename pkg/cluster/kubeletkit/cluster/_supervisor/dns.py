"""Carries DNS queries from a node's network to CoreDNS, without reading them.

Since the address is ours, the first query can start CoreDNS and wait for it, and is not lost.
"""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Callable

from kubeletkit.cluster._components.component import DNS_IP
from kubeletkit.internal import relay
from kubeletkit.internal.linux.networks import NetworkNamespace
from kubeletkit.internal.tasks import Tasks

_SERVER = ("127.0.0.1", 53)
_PATIENCE = 10.0
_MAX_DATAGRAM = 1 << 16
_MAX_PENDING = 128  # Each holds a socket. Further queries wait in the kernel's buffer.


@contextlib.asynccontextmanager
async def serve(
    near: NetworkNamespace, far: NetworkNamespace, need: Callable[[], None]
) -> AsyncIterator[None]:
    """Listens in `near`, for a server on the loopback of `far` that `need` starts."""
    loop, room = asyncio.get_running_loop(), asyncio.Semaphore(_MAX_PENDING)

    async def attempts() -> AsyncIterator[None]:
        need()
        deadline = loop.time() + _PATIENCE
        while loop.time() < deadline:
            yield
            await asyncio.sleep(0.02)

    async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async for _ in attempts():
            with contextlib.suppress(ConnectionRefusedError):
                server = await relay.connect(far.open_socket(), _SERVER)
                await relay.splice((reader, writer), server)
                return

    async def answer(query: bytes, client: tuple[str, int]) -> None:
        with contextlib.suppress(OSError), far.open_socket(socket.SOCK_DGRAM) as server:
            server.connect(_SERVER)
            async for _ in attempts():
                with contextlib.suppress(ConnectionRefusedError):
                    server.send(query)
                    reply = await asyncio.wait_for(loop.sock_recv(server, _MAX_DATAGRAM), _PATIENCE)
                    datagrams.sendto(reply, client)
                    return

    async def receive() -> None:
        while await room.acquire():
            query = await loop.sock_recvfrom(datagrams, _MAX_DATAGRAM)
            tasks.spawn(answer(*query)).add_done_callback(lambda _: room.release())

    with near.open_socket(socket.SOCK_DGRAM) as datagrams, near.open_socket() as listener:
        for each in (datagrams, listener):
            each.bind((DNS_IP, 53))
        async with relay.serve(listener, carry), Tasks() as tasks:
            tasks.spawn(receive())
            yield
