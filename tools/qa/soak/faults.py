"""What goes wrong. Each fault is over when its coroutine returns."""

import asyncio
import contextlib
import functools
import json
import subprocess
from collections.abc import Awaitable, Callable
from pathlib import Path

from kubeletkit.internal.kube import ApiError, url
from tools.qa.soak import contests
from tools.qa.soak.world import PLUGINS, World

Fault = Callable[[World], Awaitable[None]]

_FULL_SECONDS = 1.5


async def _fill_state_folder(world: World) -> None:
    ballast = world.cluster.paths.root / "ballast"
    loop = asyncio.get_running_loop()
    end = loop.time() + _FULL_SECONDS
    try:
        with ballast.open("wb", buffering=0) as file:
            while loop.time() < end:  # Whatever the node frees meanwhile is taken too.
                with contextlib.suppress(OSError):
                    while file.write(bytes(2**20)):
                        pass
                await asyncio.sleep(0.005)
    finally:
        ballast.unlink()


async def _expire_watches(world: World) -> None:
    """Compact etcd and restart it: the API server cannot resume watches from before that."""
    classes = url("priorityclasses", api="scheduling.k8s.io/v1")
    async with world.client.watch(classes, timeoutSeconds=300) as quiet:
        for _ in range(2):  # History to discard, however idle the cluster is.
            await world.client.create(
                url("configmaps", "default"), {"metadata": {"generateName": "history-"}}
            )
        status = json.loads(await asyncio.to_thread(_etcdctl, world, "endpoint", "status"))
        revision = status[0]["Status"]["header"]["revision"]
        await asyncio.to_thread(_etcdctl, world, "compact", str(revision))
        await world.cluster.restart("etcd")
        try:
            async with asyncio.timeout(60):
                async for _ in quiet:
                    pass
        except ApiError as error:
            if error.status == 410:
                return
            raise
    raise AssertionError("compacting etcd did not expire a watch")


def _etcdctl(world: World, *arguments: str) -> bytes:
    etcd = Path(f"/proc/{world.cluster.pid('etcd')}")
    program = (etcd / "exe").readlink().with_name("etcdctl")
    command = [str(program), "--endpoints=unix://etcd:2379", "--write-out=json", *arguments]
    return subprocess.run(command, cwd=etcd / "cwd", check=True, capture_output=True).stdout


OUTAGES: dict[str, Fault] = {
    "API server killed": lambda world: world.cluster.restart("apiserver", kill=True),
    "watches expired": _expire_watches,
    "state folder full": _fill_state_folder,
    "holder force-deleted": contests.force_delete,
    "partitions failed": contests.fail_partitions,
    "partitions failed in a handover": contests.fail_in_handover,
    "hooks hung": contests.hang_all,
}
"""Faults that the processes under test outlive."""

KILLS: dict[str, Fault] = {
    "node killed": lambda world: world.cluster.restart("node", kill=True),
    "claim controller killed": lambda world: world.cluster.restart("claim-controller", kill=True),
    "one plugin killed": lambda world: world.restart("plugin-a"),
    "both plugins killed": lambda world: world.restart(*PLUGINS),
    "driver killed": lambda world: world.restart("driver"),
    "holder force-deleted with the node down": functools.partial(contests.force_delete, kill=True),
    "driver killed with partitions failed": functools.partial(contests.fail_partitions, kill=True),
    "driver killed in hung hooks": functools.partial(contests.hang_driver, kill=True),
    "plugins killed in hung hooks": functools.partial(contests.hang_plugins, kill=True),
}

_ANY = ("Pod was rejected",)
REJECTIONS: dict[str | None, tuple[str, ...]] = {
    "node killed": _ANY,
    "both plugins killed": _ANY,
    "state folder full": _ANY,
    "holder force-deleted with the node down": _ANY,
    "plugins killed in hung hooks": _ANY,
    # Only a call that was under way is lost. The other plugin gets all later ones.
    "one plugin killed": ("code = Canceled", "code = Unavailable"),
}
"""What a pod may be rejected with during each fault. As on a kubelet, it then fails for good."""
