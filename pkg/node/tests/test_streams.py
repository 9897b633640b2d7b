"""Exec, attach and port forwarding, over each protocol that a client may choose."""

import asyncio
import base64
import json
import socket
import ssl
import struct
import zlib
from contextlib import asynccontextmanager, closing
from datetime import UTC, datetime

import aiohttp
import pytest

from kubeletkit.internal import relay
from kubeletkit.node._server import serve
from kubeletkit.node._server.spdy_dictionary import DICTIONARY
from kubeletkit.node.config import KubeletConfig
from kubeletkit.runtime import STDERR, STDOUT, Container

from .certificates import self_signed

SPEC = {
    "containers": [{"name": "open", "stdin": True}],
    "ephemeralContainers": [{"name": "once", "stdin": True, "stdinOnce": True}],
}
POD = {"metadata": {"name": "p", "namespace": "ns", "uid": "u"}, "spec": SPEC}
EXEC = "/exec/ns/p/open?command=x&output=1&error=1"
TUNNEL = "SPDY/3.1+portforward.k8s.io"
SYN_STREAM, SYN_REPLY, RESET, PING = 0x80030001, 0x80030002, 0x80030003, 0x80030006


class Shouter:
    """A process that repeats its input in capitals, says goodbye, and exits with 7."""

    def __init__(self):
        self.input = asyncio.Queue()
        self.left = asyncio.Event()

    async def copy_output(self, send):
        while data := await self.input.get():
            await send(STDOUT, data.upper())
        await send(STDERR, b"bye")

    async def write(self, data):
        self.input.put_nowait(data)

    async def close_input(self):
        self.input.put_nowait(b"")

    def resize(self, columns, rows):
        self.input.put_nowait(f"{columns}x{rows}".encode())

    async def wait(self):
        return 7


class Node:
    """Stands in for the runtime, and calls the port."""

    def __init__(self):
        self.process = Shouter()

    def list_containers(self, uid, name):
        return [Container("id", uid, name, 0, "image", datetime.now(UTC))]

    @asynccontextmanager
    async def exec(self, _container, _command=(), *, stdin=True, tty=False):
        if not stdin:
            await self.process.close_input()
        try:
            yield self.process
        finally:
            self.process.left.set()

    attach_container = exec

    def open_socket(self, _uid, family):
        return socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)

    def websocket(self, path, *protocols):
        url = f"https://127.0.0.1:{self.port}{path}"
        return self.session.ws_connect(url, protocols=protocols, ssl=self.tls)

    @asynccontextmanager
    async def spdy(self, path, protocol):
        if protocol == TUNNEL:
            async with self.websocket(path, protocol) as tunnel:
                yield Spdy(tunnel.receive_bytes, tunnel.send_bytes)
            return
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port, ssl=self.tls)

        async def write(data):
            writer.write(data)

        with closing(writer):
            writer.write(
                f"POST {path} HTTP/1.1\r\nHost: node\r\nContent-Length: 0\r\n"
                "Connection: Upgrade\r\nUpgrade: SPDY/3.1\r\nX-Stream-Protocol-Version: newer\r\n"
                f"X-Stream-Protocol-Version: {protocol}\r\n\r\n".encode()
            )
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            assert head.startswith("HTTP/1.1 101")
            assert f"X-Stream-Protocol-Version: {protocol}\r\n" in head
            yield Spdy(lambda: reader.read(1 << 16), write)


