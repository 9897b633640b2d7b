import asyncio
import contextlib
import os
import signal
import socket

import pytest

from kubeletkit.core import KubeletKitError, UsageError
from kubeletkit.internal.tasks.service import run
from kubeletkit.internal.tasks.status import Metric, parse_address, serve_status


async def ask(port, request):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        writer.write(request)
        return (await asyncio.wait_for(reader.read(), 20)).decode(errors="replace")


def get(path):
    return f"GET {path} HTTP/1.1\r\nHost: x\r\n\r\n".encode()


async def test_healthz_reports_the_problem_and_metrics_are_escaped():
    problems = [None, "not registered"]
    metric = Metric("calls_total", "counter", "Calls.", [({"who": 'a"b'}, 2)])
    async with serve_status("127.0.0.1:0", problems.pop, lambda: [metric]) as port:
        reply = await ask(port, get("/healthz"))
        assert reply.startswith("HTTP/1.1 503")
        assert reply.endswith("not registered\n")
        assert (await ask(port, get("/healthz?verbose"))).startswith("HTTP/1.1 200")
        assert 'calls_total{who="a\\"b"} 2.0' in await ask(port, get("/metrics"))
        assert (await ask(port, get("/other"))).startswith("HTTP/1.1 404")
        assert (await ask(port, b"\xff\r\n\r\n")).startswith("HTTP/1.1 400")


async def test_a_silent_client_holds_up_neither_others_nor_the_end():
    with contextlib.ExitStack() as silent:
        async with serve_status("127.0.0.1:0", lambda: None, list) as port:
            silent.enter_context(socket.create_connection(("127.0.0.1", port)))
            assert (await ask(port, get("/healthz"))).endswith("ok\n")
        async with serve_status(f"127.0.0.1:{port}", lambda: "again", list):
            assert (await ask(port, get("/healthz"))).endswith("again\n")


async def test_a_port_in_use_is_named():
    async with serve_status("127.0.0.1:0", lambda: None, list) as port:
        with pytest.raises(KubeletKitError, match=f"cannot listen on 127.0.0.1:{port}"):
            async with serve_status(f"127.0.0.1:{port}", lambda: None, list):
                pass


@pytest.mark.parametrize(
    ("address", "parsed"),
    [(80, (None, 80)), (":80", (None, 80)), ("a:1", ("a", 1)), ("[::1]:2", ("::1", 2))],
)
def test_addresses(address, parsed):
    assert parse_address(address) == parsed


@pytest.mark.parametrize("address", ["", "host", "a:65536", "a:-1", "a:²"])
def test_a_bad_address_is_refused(address):
    with pytest.raises(UsageError, match="PORT or HOST:PORT"):
        parse_address(address)


def test_a_signal_ends_the_service_cleanly():
    steps = []

    @contextlib.asynccontextmanager
    async def service():
        try:
            os.kill(os.getpid(), signal.SIGTERM)
            yield
        finally:
            await asyncio.sleep(0)
            steps.append("left")

    run(service())
    assert steps == ["left"]


@pytest.mark.parametrize(("kind", "status"), [(KubeletKitError, 1), (UsageError, 2)])
def test_an_expected_error_is_a_sentence_and_a_status(kind, status, caplog):
    @contextlib.asynccontextmanager
    async def service():
        raise kind("no good")
        yield

    with pytest.raises(SystemExit) as stopped:
        run(service())
    assert stopped.value.code == status
    assert caplog.messages == ["no good"]
