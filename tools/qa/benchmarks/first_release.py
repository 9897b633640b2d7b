"""What a pod costs the node, beside the first release."""

import asyncio
import contextlib
import os
import sys
import tempfile
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

from kubeletkit.cluster import Cluster
from kubeletkit.e2e.harness import container
from tools.qa.benchmarks.figure import Figure, alternate
from tools.qa.benchmarks.processes import KUBELETKIT, cpu_time, run
from tools.qa.benchmarks.rig import Rig, watching

_RELEASE = "68e12c3"
_PODS_A_SAMPLE = 20


async def first_release(samples: int) -> AsyncIterator[Figure]:
    """Installs that release from this checkout's history."""
    checkout = Path(os.environ.get("BUILD_WORKSPACE_DIRECTORY", "")).absolute()
    with tempfile.TemporaryDirectory(prefix="kk-bench-", dir="/tmp") as scratch:
        python = Path(scratch, "venv/bin/python")
        await run(sys.executable, "-I", "-m", "venv", python.parents[1])
        await run(python, "-I", "-m", "pip", "install", f"git+{checkout.as_uri()}@{_RELEASE}")
        async with (
            _started(Path(scratch, "ours"), sys.executable) as ours,
            _started(Path(scratch, "first"), "env", "--unset=PYTHONPATH", python) as first,
        ):
            mine, theirs = await alternate(samples, partial(_cost, ours), partial(_cost, first))
    yield Figure("the node's CPU time a pod", "ms", mine, f"release {_RELEASE}", theirs)


@contextlib.asynccontextmanager
async def _started(directory: Path, *python: object) -> AsyncIterator[Rig]:
    try:
        await run(*python, *KUBELETKIT, "cluster", "up", f"--dir={directory}")
        async with watching(Cluster.open(directory)) as side:
            yield side
    finally:
        await asyncio.shield(run(*python, *KUBELETKIT, "cluster", "down", f"--dir={directory}"))


async def _cost(side: Rig) -> float:
    node = side.cluster.pid("node")
    used = cpu_time(node)
    for _ in range(_PODS_A_SAMPLE):
        await side.start("pod", container(cpu="500m/-", memory="64Mi"))
        await side.remove("pod")
    return (cpu_time(node) - used) * 1000 / _PODS_A_SAMPLE
