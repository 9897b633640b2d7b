"""`kubectl port-forward`: connections to the loopback of a pod's network.

Each connection has a channel for its data and one for an error. Over SPDY, plain or inside a
WebSocket, the client opens such a pair for every connection. Over the WebSocket channel protocol,
which the Python client uses, the request lists the ports, and each gets one connection.
"""

import asyncio
import os
from collections.abc import Callable, Coroutine
from contextlib import closing, suppress
from functools import partial
from typing import Any

from aiohttp import hdrs, web

from kubeletkit.internal.model import Json, name, namespace, uid
from kubeletkit.internal.relay import Streams
from kubeletkit.internal.tasks import Tasks
from kubeletkit.node._server import spdy
from kubeletkit.node._server.channels import (
    Channel,
    WebSocketChannels,
    accept_websocket,
    first_of,
    is_websocket,
    offered,
)
from kubeletkit.runtime import Runtime
from kubeletkit.runtime.connections import open_connection

_Forward = Callable[[str, Channel, Channel], Coroutine[Any, Any, None]]

_PROTOCOL = "portforward.k8s.io"
_TUNNEL = f"{spdy.NAME}+{_PROTOCOL}"
_OVER_WEBSOCKET = ("v4.channel.k8s.io", "v4.base64.channel.k8s.io")
_MAX_PORTS = 127  # Each takes two channels, which a byte numbers.


async def serve_port_forward(
    runtime: Runtime, pod: Json, request: web.Request
) -> web.StreamResponse:
    forward = partial(_forward, runtime, pod)
    if not is_websocket(request):
        response, connection, _ = await spdy.upgrade(request, [_PROTOCOL])
        await connection.serve(_forward_pairs(connection, forward))
        return response
    if _TUNNEL in offered(request, hdrs.SEC_WEBSOCKET_PROTOCOL):
        socket = await accept_websocket(request, [_TUNNEL])
        connection = spdy.Connection.inside(socket)
        await connection.serve(_forward_pairs(connection, forward))
        await socket.close()
        return socket
    ports = ",".join(request.query.getall("port", ())).split(",")
    if not all(map(_is_port, ports)) or len(ports) > _MAX_PORTS:
        raise web.HTTPBadRequest(
            text=f'query parameter "port" must list 1 to {_MAX_PORTS} ports from 1 to 65535'
        )
    socket = await accept_websocket(request, _OVER_WEBSOCKET)
    numbered = WebSocketChannels(socket, 2 * len(ports))
    await numbered.serve(_forward_listed(ports, numbered.channels, forward))
    return socket


async def _forward_pairs(connection: spdy.Connection, forward: _Forward) -> None:
    pairs: dict[str, dict[str, Channel]] = {}
    async with Tasks() as tasks:
        while True:
            headers, channel = await connection.accept()
            request = headers.get("requestid", "")
            pair = pairs.setdefault(request, {})
            pair[headers.get("streamtype", "")] = channel
            if pair.keys() >= {"data", "error"}:
                del pairs[request]
                tasks.spawn(forward(headers.get("port", ""), pair["data"], pair["error"]))


async def _forward_listed(ports: list[str], channels: list[Channel], forward: _Forward) -> None:
    for number, channel in enumerate(channels):  # Each channel begins by naming its port.
        await channel.write(int(ports[number // 2]).to_bytes(2, "little"))
    async with Tasks() as tasks:
        pairs = zip(ports, channels[::2], channels[1::2], strict=True)
        await asyncio.wait([tasks.spawn(forward(*pair)) for pair in pairs])


async def _forward(runtime: Runtime, pod: Json, port: str, data: Channel, errors: Channel) -> None:
    errors.discard_input()
    try:
        reader, writer = await _connect(runtime, uid(pod), port)
    except OSError as error:
        where = f"port {port} to pod {name(pod)}_{namespace(pod)}, uid {uid(pod)}"
        await errors.write(f"error forwarding {where}: {error}".encode())
    else:
        with closing(writer):
            async with Tasks() as tasks:
                tasks.spawn(_to_pod(data, writer))
                await first_of(_from_pod(reader, data), data.reset.wait())
    await data.close()
    await errors.close()


async def _connect(runtime: Runtime, pod_uid: str, port: str) -> Streams:
    if not _is_port(port):
        raise OSError("a port is a number from 1 to 65535")
    try:
        return await open_connection(runtime, pod_uid, "127.0.0.1", int(port))
    except OSError as error:
        with suppress(OSError):
            return await open_connection(runtime, pod_uid, "::1", int(port))
        cause = os.strerror(error.errno).lower() if error.errno else error
        raise OSError(f"failed to connect to localhost:{port} inside the pod: {cause}") from error


async def _to_pod(channel: Channel, writer: asyncio.StreamWriter) -> None:
    # What the pod no longer takes is dropped, and its answer is still delivered.
    with suppress(OSError):
        while data := await channel.read():
            writer.write(data)
            await writer.drain()
        writer.write_eof()
    channel.discard_input()


async def _from_pod(reader: asyncio.StreamReader, channel: Channel) -> None:
    with suppress(OSError):
        while data := await reader.read(1 << 16):
            await channel.write(data)


def _is_port(text: str) -> bool:
    return text.isdecimal() and len(text) <= 5 and 0 < int(text) <= 0xFFFF