class Spdy:
    """A client. What it has received is kept by stream, or by type for a control frame."""

    def __init__(self, read, write):
        self.read, self.write = read, write
        self.deflater = zlib.compressobj(zdict=DICTIONARY)
        self.unread, self.last = b"", -1
        self.received, self.ended = {}, set()

    async def send(self, kind, payload=b"", fin=False):
        frame = struct.pack("!II", kind, fin << 24 | len(payload)) + payload
        await self.write(frame[:5])  # A frame need not arrive whole.
        await self.write(frame[5:])

    async def open(self, **headers):
        texts = [str(text).encode() for pair in headers.items() for text in pair]
        block = len(headers).to_bytes(4) + b"".join(len(t).to_bytes(4) + t for t in texts)
        block = self.deflater.compress(block) + self.deflater.flush(zlib.Z_SYNC_FLUSH)
        self.last += 2
        await self.send(SYN_STREAM, self.last.to_bytes(4) + bytes(6) + block)
        assert (await self.next(SYN_REPLY))[:4] == self.last.to_bytes(4)
        return self.last

    async def connect(self, port):
        headers = {"port": port, "requestid": self.last}
        return [await self.open(streamtype=kind, **headers) for kind in ("error", "data")]

    async def next(self, kind):
        while not self.received.get(kind):
            await self.receive()
        return self.received.pop(kind)

    async def all(self, stream):
        while stream not in self.ended:
            await self.receive()
        return self.received.pop(stream)

    async def receive(self):
        while len(self.unread) < (end := 8 + int.from_bytes(self.unread[5:8])):
            data = await self.read()
            assert data
            self.unread += data
        frame, self.unread = self.unread[:end], self.unread[end:]
        kind = int.from_bytes(frame[:4])
        self.received[kind] = self.received.get(kind, b"") + frame[8:]
        if frame[4]:
            self.ended.add(kind)


@pytest.fixture
async def node(tmp_path):
    both = self_signed(tmp_path / "certificate")
    config = KubeletConfig(
        port=0, tls_cert_file=both, tls_private_key_file=both, client_ca_file=both
    )
    node = Node()
    node.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    node.tls.check_hostname = False
    node.tls.load_verify_locations(both)
    node.tls.load_cert_chain(both)
    async with (
        serve(config, node, lambda *_: POD) as node.port,
        aiohttp.ClientSession() as node.session,
    ):
        yield node


@pytest.fixture
async def ports():
    """One where a server shouts until its input ends, one where nothing listens, and an event."""
    hung_up = asyncio.Event()

    async def shout(reader, writer):
        while data := await reader.read(1 << 16):
            writer.write(data.upper())
        writer.write(b".")
        hung_up.set()

    listener = socket.create_server(("127.0.0.1", 0))
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        async with relay.serve(listener, shout):
            yield listener.getsockname()[1], unused.getsockname()[1], hung_up


def test_the_dictionary_has_the_checksum_that_clients_name():
    assert (len(DICTIONARY), zlib.adler32(DICTIONARY)) == (1423, 0xE3C6A7C2)


@pytest.mark.parametrize(
    "protocol", ["v5.", "v4.", "v4.base64.", "", "base64.", None], ids=lambda name: repr(name)
)
async def test_exec_reports_its_exit_code_as_the_protocol_does(node, protocol):
    async with node.websocket(EXEC, *[f"{protocol}channel.k8s.io"] * (protocol is not None)) as ws:
        messages = [message.data async for message in ws]
    if "base64" in (protocol or ""):
        messages = [bytes([int(text[0])]) + base64.b64decode(text[1:]) for text in messages]
    opened, output, status = messages
    assert (opened, output, status[0]) == (b"\1", b"\2bye", 3)
    if protocol and protocol.startswith("v"):
        assert json.loads(status[1:])["details"]["causes"][0]["message"] == "7"
    else:
        assert status[1:] == b"command terminated with non-zero exit code: exit code 7"


async def test_a_command_may_be_as_long_as_the_kernel_allows_an_argument(node):
    async with node.websocket(f"{EXEC}&command={'a' * 131_071}", "v5.channel.k8s.io") as ws:
        assert b"\2bye" in [message.data async for message in ws]


async def test_an_unknown_protocol_is_refused(node):
    with pytest.raises(aiohttp.WSServerHandshakeError, match="400"):
        await node.websocket(EXEC, "v9.channel.k8s.io")


