"""The built-in node beside the real kubelet: the steps of a developer's test loop."""

import asyncio
import itertools
import random
import time
from collections.abc import AsyncIterator
from functools import partial

from kubeletkit import resize
from kubeletkit.cluster import ClusterOptions
from kubeletkit.e2e.harness import container, phase
from kubeletkit.internal.kube import url
from tools.qa.benchmarks.figure import Figure, alternate
from tools.qa.benchmarks.library_plugin import Widgets
from tools.qa.benchmarks.processes import KUBELETKIT, memory, python_time, since
from tools.qa.benchmarks.rig import Rig, rig

KUBELET_SETTINGS = {
    "nodeStatusUpdateFrequency": "1s",
    "kubeAPIQPS": 1000,
    "kubeAPIBurst": 2000,
}
PARALLEL = 8
_BURST, _BURSTS = 110, 3
_FIRST_70 = "--only=RS-[GMBXREU]*"

_KUBELET = "real kubelet"
_BUILTIN_NODE = ClusterOptions()
_REAL_NODE = ClusterOptions(node="kubelet", config=KUBELET_SETTINGS)
_numbers = itertools.count()
_chance = random.Random(0)


async def pods(samples: int) -> AsyncIterator[Figure]:
    async with rig(_BUILTIN_NODE) as ours, rig(_REAL_NODE) as theirs:
        lives = [(await _life(ours), await _life(theirs)) for _ in range(samples + 1)][1:]
        steps = "pod created to Running", "resize sent to done", "pod deleted to gone"
        for step, name in enumerate(steps):
            mine, real = ([life[side][step] for life in lives] for side in (0, 1))
            yield Figure(name, "ms", mine, _KUBELET, real, "speed-up")

        await asyncio.sleep(2)
        mine, real = ([memory(side.cluster.pid("node"))] for side in (ours, theirs))
        yield Figure("node memory when idle", "MB", mine, _KUBELET, real)


async def pod_network(samples: int) -> AsyncIterator[Figure]:
    async with rig(_BUILTIN_NODE) as ours, rig(_REAL_NODE) as theirs:
        sides = partial(_start_with_network, ours), partial(_start_with_network, theirs)
        mine, real = await alternate(samples, *sides)
    yield Figure("pod with its own network to Running", "ms", mine, _KUBELET, real, "speed-up")


async def burst(_samples: int) -> AsyncIterator[Figure]:
    mine, real = [], []
    for _ in range(_BURSTS):
        mine.append(await _burst(_BUILTIN_NODE))
        real.append(await _burst(_REAL_NODE))
    yield Figure(f"{_BURST} pods created to all Running", "s", mine, _KUBELET, real, "speed-up")


async def capacity(samples: int) -> AsyncIterator[Figure]:
    name = "plugin serving to capacity visible"
    async with rig(_BUILTIN_NODE) as ours, rig(_REAL_NODE) as theirs:
        sides = partial(_capacity, ours), partial(_capacity, theirs)
        mine, real = await alternate(samples, *sides)
        yield Figure(name, "ms", mine, f"{_KUBELET}, status each 1 s", real, "speed-up")

        # The kubelet's delay is its status period, so the ratio is whatever that is set to.
        hurried = KUBELET_SETTINGS | {"nodeStatusUpdateFrequency": "100ms"}
        await theirs.cluster.restart_node(config=hurried)
        mine, real = await alternate(samples, *sides)
        yield Figure(name, "ms", mine, f"{_KUBELET}, status each 0.1 s", real, "speed-up")


async def resize_suite(_samples: int) -> AsyncIterator[Figure]:
    seconds = []
    for options in (_BUILTIN_NODE, _REAL_NODE):
        async with rig(options) as side:
            flags = _FIRST_70, f"--parallel={PARALLEL}", f"--dir={side.cluster.directory}"
            seconds.append([await python_time(*KUBELETKIT, "e2e", "pod_resize", *flags) / 1000])
    yield Figure("the 70 resize cases", "s", seconds[0], _KUBELET, seconds[1], "speed-up")


async def _life(side: Rig) -> tuple[float, float, float]:
    name = f"pod-{next(_numbers)}"
    path = url("pods", "default", name)

    began = await _at_a_random_moment()
    await side.start(name, container(cpu="500m/-", memory="64Mi"))
    started = since(began)

    memory = {"memory": "128Mi"}
    larger = {"name": "main", "resources": {"requests": memory, "limits": memory}}
    began = await _at_a_random_moment()
    await side.client.patch(f"{path}/resize", {"spec": {"containers": [larger]}}, "strategic")
    await side.pods.until(
        lambda pods: resize.verdict(pods[name], 2).outcome is resize.Outcome.DONE, "the resize"
    )
    resized = since(began)

    began = await _at_a_random_moment()
    await side.remove(name)
    return started, resized, since(began)


async def _start_with_network(side: Rig) -> float:
    name = f"pod-{next(_numbers)}"
    began = await _at_a_random_moment()
    await side.create(name, container(cpu="500m/-", memory="64Mi"), host_network=False)
    await side.pods.until(
        lambda pods: phase(pods[name]) == "Running" and "podIP" in pods[name]["status"],
        f"{name} to run at an address",
    )
    started = since(began)
    await side.remove(name)
    return started


async def _burst(options: ClusterOptions) -> float:
    """On a cluster of its own, so that no idle node with so many pods weighs on the other."""
    async with rig(options) as side:
        await _life(side)
        began = await _at_a_random_moment()
        await asyncio.gather(*(side.create(f"burst-{n}", container()) for n in range(_BURST)))
        await side.pods.until(
            lambda pods: sum(phase(pod) == "Running" for pod in pods.values()) == _BURST,
            "all pods to run",
            within=600,
        )
        return since(began) / 1000


async def _capacity(side: Rig) -> float:
    resource = f"example.com/widget-{next(_numbers)}"
    began = await _at_a_random_moment()
    async with Widgets(resource, 2).serve(paths=side.cluster.paths):
        await side.offers(resource, 2)
        return since(began)


async def _at_a_random_moment() -> float:
    """The kubelet works in periods of a second. Steps must not fall in time with them."""
    await asyncio.sleep(_chance.uniform(0.2, 1.2))
    return time.perf_counter()
