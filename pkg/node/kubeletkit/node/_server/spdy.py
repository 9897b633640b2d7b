"""The server's side of SPDY/3.1, as far as Kubernetes uses it. Python has no maintained library.

The client opens streams and names them in headers. The node accepts each one, carries data and
answers pings. Kubernetes' clients use no flow control, settings or priorities, so those frames
are passed over. The frames travel on the upgraded connection itself, or inside a WebSocket.
"""

import asyncio
import struct
import zlib
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self

from aiohttp import WSMsgType, hdrs, web

from kubeletkit.node._server.channels import Channel, first_of, offered
from kubeletkit.node._server.spdy_dictionary import DICTIONARY

NAME = "SPDY/3.1"

_PROTOCOL_HEADER = "X-Stream-Protocol-Version"
_CONTROL = 0x8003_0000  # The top bit, and version 3. The frame's type follows.
_SYN_STREAM, _SYN_REPLY, _RST_STREAM, _PING = (_CONTROL | kind for kind in (1, 2, 3, 6))
_FIN = 1
_MAX_HEADER_BYTES = 64 << 10
_LINGER_SECONDS = 30


class Connection:
    def __init__(
        self, read: Callable[[], Awaitable[bytes]], write: Callable[[bytes], Awaitable[None]]
    ) -> None:
        self._read, self._write = read, write
        self._unread = bytearray()
        self._inflater = zlib.decompressobj(zdict=DICTIONARY)
        self._deflater = zlib.compressobj(zdict=DICTIONARY)
        self._channels: dict[int, Channel] = {}
        self._opened = asyncio.Queue[tuple[dict[str, str], Channel]]()

    @classmethod
    def inside(cls, socket: web.WebSocketResponse) -> Self:
        async def read() -> bytes:
            while (message := await socket.receive()).type is WSMsgType.BINARY:
                if message.data:
                    return bytes(message.data)
            return b""

        return cls(read, socket.send_bytes)

    async def accept(self) -> tuple[dict[str, str], Channel]:
        """The next stream that the client opens, with its headers in lower case."""
        return await self._opened.get()

    async def serve(self, work: Coroutine[Any, Any, None]) -> None:
        """Do `work`, unless the client leaves first or does not speak SPDY."""

        async def work_and_linger() -> None:
            await work
            for channel in [*self._channels.values()]:
                await channel.close()
            # The client hangs up once it has read everything. Doing so first could lose output.
            await asyncio.sleep(_LINGER_SECONDS)

        try:
            await first_of(self._receive(), work_and_linger())
        finally:
            work.close()

    async def _receive(self) -> None:
        with suppress(EOFError, struct.error, zlib.error):
            while True:
                kind, rest = struct.unpack("!II", await self._take(8))
                flags, payload = rest >> 24, await self._take(rest & 0xFF_FFFF)
                if kind == _PING:
                    await self._send(_PING, payload)
                elif kind == _SYN_STREAM:
                    await self._open(payload, flags)
                elif kind == _RST_STREAM:
                    if channel := self._channels.pop(int.from_bytes(payload[:4]), None):
                        channel.reset.set()
                        await channel.feed(b"")
                elif channel := self._channels.get(kind):  # Data begins with its stream's ID.
                    if payload:
                        await channel.feed(payload)
                    if flags & _FIN:
                        await channel.feed(b"")

    async def _open(self, payload: bytes, flags: int) -> None:
        stream = int.from_bytes(payload[:4])
        headers = _parse_headers(self._inflater.decompress(payload[10:], _MAX_HEADER_BYTES))
        channel = Channel(partial(self._send, stream), partial(self._finish, stream))
        self._channels[stream] = channel
        no_headers = self._deflater.compress(bytes(4)) + self._deflater.flush(zlib.Z_SYNC_FLUSH)
        await self._send(_SYN_REPLY, payload[:4] + no_headers)
        self._opened.put_nowait((headers, channel))
        if flags & _FIN:
            await channel.feed(b"")

    async def _finish(self, stream: int) -> None:
        if self._channels.pop(stream, None):
            await self._send(stream, b"", _FIN)

    async def _send(self, kind: int, payload: bytes, flags: int = 0) -> None:
        await self._write(struct.pack("!II", kind, flags << 24 | len(payload)) + payload)

    async def _take(self, size: int) -> bytes:
        while len(self._unread) < size:
            if not (data := await self._read()):
                raise EOFError
            self._unread += data
        taken = bytes(self._unread[:size])
        del self._unread[:size]
        return taken


async def upgrade(
    request: web.Request, protocols: Sequence[str]
) -> tuple[web.StreamResponse, Connection, str]:
    """Switch to SPDY. Also returns the first of the client's protocols that is in `protocols`."""
    if request.headers.get(hdrs.UPGRADE, "").upper() != NAME:
        raise web.HTTPBadRequest(text=f"Upgrade request required, to a WebSocket or {NAME}")
    chosen = next((name for name in offered(request, _PROTOCOL_HEADER) if name in protocols), None)
    if chosen is None:
        raise web.HTTPForbidden(text=f"unable to upgrade: the node speaks {', '.join(protocols)}")
    if request.transport is None:
        raise ConnectionResetError
    incoming = _Incoming()
    incoming.reader.set_transport(request.transport)  # It pauses the client when it is full.
    # aiohttp hands over a connection in this way only, which its WebSockets use too.
    request.protocol.set_parser(incoming)  # type: ignore[arg-type]
    headers = {hdrs.CONNECTION: "Upgrade", hdrs.UPGRADE: NAME, _PROTOCOL_HEADER: chosen}
    response = web.StreamResponse(status=101, headers=headers)
    response.force_close()
    await response.prepare(request)
    return response, Connection(partial(incoming.reader.read, 1 << 16), response.write), chosen


class _Incoming:
    """Takes the place of aiohttp's parser, and keeps the bytes as they are."""

    def __init__(self) -> None:
        self.reader = asyncio.StreamReader()
        self.feed_eof = self.reader.feed_eof

    def feed_data(self, data: bytes) -> tuple[bool, bytes]:
        self.reader.feed_data(data)
        return False, b""


def _parse_headers(block: bytes) -> dict[str, str]:
    """After a count come names and values in turn, each behind its length."""
    texts, at = [], 4
    while at < len(block):
        (size,) = struct.unpack_from("!I", block, at)
        texts.append(block[at + 4 : at + 4 + size].decode(errors="replace"))
        at += 4 + size
    return dict(zip(texts[::2], texts[1::2], strict=False))
