"""The puller, its cache and its socket, with a stand-in for crane."""

import asyncio
import contextlib
import socket
from pathlib import Path

import pytest

from kubeletkit.images import pull_socket
from kubeletkit.images.cache import ImageCache
from kubeletkit.images.crane import Crane, Unreachable
from kubeletkit.images.keyring import ANONYMOUS, Credential
from kubeletkit.images.pull_socket import PullError, Request
from kubeletkit.images.puller import Puller
from kubeletkit.images.reference import Reference
from kubeletkit.images.settings import PullSettings
from kubeletkit.images.tar import ArchiveError
from kubeletkit.internal.tasks import Tasks

NAME = "r.example.com/app:1"
RIGHT, WRONG = Credential("u", "right"), Credential("u", "wrong")


class FakeCrane:
    def __init__(self):
        self.admitted, self.version, self.reachable, self.downloads = {ANONYMOUS}, "1", True, 0
        self.writing, self.may_finish, self.ended = (asyncio.Event() for _ in range(3))
        self.may_finish.set()

    async def install(self):
        pass

    async def digest(self, _image, credential):
        if not self.reachable:
            raise Unreachable("no route")
        if credential not in self.admitted:
            raise PullError("denied")
        return f"sha256:{self.version * 64}"

    async def save(self, _image, _credential, archive):
        self.downloads += 1
        archive.write_text("half")
        self.writing.set()
        try:
            await self.may_finish.wait()
        finally:
            self.ended.set()
        archive.write_text(f"version {self.version}")


@pytest.fixture
def crane():
    return FakeCrane()


@pytest.fixture
def puller(crane, tmp_path):
    return Puller(ImageCache(tmp_path), crane, PullSettings(), {"HOME": str(tmp_path)})


@contextlib.asynccontextmanager
async def serving(puller, path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(str(path))
        listener.listen()
        async with Tasks() as tasks:
            tasks.spawn(pull_socket.Server(puller.pull).run(listener))
            yield tasks


async def read(pulled):
    if not (text := Path(pulled.archive).read_text()).startswith("version"):
        raise ArchiveError("damaged")
    return text


async def test_a_tag_that_moved_is_not_answered_from_the_cache(puller, crane):
    assert await read(await puller.pull(Request(NAME))) == "version 1"
    crane.version = "2"
    assert await read(await puller.pull(Request(NAME))) == "version 2"


async def test_each_credential_is_tried_but_a_pod_with_some_never_goes_without(puller, crane):
    crane.admitted.add(RIGHT)
    assert (await puller.pull(Request(NAME, (WRONG, RIGHT)))).granted_to == RIGHT.fingerprint
    assert (await puller.pull(Request(NAME))).granted_to == ""
    with pytest.raises(PullError, match="denied"):
        await puller.pull(Request(NAME, (WRONG,)))


async def test_the_cache_answers_for_an_absent_registry_only_as_that_did(puller, crane):
    crane.admitted = {RIGHT}
    await puller.pull(Request(NAME, (RIGHT,)))
    crane.reachable = False
    assert (await puller.pull(Request(NAME, (RIGHT,)))).source == "offline"
    for request in (Request(NAME), Request(NAME, (WRONG,)), Request(NAME, (RIGHT,), always=True)):
        with pytest.raises(PullError, match="no route"):
            await puller.pull(request)
    crane.reachable, crane.admitted = True, set()
    with pytest.raises(PullError, match="denied"):
        await puller.pull(Request(NAME, (RIGHT,)))


async def test_pulls_at_once_download_once(puller, crane):
    crane.may_finish.clear()
    pulls = asyncio.gather(*(puller.pull(Request(NAME)) for _ in range(4)))
    await crane.writing.wait()
    crane.may_finish.set()
    assert {await read(pulled) for pulled in await pulls} == {"version 1"}
    assert crane.downloads == 1


async def test_the_draft_of_a_killed_pull_is_not_used(puller):
    archive = Path((await puller.pull(Request(NAME))).archive)
    archive.rename(draft := archive.with_suffix(".partial"))
    assert (await puller.pull(Request(NAME))).source == "registry"
    assert not draft.exists()


async def test_a_damaged_archive_is_downloaded_again(puller, short_tmp):
    Path((await puller.pull(Request(NAME))).archive).write_text("rubbish")
    async with serving(puller, short_tmp / "s"):
        assert await pull_socket.pull(short_tmp / "s", Request(NAME), read) == "version 1"


async def test_a_download_ends_when_the_node_hangs_up(puller, crane, short_tmp):
    crane.may_finish.clear()
    async with serving(puller, short_tmp / "s") as tasks:
        asking = tasks.spawn(pull_socket.pull(short_tmp / "s", Request(NAME), read))
        await crane.writing.wait()
        asking.cancel()
        await crane.ended.wait()
        crane.may_finish.set()
        assert await pull_socket.pull(short_tmp / "s", Request(NAME), read) == "version 1"


async def test_a_refusal_reaches_the_node(puller, short_tmp):
    async with serving(puller, short_tmp / "s"):
        with pytest.raises(PullError, match="denied"):
            await pull_socket.pull(short_tmp / "s", Request(NAME, (WRONG,)), read)


async def test_crane_reads_its_credential_from_memory_and_cannot_repeat_it(tmp_path):
    program = tmp_path / "program"
    script = 'read -r config < "$DOCKER_CONFIG/config.json"; echo "Error: $* $config" >&2; exit 1'
    program.write_text(f"#!/bin/sh\n{script}")
    program.chmod(0o700)
    crane = Crane(lambda: asyncio.sleep(0, program), tmp_path / "crane", {})
    await crane.install()
    with pytest.raises(PullError) as refusal:
        await crane.digest(Reference.parse("localhost/app"), RIGHT)
    login = '{"localhost:443": {"identitytoken": "", "auth": "[redacted]"}}'
    assert str(refusal.value) == f'digest localhost:443/app:latest {{"auths": {login}}}'
