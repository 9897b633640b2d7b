"""How long commands take to start, beside the least that they could."""

import asyncio
import contextlib
import shutil
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

from kubeletkit.cluster import Cluster, ClusterOptions, local_cluster
from kubeletkit.internal.kube import ApiError, connect
from tools.qa.benchmarks.figure import Figure, alternate
from tools.qa.benchmarks.processes import KUBELETKIT, python_time, since


async def commands(samples: int) -> AsyncIterator[Figure]:
    async with local_cluster() as cluster:
        root = f"--kubelet-root={cluster.paths.root}"
        for words, flags, floor in (
            ("--help", (), "pass"),
            ("resources list", (root,), "import grpc"),
        ):
            ours, theirs = await alternate(
                samples,
                partial(python_time, *KUBELETKIT, *words.split(), *flags),
                partial(python_time, "-c", floor),
            )
            yield Figure(
                f"kubeletkit {words}", "ms", ours, f"python -c '{floor}'", theirs, "difference"
            )


async def cluster_up(samples: int) -> AsyncIterator[Figure]:
    with tempfile.TemporaryDirectory(prefix="kk-bench-", dir="/tmp") as scratch:
        bare = Path(scratch, "bare")
        servers = await _borrow_servers(bare)
        ours, theirs = await alternate(
            samples, partial(_up, Path(scratch, "whole")), partial(_start_alone, bare, servers)
        )
    yield Figure("cluster up", "ms", ours, "etcd and the API server", theirs)


async def three_nodes(samples: int) -> AsyncIterator[Figure]:
    with tempfile.TemporaryDirectory(prefix="kk-bench-", dir="/tmp") as scratch:
        up = partial(_up, Path(scratch, "cluster"))
        three, one = await alternate(samples, partial(up, "--nodes=3"), up)
    yield Figure("cluster up with three nodes", "ms", three, "one node", one)


async def _up(directory: Path, *flags: str) -> float:
    took = await python_time(*KUBELETKIT, "cluster", "up", f"--dir={directory}", *flags)
    await Cluster.open(directory).down()
    return took


async def _borrow_servers(directory: Path) -> list[list[str]]:
    """The commands of a cluster's etcd and API server. Their files stay in `directory`."""
    cluster = await Cluster.up(directory, ClusterOptions(node=None))
    try:
        copy = directory.with_name("copy")
        shutil.copytree(directory, copy, ignore=shutil.ignore_patterns("run", "etcd", "bin"))
        processes = (Path(f"/proc/{cluster.pid(name)}") for name in ("etcd", "apiserver"))
        servers = [(process / "cmdline").read_text().split("\0")[:-1] for process in processes]
    finally:
        await cluster.down()
    copy.rename(directory)
    (directory / "run").mkdir()
    return servers


async def _start_alone(directory: Path, servers: list[list[str]]) -> float:
    etcd, api_server = servers
    run = directory / "run"
    async with connect(directory / "kubeconfig") as client, contextlib.AsyncExitStack() as stack:
        stack.callback(shutil.rmtree, directory / "etcd")
        began = time.perf_counter()
        for command in (etcd, api_server):
            quiet = subprocess.DEVNULL
            process = await asyncio.create_subprocess_exec(*command, cwd=run, stderr=quiet)
            stack.push_async_callback(process.wait)
            stack.callback(process.kill)
            # An API server that finds no etcd waits a second before it looks again.
            while not (run / "etcd:2379").exists():  # noqa: ASYNC110
                await asyncio.sleep(0.005)
        stack.callback((run / "etcd:2379").unlink)
        async with asyncio.timeout(60):
            while True:
                with contextlib.suppress(ApiError):
                    await client.text("/readyz")
                    return since(began)
                await asyncio.sleep(0.05)
