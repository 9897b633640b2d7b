"""What 200 drivers ask of the API server while nothing happens, and after it restarts.

The drivers share this process, each with its own client, node and kubelet root. Beside them run
200 informers of the same slices that do nothing to spare the server.
"""

import asyncio
import bisect
import contextlib
import tempfile
from collections.abc import AsyncIterator, Awaitable, Sequence
from pathlib import Path

from kubeletkit.cluster import ClusterOptions, local_cluster
from kubeletkit.core import KubeletPaths
from kubeletkit.dra.protocol import RESOURCE_API
from kubeletkit.internal.kube import Client, Informer, connect, url
from kubeletkit.internal.kube.client import WATCH_SECONDS
from kubeletkit.internal.rpc import channel
from kubeletkit.internal.tasks import Tasks
from kubeletkit.proto.pluginregistration.v1 import api_pb2, api_pb2_grpc
from tools.qa.benchmarks.counting import Request, counted
from tools.qa.benchmarks.figure import Figure
from tools.qa.benchmarks.library_driver import Widgets

_COUNT = 200
_SLICES = url("resourceslices", api=RESOURCE_API)
_SECONDS_A_SAMPLE = 3
_RECOVERY_SECONDS = 14


async def idle_drivers(samples: int) -> AsyncIterator[Figure]:
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        cluster = await enter(local_cluster(ClusterOptions(node=None)))
        admin = await enter(connect(cluster.kubeconfig))
        ours, our_requests = await enter(counted(cluster.kubeconfig))
        plain, plain_requests = await enter(counted(cluster.kubeconfig))
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="kk-bench-", dir="/tmp"))
        clients = {f"n{number}": await enter(connect(plain)) for number in range(_COUNT)}
        for node in clients:
            await admin.create(url("nodes"), {"metadata": {"name": node}})
            await enter(_driver(node, Path(scratch, node), ours))
        tasks = await enter(Tasks())
        for node, client in clients.items():
            tasks.spawn(Informer(client, _SLICES, fieldSelector=f"spec.nodeName={node}").run())
        await _published(admin)
        await asyncio.sleep(max(WATCH_SECONDS) + 3)  # A driver's first watch is a short one.

        async def during(work: Awaitable[None]) -> tuple[list[Request], list[Request]]:
            starts = len(our_requests), len(plain_requests)
            await work
            made = our_requests[starts[0] :], plain_requests[starts[1] :]
            await admin.delete(_SLICES)  # Only a driver whose watch works puts its slice back.
            await _published(admin)
            return made

        async def restart() -> None:
            await cluster.restart("apiserver")
            await asyncio.sleep(_RECOVERY_SECONDS)

        idle, plain_idle = await during(asyncio.sleep(seconds := samples * _SECONDS_A_SAMPLE))
        rush, plain_rush = await during(restart())
    name = f"requests of {_COUNT} idle drivers in {seconds} s"
    yield Figure(name, "", [len(idle)], "plain informers", [len(plain_idle)])
    others = sum(request.verb != "WATCH" for request in idle)
    yield Figure("  of those, not watches", "", [others], "drivers", [_COUNT])
    name = "their busiest second when the API server restarts"
    yield Figure(name, "requests", [_peak(rush)], "plain informers", [_peak(plain_rush)])


async def _published(client: Client) -> None:
    async with asyncio.timeout(120):
        while len(await client.list(_SLICES)) < _COUNT:  # noqa: ASYNC110
            await asyncio.sleep(1)
    await asyncio.sleep(2)  # Each reads back what it wrote.


@contextlib.asynccontextmanager
async def _driver(node: str, root: Path, kubeconfig: Path) -> AsyncIterator[None]:
    """A driver that has been told that it is registered, and so publishes."""
    paths = KubeletPaths(root, cdi=root / "cdi")
    paths.plugins_registry.mkdir(parents=True)
    async with Widgets().serve(paths=paths, node_name=node, kubeconfig=kubeconfig):
        async with channel(next(paths.plugins_registry.glob("*.sock"))) as connection:
            status = api_pb2.RegistrationStatus(plugin_registered=True)
            await api_pb2_grpc.RegistrationStub(connection).NotifyRegistrationStatus(status)
        yield


def _peak(requests: Sequence[Request]) -> int:
    """The most that fall within any one second."""
    times = [request.time for request in requests]
    return max((bisect.bisect(times, at + 1) - index for index, at in enumerate(times)), default=0)
