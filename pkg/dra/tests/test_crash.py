"""A driver killed at any step leaves nothing half done once the kubelet has tried again."""

import itertools
import os
import shutil
import signal

import grpc
import pytest

from kubeletkit.internal.cdi.files import resolve
from kubeletkit.internal.rpc import channel

from . import mortal
from .fakes import Caller


@pytest.fixture
async def killed_in(node):
    """`await killed_in(operation, step)` is false if the operation has fewer steps."""

    async def attempt(operation, step):
        parent.stdin.write(b"%d\n" % step)
        pid = int(await parent.stdout.readline())
        assert pid > 1
        (socket,) = node.sockets()
        try:
            async with channel(socket) as connection:
                await getattr(Caller(connection), operation)()
        except grpc.aio.AioRpcError:
            died = True
        else:
            died = False
            os.kill(pid, signal.SIGKILL)
        assert int(await parent.stdout.readline()) == -signal.SIGKILL
        return died

    async with mortal.program(node.paths.root, mortal.Partitions) as parent:
        yield attempt


@pytest.mark.parametrize("retry", ["prepare", "unprepare"])
@pytest.mark.parametrize("operation", ["prepare", "prepare after a reboot", "unprepare"])
async def test_killed_at_every_step_of(node, killed_in, operation, retry):
    node.api.claim()
    made = node.paths.root / "made"
    made.mkdir()

    for step in itertools.count(1):
        if operation != "prepare":
            async with node.calling(mortal.Partitions(made)) as call:
                await call.prepare()
        if "reboot" in operation:
            shutil.rmtree(node.paths.cdi)
        died = await killed_in(operation.split()[0], step)

        async with node.calling(mortal.Partitions(made)) as call:
            if retry == "prepare":
                (device,) = (await call.prepare()).devices
                promised = resolve(device.cdi_device_ids, [node.paths.cdi]).env
                assert {path.read_text(): path.name for path in made.iterdir()} == promised
                assert promised.keys() == {"a", "b"}
            assert (await call.unprepare()).error == ""

        left = [path for path in node.paths.root.rglob("*") if not path.is_dir()]
        assert left == [node.kubeconfig], f"after a death at step {step}"
        if not died:
            break
    assert step > 10
