"""What the DRA library and its test kit cost."""

import asyncio
import contextlib
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

import grpc
from aiohttp import web
from aiohttp.test_utils import TestServer

from kubeletkit.cluster import ClusterOptions, local_cluster
from kubeletkit.core import KubeletKitError, KubeletPaths
from kubeletkit.deviceplugin import DevicePlugin
from kubeletkit.dra import Driver
from kubeletkit.dra.protocol import RESOURCE_API
from kubeletkit.internal.kube import connect, url
from kubeletkit.internal.model import Json
from kubeletkit.proto.dra.v1 import api_pb2, api_pb2_grpc
from kubeletkit.testing import Kubelet
from tools.qa.benchmarks import library_driver, library_plugin
from tools.qa.benchmarks.figure import Figure, alternate
from tools.qa.benchmarks.processes import since

_CALLS = 100
_NODE = "node"
_DRIVER = library_driver.Widgets.name


async def drivers(samples: int) -> AsyncIterator[Figure]:
    kinds = library_driver.Widgets, library_plugin.Widgets
    ours, theirs = await alternate(samples, *(partial(asyncio.to_thread, _start, k) for k in kinds))
    yield Figure("fixture with a driver", "ms", ours, "with a device plugin", theirs, "difference")
    for api, hook, title in (
        (_real_api, "async def", "prepare"),
        (_real_api, "def", "prepare, with a plain def"),
        (_instant_api, "async def", "prepare, with an API server that does no work"),
    ):
        async with api() as (kubeconfig, uid), _servers(hook, kubeconfig) as sockets:
            sides = (partial(asyncio.to_thread, _prepare, socket, uid) for socket in sockets)
            ours, theirs = await alternate(samples, *sides)
        yield Figure(title, "ms", ours, "bare grpc.aio, same GET and writes", theirs)


def _start(kind: type[Driver | DevicePlugin]) -> float:
    """From no kubelet to the first list of devices."""
    began = time.perf_counter()
    with Kubelet(timeout=60) as kubelet:
        kubelet.start(kind())
        return since(began)


def _claim() -> Json:
    """It is allocated the first widget."""
    result = {"request": "main", "driver": _DRIVER, "pool": _NODE, "device": "w0"}
    asked = {"name": "main", "exactly": {"deviceClassName": _DRIVER, "count": 1}}
    return {
        "metadata": {"namespace": "default", "name": "claim"},
        "spec": {"devices": {"requests": [asked]}},
        "status": {"allocation": {"devices": {"results": [result]}}},
    }


@contextlib.asynccontextmanager
async def _real_api() -> AsyncIterator[tuple[Path, str]]:
    """A kubeconfig, and the claim's UID."""
    async with (
        local_cluster(ClusterOptions(node=None)) as cluster,
        connect(cluster.kubeconfig) as client,
    ):
        claims = url("resourceclaims", "default", api=RESOURCE_API)
        await client.create(url("nodes"), {"metadata": {"name": _NODE}})
        claim = await client.create(claims, _claim())
        await client.replace(f"{claims}/claim/status", claim | {"status": _claim()["status"]})
        yield cluster.kubeconfig, claim["metadata"]["uid"]


@contextlib.asynccontextmanager
async def _instant_api() -> AsyncIterator[tuple[Path, str]]:
    """The worst case for the ratio: plain HTTP, and an answer that is ready."""
    (claim := _claim())["metadata"] |= {"uid": "uid", "resourceVersion": "1"}

    async def answer(_: web.Request) -> web.Response:
        return web.json_response(claim)

    app = web.Application()
    app.router.add_get(url("resourceclaims", "default", "claim", api=RESOURCE_API), answer)
    async with TestServer(app) as server:
        with tempfile.TemporaryDirectory() as folder:
            yield _write_kubeconfig(Path(folder), str(server.make_url(""))), "uid"


@contextlib.asynccontextmanager
async def _servers(hook: str, kubeconfig: Path) -> AsyncIterator[tuple[Path, Path]]:
    """The sockets of the library's driver and of the bare one, each in a process of its own."""
    async with contextlib.AsyncExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="kk-bench-", dir="/tmp"))
        bare, registry = Path(scratch, "bare.sock"), KubeletPaths(scratch).plugins_registry
        registry.mkdir()
        env = os.environ | {
            "KUBELET_ROOT": scratch,
            "CDI_ROOT": f"{scratch}/cdi",
            "KUBECONFIG": str(kubeconfig),
            "NODE_NAME": _NODE,
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        programs = ("library_driver", hook), ("bare_driver", bare, scratch, kubeconfig)
        for program, *arguments in programs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", f"tools.qa.benchmarks.{program}", *map(str, arguments)),
                env=env,
                stderr=asyncio.subprocess.DEVNULL,
            )
            stack.push_async_callback(process.wait)
            stack.callback(process.kill)
        async with asyncio.timeout(60):
            while not (served := next(registry.glob("*.sock"), None)):  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        yield served, bare


def _write_kubeconfig(folder: Path, server: str) -> Path:
    config = {
        "current-context": "bench",
        "contexts": [{"name": "bench", "context": {"cluster": "bench", "user": "bench"}}],
        "clusters": [{"name": "bench", "cluster": {"server": server}}],
        "users": [{"name": "bench", "user": {}}],
    }
    (path := folder / "kubeconfig").write_text(json.dumps(config))
    return path


def _prepare(socket: Path, uid: str) -> float:
    """The median of a batch of calls, after each of which the claim is unprepared."""
    took = []
    with grpc.insecure_channel(f"unix:{socket}") as channel:
        stub = api_pb2_grpc.DRAPluginStub(channel)
        for _ in range(_CALLS):
            claims = [api_pb2.Claim(namespace="default", name="claim", uid=uid)]
            request = api_pb2.NodePrepareResourcesRequest(claims=claims)
            began = time.perf_counter()
            reply = stub.NodePrepareResources(request, wait_for_ready=True, timeout=60).claims[uid]
            took.append(since(began))
            if not (reply.devices and reply.devices[0].cdi_device_ids):
                raise KubeletKitError(f"{socket.name} prepared no device: {reply.error}")
            stub.NodeUnprepareResources(api_pb2.NodeUnprepareResourcesRequest(claims=claims))
    return statistics.median(took)
