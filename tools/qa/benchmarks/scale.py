"""Whether a pod costs the same on a full node."""

import time
from collections.abc import AsyncIterator

from kubeletkit.cluster import ClusterOptions
from kubeletkit.e2e.harness import container
from tools.qa.benchmarks.figure import Figure
from tools.qa.benchmarks.library_plugin import Widgets
from tools.qa.benchmarks.processes import cpu_time, since
from tools.qa.benchmarks.rig import rig

_RESOURCE = "example.com/widget"
_DEVICES_A_POD = 40
_RUNS = 3


async def scale(_samples: int) -> AsyncIterator[Figure]:
    runs = [(await _cost(250), await _cost(25)) for _ in range(_RUNS)]
    for index, measure in enumerate(("time", "node's CPU time")):
        large, small = ([run[size][index] for run in runs] for size in (0, 1))
        name = f"{measure} a pod, of 250 with 10,000 devices"
        yield Figure(name, "ms", large, "25 with 1,000", small)


async def _cost(count: int) -> tuple[float, float]:
    """Start the pods one by one, until they hold every device, and then delete them."""
    devices = count * _DEVICES_A_POD
    names = [f"pod-{number}" for number in range(count)]
    async with (
        rig(ClusterOptions(config={"maxPods": 250})) as side,
        Widgets(_RESOURCE, devices).serve(paths=side.cluster.paths),
    ):
        await side.offers(_RESOURCE, devices)
        node = side.cluster.pid("node")
        began, used = time.perf_counter(), cpu_time(node)
        for name in names:
            await side.start(name, container(resources={_RESOURCE: _DEVICES_A_POD}))
        for name in names:
            await side.remove(name)
        return since(began) / count, (cpu_time(node) - used) * 1000 / count
