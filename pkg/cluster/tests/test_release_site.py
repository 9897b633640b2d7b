"""Downloads, from a mirror on loopback."""

import asyncio
import contextlib
import hashlib
import os
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from kubeletkit.cluster import ClusterError, ClusterOptions, programs
from kubeletkit.core import UsageError

NAMES = ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl"]


def content(name):
    return f"#!/bin/sh\necho {name}\n".encode()


class Mirror:
    """Has 1.37.3. `faults` holds, by file name, a handler to answer in its place."""

    def __init__(self):
        self.asked, self.faults = [], {}

    async def answer(self, request):
        self.asked.append(request.url)
        if not request.path.startswith("/k8s/v1.37.3/bin/linux/"):
            return web.Response(status=404)
        if fault := self.faults.get(name := request.url.name):
            return await fault(request)
        body = content(name.removesuffix(".sha256"))
        return web.Response(body=hashlib.sha256(body).hexdigest() if "." in name else body)


@pytest.fixture
def serve(monkeypatch, tmp_path):
    async def install(specs, prefix):
        prefix.mkdir()

    monkeypatch.setattr(programs, "_install", install)
    monkeypatch.setenv("KUBELETKIT_CACHE", str(tmp_path))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)

    @contextlib.asynccontextmanager
    async def serve():
        mirror = Mirror()
        async with RawTestServer(mirror.answer) as server:
            mirror.url = server.make_url("/k8s/")
            monkeypatch.setenv("KUBELETKIT_KUBERNETES_MIRROR", str(mirror.url))
            yield mirror

    return serve


def find(version="1.37"):
    return programs.find_programs(ClusterOptions(node=None, kubernetes=version))


def installed(cache):
    return sorted(path.name for path in cache.glob("programs/kubernetes-v*/*"))


def replying(**response):
    async def reply(request):
        return web.Response(**response)

    return reply


async def begin(request):
    response = web.StreamResponse(headers={"Content-Length": "1000"})
    await response.prepare(request)
    await response.write(b"#!/bin")
    return response


async def cut_short(request):
    response = await begin(request)
    request.transport.close()
    return response


async def test_programs_are_downloaded_once_however_many_ask_at_a_time(serve):
    async with serve() as mirror:
        first, *others = await asyncio.gather(find(), find("v1.37.3"), find("1.37.3"))
        assert others == [first, await find()]
    assert len(mirror.asked) == 2 * len(NAMES)
    for name in NAMES:
        assert Path(first[name]).read_bytes() == content(name)
        assert os.access(first[name], os.X_OK)


async def test_only_a_missing_program_is_fetched_later(serve):
    async with serve() as mirror:
        os.unlink((await find())["kubectl"])
        mirror.asked.clear()
        await find()
    assert [url.name for url in mirror.asked] == ["kubectl.sha256", "kubectl"]


async def test_a_version_in_conda_forge_is_not_downloaded(serve):
    async with serve() as mirror:
        old, default = await find("1.33"), await find(None)
    assert old["kube-apiserver"] != default["kube-apiserver"]
    assert not mirror.asked


@pytest.mark.parametrize(
    ("file", "fault", "cause"),
    [
        ("kubectl", replying(body=b"other"), "its checksum is d9298a.* and the published one"),
        ("kubectl.sha256", replying(text="<html>"), "holds no checksum"),
        ("kubectl", cut_short, "was interrupted"),
        ("kubectl.sha256", replying(status=404), "404 Not Found"),
        ("kubectl", replying(status=503), "503 Service Unavailable"),
    ],
)
async def test_a_bad_download_installs_nothing_and_can_be_repeated(
    serve, tmp_path, file, fault, cause
):
    async with serve() as mirror:
        mirror.faults[file] = fault
        with pytest.raises(ClusterError, match=f"/kubectl: .*{cause}"):
            await find()
        assert installed(tmp_path) == []
        mirror.faults.clear()
        await find()
    assert installed(tmp_path) == NAMES


async def test_a_cancelled_download_installs_nothing(serve, tmp_path):
    async def cancel(request):
        response = await begin(request)
        finding.cancel()
        await asyncio.wait([finding])
        return response

    async with serve() as mirror:
        mirror.faults["kubectl"] = cancel
        finding = asyncio.create_task(find())
        with pytest.raises(asyncio.CancelledError):
            await finding
    assert installed(tmp_path) == []


async def test_an_unpublished_patch_lists_known_versions_and_not_the_password(serve, monkeypatch):
    async with serve() as mirror:
        url = mirror.url.with_user("me").with_password("secret")
        monkeypatch.setenv("KUBELETKIT_KUBERNETES_MIRROR", str(url))
        with pytest.raises(UsageError, match="'1.37.99' .*not found.*1.37.3") as raised:
            await find("1.37.99")
    assert "secret" not in str(raised.value)


async def test_a_password_that_spoils_the_address_is_not_shown(serve, monkeypatch, capsys):
    monkeypatch.setenv("KUBELETKIT_KUBERNETES_MIRROR", "http://localhost:sec/ret@127.0.0.1/k8s")
    with pytest.raises(ClusterError, match="not a valid address") as raised:
        await find()
    assert "sec/ret" not in f"{raised.value} {capsys.readouterr()}"


async def test_a_proxy_is_honoured(serve, monkeypatch, tmp_path):
    async with serve() as proxy, serve() as mirror:
        monkeypatch.setenv("http_proxy", str(proxy.url.origin()))
        await find()
    assert {url.port for url in proxy.asked} == {mirror.url.port}
    assert not mirror.asked


async def test_a_mirror_that_is_no_web_address_is_refused(serve, monkeypatch):
    monkeypatch.setenv("KUBELETKIT_KUBERNETES_MIRROR", "/srv/mirror")
    with pytest.raises(UsageError, match="KUBELETKIT_KUBERNETES_MIRROR must be an http"):
        await find()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kubernetes": 1.30}, "as text"),
        ({"kubernetes": "1.37", "kubernetes_bin": "/k"}, "not both"),
    ],
)
def test_an_ambiguous_version_is_refused(options, cause):
    with pytest.raises(UsageError, match=cause):
        ClusterOptions(**options)
