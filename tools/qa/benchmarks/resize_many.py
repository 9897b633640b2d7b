"""Resizing 1,000 pods, beside a loop that sends the same patches and follows none of them.

The pods have no containers. They are bound to a Node object, and for both sides a process of its
own writes their statuses.
"""

import asyncio
import contextlib
import itertools
import os
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

from kubeletkit import resize
from kubeletkit.cluster import ClusterOptions, local_cluster
from kubeletkit.core import KubeletKitError
from kubeletkit.internal.kube import Client, connect, url
from kubeletkit.internal.model import Json, name, uid
from tools.qa.benchmarks.counting import counted
from tools.qa.benchmarks.figure import Figure

_COUNT = 1000
_PARALLEL = 10
_RUNS = 7
_PODS = url("pods", "default")


async def resize_many(_samples: int) -> AsyncIterator[Figure]:
    amounts = (f"{milli}m" for milli in itertools.count(11))
    async with (
        local_cluster(ClusterOptions(node=None)) as cluster,
        connect(cluster.kubeconfig) as client,
        _status_writer(cluster.kubeconfig),
    ):
        await _populate(client)
        # This run is the warm-up too. The timed ones do not pass the relay.
        async with counted(cluster.kubeconfig) as (relayed, requests):
            await _library(relayed, next(amounts))
        times: dict[object, list[float]] = {_library: [], _bare: []}
        for _, side in itertools.product(range(_RUNS), (_bare, _library)):
            await _settled(client)
            began = time.perf_counter()
            await side(cluster.kubeconfig, next(amounts))
            times[side].append(time.perf_counter() - began)
    title = f"resizing {_COUNT:,} pods, {_PARALLEL} at a time"
    yield Figure(title, "s", times[_library], "a bare loop of the patches", times[_bare])
    watches = sum(request.verb == "WATCH" for request in requests)
    yield Figure("  its watches, with any renewal after 30 s", "", [watches], "one", [1])


async def _library(kubeconfig: Path, cpu: str) -> None:
    async with resize.AsyncClient(kubeconfig=kubeconfig) as client:
        pods = await client.pods(selector="app=web", namespace="default")
        results = await client.resize_all(
            pods, lambda pod: resize.resized(pod, cpu=cpu), parallel=_PARALLEL
        )
    if (done := sum(bool(result.verdict) for result in results)) != _COUNT:
        raise KubeletKitError(f"only {done} pods were resized")


async def _bare(kubeconfig: Path, cpu: str) -> None:
    resources = {"requests": {"cpu": cpu}, "limits": {"cpu": cpu}}
    spec = {
        "$setElementOrder/containers": [{"name": "app"}],
        "containers": [{"name": "app", "resources": resources}],
    }
    async with connect(kubeconfig) as client:
        pods = await client.list(_PODS, labelSelector="app=web")

        async def patch(number: int) -> None:
            path = url("pods", "default", name(pods[number]), "resize")
            body = {"spec": spec, "metadata": {"uid": uid(pods[number])}}
            await client.patch(path, body, "strategic")

        await _for_each(patch)


async def _for_each(step: Callable[[int], Awaitable[object]]) -> None:
    numbers = iter(range(_COUNT))

    async def work() -> None:
        for number in numbers:
            await step(number)

    await asyncio.gather(*(work() for _ in range(_PARALLEL)))


async def _populate(client: Client) -> None:
    size = {"cpu": "10m", "memory": "16Mi"}
    room = {"allocatable": {"cpu": "1000", "memory": "1Ti"}}
    await client.create(url("nodes"), {"metadata": {"name": "bench"}, "status": room})
    container = {"name": "app", "image": "none", "resources": {"requests": size, "limits": size}}
    spec = {"nodeName": "bench", "containers": [container]}

    def pod(number: int) -> Json:
        return {"metadata": {"name": f"web-{number}", "labels": {"app": "web"}}, "spec": spec}

    await _for_each(lambda number: client.create(_PODS, pod(number)))
    await _settled(client)


async def _settled(client: Client) -> None:
    """Waits for the statuses, so that one side's leftovers do not slow the other."""
    async with asyncio.timeout(300):
        while any(  # noqa: ASYNC110
            pod["status"].get("observedGeneration") != pod["metadata"]["generation"]
            for pod in await client.list(_PODS)
        ):
            await asyncio.sleep(0.5)


@contextlib.asynccontextmanager
async def _status_writer(kubeconfig: Path) -> AsyncIterator[None]:
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "tools.qa.benchmarks.status_writer", str(kubeconfig)),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    try:
        yield
    finally:
        process.kill()
        await process.wait()