async def test_exec_over_spdy_carries_input_sizes_and_pings(node):
    async with node.spdy(f"{EXEC}&input=1&tty=1", "v4.channel.k8s.io") as client:
        error, stdin, stdout, resize = [
            await client.open(streamtype=name) for name in ("error", "stdin", "stdout", "resize")
        ]
        await client.send(PING, b"\0\0\0\1")
        assert await client.next(PING) == b"\0\0\0\1"
        await client.send(resize, b"nonsense")
        await client.send(resize, b'{"Width":80,"Height":24}\n')
        assert await client.next(stdout) == b"80X24"
        await client.send(stdin, b"a" * 300_000, fin=True)
        assert await client.all(stdout) == b"A" * 300_000
        assert json.loads(await client.all(error))["reason"] == "NonZeroExitCode"


@pytest.mark.parametrize("last_words", [b"", struct.pack("!II", SYN_STREAM, 12) + b"not zlib ..."])
async def test_exec_over_spdy_ends_with_a_client_that_leaves_or_babbles(node, last_words):
    async with node.spdy("/exec/ns/p/open?command=x&input=1", "channel.k8s.io") as client:
        await client.open(streamtype="error")
        await client.open(streamtype="stdin")
        if last_words:
            await client.send(PING, bytes(4))
            await client.next(PING)
            await client.write(last_words)
            assert await client.read() == b""
    await node.process.left.wait()


@pytest.mark.parametrize(("container", "rest"), [("once", [b"\2bye"]), ("open", [])])
async def test_the_end_of_input_detaches_unless_the_container_has_stdin_once(node, container, rest):
    path = f"/attach/ns/p/{container}?input=1&output=1&error=1"
    async with node.websocket(path, "v5.channel.k8s.io") as ws:
        assert await ws.receive_bytes() == b"\1"
        await ws.send_bytes(b"\0hello")
        assert await ws.receive_bytes() == b"\1HELLO"
        if not rest:  # Such a container never sees the end.
            node.process.close_input = lambda: asyncio.sleep(0)
        await ws.send_bytes(b"\xff\0")
        *output, status = [message.data async for message in ws]
    assert (output, json.loads(status[1:])["status"]) == (rest, "Success")


@pytest.mark.parametrize("protocol", ["portforward.k8s.io", TUNNEL])
async def test_spdy_forwards_connections_side_by_side(node, ports, protocol):
    served, closed, hung_up = ports
    async with node.spdy("/portForward/ns/p", protocol) as client:
        (_, given_up), (error, data) = await client.connect(served), await client.connect(served)
        await client.send(given_up, b"first")
        assert await client.next(given_up) == b"FIRST"
        await client.send(RESET, given_up.to_bytes(4) + (5).to_bytes(4))
        await hung_up.wait()
        for port, why in ((closed, b"connection refused"), (70000, b"from 1 to 65535")):
            refusal, _ = await client.connect(port)
            assert why in await client.all(refusal)
        await client.send(data, b"b" * 300_000, fin=True)
        assert await client.all(data) == b"B" * 300_000 + b"."
        assert await client.all(error) == b""


async def test_the_channel_protocol_forwards_the_ports_that_it_lists(node, ports):
    served, closed, _ = ports
    path = f"/portForward/ns/p?port={served},{closed}"
    async with node.websocket(path, "v4.channel.k8s.io") as ws:
        for channel, port in enumerate([served, served, closed, closed]):
            assert await ws.receive_bytes() == struct.pack("<BH", channel, port)
        assert (await ws.receive_bytes()).startswith(b"\3error forwarding port %d " % closed)
        await ws.send_bytes(b"\0hello")
        assert await ws.receive_bytes() == b"\0HELLO"


@pytest.mark.parametrize("query", ["", "?port=0", "?port=80,http", "?port=65536"])
async def test_a_bad_list_of_ports_is_refused(node, query):
    with pytest.raises(aiohttp.WSServerHandshakeError, match="400"):
        await node.websocket(f"/portForward/ns/p{query}", "v4.channel.k8s.io")
