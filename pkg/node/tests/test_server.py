"""The node's port, over real TLS."""

import asyncio
import ssl
from dataclasses import replace
from datetime import UTC, datetime

import aiohttp
import pytest

from kubeletkit.core import UsageError
from kubeletkit.node._server import serve
from kubeletkit.node._server.logs import choose_run
from kubeletkit.node.config import KubeletConfig
from kubeletkit.runtime import Container

from .certificates import self_signed

NOW = datetime.now(UTC)
ENDED = Container("first", "u", "c", 0, "image", NOW, exit_code=1)
RUNNING = Container("second", "u", "c", 1, "image", NOW)
POD = {"metadata": {"name": "p", "uid": "u"}, "spec": {"containers": [{"name": "c"}]}}


class Node:
    """Stands in for the runtime, and calls the port."""

    def __init__(self, directory):
        self.directory = directory
        self.ended = asyncio.Event()

    def list_containers(self, _uid, _name):
        return [replace(run, log_path=self.log_path(run)) for run in (ENDED, RUNNING)]

    def log_path(self, run):
        return self.directory / run.id

    async def wait_container(self, _run):
        await self.ended.wait()

    def say(self, run, text):
        with self.log_path(run).open("a") as file:
            file.write(f"{NOW.isoformat()} stdout F {text}\n")

    def get(self, path, identity="client"):
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname = False
        tls.load_verify_locations(self.directory / "server")
        if identity:
            tls.load_cert_chain(self.directory / identity)
        return self.session.get(f"https://127.0.0.1:{self.port}{path}", ssl=tls)

    async def answer(self, path, identity="client"):
        async with self.get(path, identity) as response:
            return response.status, await response.text()


@pytest.fixture
async def node(tmp_path):
    server, client = self_signed(tmp_path / "server"), self_signed(tmp_path / "client")
    config = KubeletConfig(
        port=0, tls_cert_file=server, tls_private_key_file=server, client_ca_file=client
    )
    node = Node(tmp_path)
    async with (
        serve(config, node, lambda _, name: POD if name == "p" else None) as node.port,
        aiohttp.ClientSession() as node.session,
    ):
        yield node


async def test_only_a_certificate_from_the_client_ca_is_served(node):
    assert await node.answer("/healthz") == (200, "ok")
    for path in ("/healthz", "/containerLogs/ns/p/c", "/exec/ns/p/c?command=id", "/other"):
        assert await node.answer(path, identity=None) == (401, "Unauthorized\n")
    self_signed(node.directory / "stranger")
    with pytest.raises(aiohttp.ClientConnectionError):
        await node.answer("/healthz", "stranger")


async def test_the_port_does_not_open_without_a_client_ca():
    with pytest.raises(UsageError, match="clientCAFile"):
        async with serve(KubeletConfig(port=0), None, None):
            pass


@pytest.mark.parametrize(
    ("path", "status", "text"),
    [
        ("/other", 404, "404 page not found"),
        ("/containerLogs/ns/q/c", 404, 'pod "q" does not exist'),
        ("/containerLogs/ns/p/..%2Fc", 404, 'container "../c" not found in pod "p"'),
        ("/containerLogs/ns/p/c?tailLines=-1", 400, "tailLines must be a whole number"),
        ("/containerLogs/ns/p/c?sinceTime=noon", 400, "RFC 3339"),
        ("/exec/ns/p/c", 400, "needs a command"),
        ("/exec/ns/p/c?command=id", 400, "Upgrade request required"),
        ("/containerLogs/ns/p/c?stream=Stderr", 400, "one stream of a log alone"),
        ("/portForward/ns/q", 404, 'pod "q" does not exist'),
        ("/stats/summary", 404, "has no /stats"),
        ("/metrics/resource", 404, "has no /metrics/resource"),
    ],
)
async def test_a_bad_request_is_told_why(node, path, status, text):
    answer = await node.answer(path)
    assert answer[0] == status
    assert text in answer[1]


async def test_a_followed_log_streams_until_the_container_ends(node):
    node.say(RUNNING, "one")
    async with asyncio.timeout(30), node.get("/containerLogs/ns/p/c?follow=true") as response:
        assert await response.content.readline() == b"one\n"
        node.say(RUNNING, "two")
        assert await response.content.readline() == b"two\n"
        node.say(RUNNING, "three")
        node.ended.set()
        assert await response.read() == b"three\n"


def test_previous_is_the_run_in_the_pods_last_state():
    crashed = replace(RUNNING, exit_code=1)
    waiting = {"name": "c", "state": {"waiting": {"reason": "CrashLoopBackOff"}}}
    backing_off = POD | {"status": {"containerStatuses": [waiting]}}
    assert choose_run(POD, "c", [ENDED, RUNNING], previous=True) == ENDED
    assert choose_run(POD, "c", [ENDED, crashed], previous=True) == ENDED
    assert choose_run(backing_off, "c", [ENDED, crashed], previous=True) == crashed
    with pytest.raises(UsageError, match="is waiting to start: CrashLoopBackOff"):
        choose_run(backing_off, "c", [], previous=False)
