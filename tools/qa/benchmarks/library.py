"""What the plugin library costs over a bare grpc.aio server that gives the same answers."""

import asyncio
import contextlib
import os
import statistics
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

import grpc

from kubeletkit.core import KubeletPaths
from kubeletkit.deviceplugin.kubelet import DeviceManager
from kubeletkit.proto.deviceplugin.v1beta1 import api_pb2, api_pb2_grpc
from tools.qa.benchmarks.figure import Figure, alternate
from tools.qa.benchmarks.processes import memory, since

_CALLS = 300
_BESIDE = "bare grpc.aio"
_REQUEST = api_pb2.AllocateRequest(
    container_requests=[api_pb2.ContainerAllocateRequest(devices_ids=["w0", "w1"])]
)


async def library(samples: int) -> AsyncIterator[Figure]:
    times, sizes = await _measure(samples, "async def")
    yield Figure("Allocate", "µs", times[0], _BESIDE, times[1])
    yield Figure("plugin memory", "MB", sizes[:1], _BESIDE, sizes[1:])
    times, _ = await _measure(samples, "def")
    yield Figure("Allocate, with a plain def", "µs", times[0], _BESIDE, times[1])


async def _measure(samples: int, hook: str) -> tuple[list[list[float]], list[float]]:
    """The times of calls, and then the memory: each of the library and of the bare server."""
    async with contextlib.AsyncExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="kk-bench-", dir="/tmp"))
        paths, bare = KubeletPaths(scratch), Path(scratch, "bare.sock")
        registered = asyncio.Event()
        await stack.enter_async_context(DeviceManager(paths, on_capacity=registered.set))
        pids = []
        for program, argument in (("library_plugin", hook), ("bare_plugin", str(bare))):
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", f"tools.qa.benchmarks.{program}", argument),
                env=os.environ | {"KUBELET_ROOT": scratch, "PYTHONPATH": os.pathsep.join(sys.path)},
                stderr=asyncio.subprocess.DEVNULL,
            )
            stack.push_async_callback(process.wait)
            stack.callback(process.kill)
            pids.append(process.pid)
        await asyncio.wait_for(registered.wait(), 60)
        (served,) = set(paths.device_plugins.glob("*.sock")) - {paths.kubelet_socket}
        sides = (partial(asyncio.to_thread, _allocate, path) for path in (served, bare))
        return await alternate(samples, *sides), [memory(pid) for pid in pids]


def _allocate(socket: Path) -> float:
    """The median of a batch of calls."""
    with grpc.insecure_channel(f"unix:{socket}") as channel:
        call = api_pb2_grpc.DevicePluginStub(channel).Allocate
        reply = call(_REQUEST, wait_for_ready=True, timeout=60)
        assert reply.container_responses[0].envs["WIDGETS"] == "w0,w1"
        took = []
        for _ in range(_CALLS):
            began = time.perf_counter()
            call(_REQUEST)
            took.append(since(began) * 1000)
    return statistics.median(took)
