"""What the DRA library and its test kit cost. A stand-in answers for the API server."""

import asyncio
import contextlib
import json
import os
import statistics
import sys
import tempfile
import time
import uuid
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

import grpc
from aiohttp import web
from aiohttp.test_utils import TestServer

from kubeletkit.core import KubeletKitError, KubeletPaths
from kubeletkit.deviceplugin import DevicePlugin
from kubeletkit.dra import Driver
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
    for hook, title in (("async def", "prepare"), ("def", "prepare, with a plain def")):
        async with _servers(hook) as sockets:
            sides = (partial(asyncio.to_thread, _prepare, socket) for socket in sockets)
            ours, theirs = await alternate(samples, *sides)
        yield Figure(title, "ms", ours, "bare grpc.aio, same GET and writes", theirs)


def _start(kind: type[Driver | DevicePlugin]) -> float:
    """From no kubelet to the first list of devices."""
    began = time.perf_counter()
    with Kubelet(timeout=60) as kubelet:
        kubelet.start(kind())
        return since(began)


async def _claim(request: web.Request) -> web.Response:
    """Any claim exists, has its name for a UID, and is allocated the first widget."""
    name = request.match_info["name"]
    result = {"request": "main", "driver": _DRIVER, "pool": _NODE, "device": "w0"}
    asked = {"name": "main", "exactly": {"deviceClassName": _DRIVER, "count": 1}}
    return web.json_response(
        {
            "metadata": {"namespace": "default", "name": name, "uid": name, "resourceVersion": "1"},
            "spec": {"devices": {"requests": [asked]}},
            "status": {
                "allocation": {"devices": {"results": [result]}},
                "reservedFor": [{"resource": "pods", "name": "pod", "uid": name}],
            },
        }
    )


@contextlib.asynccontextmanager
async def _servers(hook: str) -> AsyncIterator[tuple[Path, Path]]:
    """The sockets of the library's driver and of the bare one, each in a process of its own."""
    app = web.Application()
    app.router.add_get("/apis/resource.k8s.io/v1/namespaces/default/resourceclaims/{name}", _claim)
    async with contextlib.AsyncExitStack() as stack:
        api = str((await stack.enter_async_context(TestServer(app))).make_url(""))
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="kk-bench-", dir="/tmp"))
        bare, registry = Path(scratch, "bare.sock"), KubeletPaths(scratch).plugins_registry
        registry.mkdir()
        env = os.environ | {
            "KUBELET_ROOT": scratch,
            "CDI_ROOT": f"{scratch}/cdi",
            "KUBECONFIG": str(_write_kubeconfig(Path(scratch), api)),
            "NODE_NAME": _NODE,
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        for program, *arguments in (("library_driver", hook), ("bare_driver", bare, scratch, api)):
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


def _prepare(socket: Path) -> float:
    """The median of a batch of calls, each for a new claim, which is then unprepared."""
    took = []
    with grpc.insecure_channel(f"unix:{socket}") as channel:
        stub = api_pb2_grpc.DRAPluginStub(channel)
        for _ in range(_CALLS):
            uid = str(uuid.uuid4())
            claims = [api_pb2.Claim(namespace="default", name=uid, uid=uid)]
            request = api_pb2.NodePrepareResourcesRequest(claims=claims)
            began = time.perf_counter()
            reply = stub.NodePrepareResources(request, wait_for_ready=True, timeout=60).claims[uid]
            took.append(since(began))
            if not (reply.devices and reply.devices[0].cdi_device_ids):
                raise KubeletKitError(f"{socket.name} prepared no device: {reply.error}")
            stub.NodeUnprepareResources(api_pb2.NodeUnprepareResourcesRequest(claims=claims))
    return statistics.median(took)
