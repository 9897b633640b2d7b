"""Several byte streams over one upgraded request, and the WebSocket way of carrying them.

Exec, attach and port forwarding work with `Channel`s, whether a WebSocket or SPDY carries them.
One task reads the connection and feeds each channel. Neither protocol has flow control as
Kubernetes uses it, so a channel that is not read holds up the others, as on a kubelet.
"""

import asyncio
import base64
import binascii
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from aiohttp import WSMsgType, hdrs, web

from kubeletkit.internal.tasks import Tasks

_WAITING_MESSAGES = 16
_MAX_MESSAGE_BYTES = 32 << 20
_CLOSE = 255


class Channel:
    def __init__(
        self,
        write: Callable[[bytes], Awaitable[None]],
        finish: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self.write = write
        self.reset = asyncio.Event()
        """Set once the client has given the channel up in both directions."""
        self._finish = finish
        self._incoming = asyncio.Queue[bytes](_WAITING_MESSAGES)
        self._wanted = True

    async def read(self) -> bytes:
        """The client's next message, or nothing once to say that it sends no more."""
        return await self._incoming.get()

    async def feed(self, data: bytes) -> None:
        if self._wanted:
            await self._incoming.put(data)

    def discard_input(self) -> None:
        self._wanted = False
        while not self._incoming.empty():
            self._incoming.get_nowait()

    async def close(self) -> None:
        """Read and write no more, and tell the client if the protocol has a way to."""
        self.discard_input()
        if self._finish:
            await self._finish()


async def first_of(*works: Coroutine[Any, Any, object]) -> None:
    """Run them until one ends. A client that has left is no error."""
    with suppress(ConnectionError):
        async with Tasks() as tasks:
            await asyncio.wait(map(tasks.spawn, works), return_when=asyncio.FIRST_COMPLETED)


def is_websocket(request: web.Request) -> bool:
    return request.headers.get(hdrs.UPGRADE, "").lower() == "websocket"


def offered(request: web.Request, header: str) -> list[str]:
    return [name.strip() for line in request.headers.getall(header, ()) for name in line.split(",")]


async def accept_websocket(request: web.Request, protocols: Sequence[str]) -> web.WebSocketResponse:
    """A client that names no protocol gets the oldest, whose `ws_protocol` is None."""
    asked = offered(request, hdrs.SEC_WEBSOCKET_PROTOCOL)
    if any(asked) and set(asked).isdisjoint(protocols):
        raise web.HTTPBadRequest(text=f"unable to upgrade: the node speaks {', '.join(protocols)}")
    socket = web.WebSocketResponse(
        protocols=protocols, compress=False, max_msg_size=_MAX_MESSAGE_BYTES
    )
    await socket.prepare(request)
    return socket


class WebSocketChannels:
    """The `channel.k8s.io` protocols: the first byte of each message numbers its channel."""

    def __init__(self, socket: web.WebSocketResponse, count: int) -> None:
        self._socket = socket
        self._base64 = "base64" in (socket.ws_protocol or "")
        self.channels = [Channel(partial(self._send, number)) for number in range(count)]

    async def serve(self, work: Coroutine[Any, Any, None]) -> None:
        """Do `work`, unless the client leaves first, and close the connection."""
        await first_of(self._receive(), work)
        await self._socket.close()

    async def _send(self, number: int, data: bytes) -> None:
        if self._base64:
            await self._socket.send_str(chr(ord("0") + number) + base64.b64encode(data).decode())
        else:
            await self._socket.send_bytes(bytes([number]) + data)

    async def _receive(self) -> None:
        async for message in self._socket:
            if message.type not in (WSMsgType.BINARY, WSMsgType.TEXT) or len(message.data) < 2:
                continue
            raw = message.data.encode() if isinstance(message.data, str) else message.data
            number, data = raw[0], raw[1:]
            if number == _CLOSE:  # From version 5 on, a client can end its input.
                number, data = data[0], b""
            elif self._base64:
                try:
                    number, data = number - ord("0"), base64.b64decode(data, validate=True)
                except binascii.Error:
                    return
            if 0 <= number < len(self.channels):
                await self.channels[number].feed(data)
