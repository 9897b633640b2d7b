"""The node's side of a pull, with a puller that does as each test says."""

import asyncio
import base64
import io
import json
import socket
import tarfile
from dataclasses import replace

import pytest

from kubeletkit.images.pull_socket import Pulled, PullError, Server
from kubeletkit.internal.tasks import Tasks
from kubeletkit.node import _images

from .harness import container, until

IMAGE = "r.example.com/app:1"
PINNED = "r.example.com/app@sha256:" + "a" * 64


class FakePuller:
    def __init__(self, archive):
        self.archive, self.requests, self.password, self.refusal = archive, [], None, None
        self.open, self.withdrawn = asyncio.Event(), asyncio.Event()
        self.open.set()
        with tarfile.open(archive, "w") as tar:
            files = {"manifest.json": [{"Config": "c"}], "c": {"config": {"Cmd": ["app"]}}}
            for name, content in files.items():
                member, data = tarfile.TarInfo(name), json.dumps(content).encode()
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))

    async def pull(self, request):
        self.requests.append(request)
        try:
            await self.open.wait()
        except asyncio.CancelledError:
            self.withdrawn.set()
            raise
        right = [each.fingerprint for each in request.credentials if each.password == self.password]
        if self.refusal or (self.password and not right):
            raise PullError(self.refusal or "denied")
        return Pulled(PINNED, str(self.archive), 1, "registry", "".join(right))


@pytest.fixture
def puller(short_tmp):
    return FakePuller(short_tmp / "image.tar")


@pytest.fixture
async def node(stopped_node, puller, short_tmp):
    stopped_node.options = replace(stopped_node.options, pull_socket=short_tmp / "pull.sock")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(str(stopped_node.options.pull_socket))
        listener.listen()
        async with Tasks() as tasks:
            tasks.spawn(Server(puller.pull).run(listener))
            await stopped_node.start()
            yield stopped_node
            await stopped_node.stop()


def app(policy="IfNotPresent"):
    return container(image=IMAGE, imagePullPolicy=policy)


@pytest.mark.parametrize(("policy", "pulls"), [("IfNotPresent", 1), ("Always", 2)])
async def test_only_always_asks_again_for_a_restart(node, puller, policy, pulls):
    await node.run("p", app(policy))
    node.runtime.exit("p", "main", 1)
    await until(lambda: len(node.runtime.started) == 2)
    assert len(puller.requests) == pulls
    assert node.runtime.configs["p", "main"].image.id == PINNED


async def test_a_failed_pull_backs_off_and_is_tried_again(node, puller, monkeypatch):
    monkeypatch.setattr(_images, "FIRST_BACK_OFF", 0.05)
    puller.refusal = "no such tag"
    node.create("p", app())
    assert await node.waiting("p", "ErrImagePull") == "no such tag"
    message = await node.waiting("p", "ImagePullBackOff")
    assert message == f'Back-off pulling image "{IMAGE}": ErrImagePull: no such tag'
    puller.refusal = None
    await node.phase("p", "Running")


async def test_a_private_image_on_the_node_is_not_for_other_pods(node, puller):
    puller.password = "right"
    auths = json.dumps({"r.example.com": {"username": "u", "password": "right"}})
    secret = {"metadata": {"name": "s", "namespace": "default", "uid": "s"}}
    secret["data"] = {".dockercfg": base64.b64encode(auths.encode()).decode()}
    node.api.put("secrets", secret | {"type": "kubernetes.io/dockercfg"})
    for name in ("first", "second"):
        await node.run(name, app(), imagePullSecrets=[{"name": "s"}])
    assert len(puller.requests) == 1
    node.create("stranger", app(), imagePullSecrets=[{"name": "absent"}])
    node.create("never", app("Never"))
    assert "(absent)" in await node.event("stranger", "FailedToRetrieveImagePullSecret")
    assert "denied" in await node.waiting("stranger", "ImagePullBackOff")
    await node.waiting("never", "ErrImageNeverPull")


async def test_containers_start_in_order_around_a_pull_which_delays_no_other_pod(node, puller):
    puller.open.clear()
    node.create("p", app(), container("second"))
    await until(lambda: puller.requests)
    await node.run("other", container("other"))
    puller.open.set()
    await node.phase("p", "Running")
    assert node.runtime.started == ["other", "main", "second"]


async def test_another_image_ends_the_pull_of_the_first(node, puller):
    puller.open.clear()
    node.create("p", app())
    await until(lambda: puller.requests)
    node.change("p", container())
    await node.phase("p", "Running")
    await puller.withdrawn.wait()
