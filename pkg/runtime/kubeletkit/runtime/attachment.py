"""The streams of a container's own process, for `kubectl attach`.

conmon holds them, and serves them on a socket of packets in the bundle. A packet of output begins
with its stream's number plus one. A FIFO beside the socket takes the terminal's size.
"""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

from kubeletkit.internal.linux.processes import Process
from kubeletkit.internal.tasks import Tasks

_PACKET_BYTES = 8192  # conmon cuts off the end of a much longer packet.
_LARGEST_TERMINAL = 1000  # conmon refuses more rows or columns.


class Attachment:
    def __init__(self, bundle: Path, connection: socket.socket, init: Process) -> None:
        self._bundle = bundle
        self._connection = connection
        self._init = init
        self._loop = asyncio.get_running_loop()

    async def copy_output(self, send: Callable[[int, bytes], Awaitable[None]]) -> None:
        async def deliver(packet: bytes) -> None:
            await send(packet[0] - 1, packet[1:])

        async with Tasks() as tasks:
            ended, sending = tasks.spawn(self._init.wait()), None
            while not ended.done() and (packet := await self._receive()):
                sending = tasks.spawn(deliver(packet))
                await asyncio.wait([sending, ended], return_when=asyncio.FIRST_COMPLETED)
            # conmon exits only once its output is taken, and the container's end must not wait
            # for a client that has stopped reading.
            rest = []
            while packet := await self._receive():
                rest.append(packet)
            if sending:
                await sending
            for packet in rest:
                await deliver(packet)

    async def write(self, data: bytes) -> None:
        with suppress(OSError):
            for at in range(0, len(data), _PACKET_BYTES):
                await self._loop.sock_sendall(self._connection, data[at : at + _PACKET_BYTES])

    async def close_input(self) -> None:
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_WR)

    def resize(self, columns: int, rows: int) -> None:
        line = f"1 {min(rows, _LARGEST_TERMINAL)} {min(columns, _LARGEST_TERMINAL)}\n"
        with suppress(OSError):
            control = os.open(self._bundle / "ctl", os.O_WRONLY | os.O_NONBLOCK)
            with open(control, "wb", buffering=0) as fifo:
                fifo.write(line.encode())

    async def _receive(self) -> bytes:
        # Input that conmon never read is reported as a reset, ahead of the output still to come.
        while True:
            with suppress(ConnectionResetError):
                return await self._loop.sock_recv(self._connection, 1 << 16)


@asynccontextmanager
async def attach(bundle: Path, pid: int) -> AsyncIterator[Attachment]:
    """Attach to the container whose first process is `pid`. Leaving the block detaches."""
    kind = socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK
    with closing(Process(pid)) as init, socket.socket(socket.AF_UNIX, kind) as connection:
        directory = os.open(bundle, os.O_PATH)  # The socket's own path may be too long for one.
        try:
            connection.connect(f"/proc/self/fd/{directory}/attach")
        finally:
            os.close(directory)
        yield Attachment(bundle, connection, init)
