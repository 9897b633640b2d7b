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
    async with contextlib.AsyncExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="kk-bench-", dir="/tmp"))
        paths, bare = KubeletPaths(scratch), Path(scratch, "bare.sock")
        registered = asyncio.Event()
        await stack.enter_async_context(DeviceManager(paths, on_capacity=registered.set))
        pids = []
        for program in ("library_plugin", "bare_plugin"):
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", f"tools.qa.benchmarks.{program}", bare),
                env=os.environ | {"KUBELET_ROOT": scratch, "PYTHONPATH": os.pathsep.join(sys.path)},
                stderr=asyncio.subprocess.DEVNULL,
            )
            stack.push_async_callback(process.wait)
            stack.callback(process.kill)
            pids.append(process.pid)
        await asyncio.wait_for(registered.wait(), 60)
        (served,) = set(paths.device_plugins.glob("*.sock")) - {paths.kubelet_socket}
        ours, theirs = await alternate(
            samples, *(partial(asyncio.to_thread, _allocate, path) for path in (served, bare))
        )
        yield Figure("Allocate", "µs", ours, _BESIDE, theirs, "at most", 1.2)
        ours, theirs = ([memory(pid)] for pid in pids)
        yield Figure("plugin memory", "MB", ours, _BESIDE, theirs, "at most", 1.15)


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
