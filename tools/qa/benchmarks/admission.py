"""What admitting a pod costs on a large machine, by each node's own histogram of it."""

import itertools
import json
import tempfile
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from kubeletkit.cluster import ClusterOptions
from kubeletkit.e2e.harness import container
from kubeletkit.e2e.harness.api import url
from tools.qa.benchmarks.figure import Figure, alternate
from tools.qa.benchmarks.nodes import KUBELET_SETTINGS
from tools.qa.benchmarks.rig import Rig, rig

_GPU = "example.com/gpu"
_MACHINE = {
    "version": 1,
    "sockets": 2,
    "coresPerSocket": 128,
    "threadsPerCore": 2,
    "numaNodes": 8,
    "memory": "2Ti",
    "devices": [{"name": "gpu", "count": 64, "resource": _GPU}],
}
_STATIC = {
    "cpuManagerPolicy": "static",
    "reservedSystemCPUs": "0",
    "memoryManagerPolicy": "Static",
    "evictionHard": {"memory.available": "100Mi"},
    "reservedMemory": [{"numaNode": 0, "limits": {"memory": "100Mi"}}],
}
_TOTAL = "kubelet_topology_manager_admission_duration_ms_sum"

# By policy, the most pods to time. Under `restricted` one takes a kubelet seconds, and
# `single-numa-node` is its best case, since it drops the wider hints before it merges.
_MOST_PODS = {"restricted": 7, "single-numa-node": 24}
_numbers = itertools.count()


async def admission(samples: int) -> AsyncIterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        (machine := Path(folder, "machine.json")).write_text(json.dumps(_MACHINE))
        for policy, most in _MOST_PODS.items():
            config = _STATIC | {"topologyManagerPolicy": policy}
            options = partial(ClusterOptions, machine=str(machine))
            async with (
                rig(options(config=config)) as ours,
                rig(options(node="kubelet", config=config | KUBELET_SETTINGS)) as theirs,
            ):
                sides = partial(_admit, ours), partial(_admit, theirs)
                mine, real = await alternate(min(samples, most), *sides)
            name = f"admission with 8 NUMA nodes, 512 CPUs, 64 devices: {policy}"
            yield Figure(name, "ms", mine, "real kubelet", real, "speed-up")


async def _admit(side: Rig) -> float:
    """The pod stays, so the machine fills up from one sample to the next."""
    before = await _time_spent(side)
    asking = container(cpu="8", memory="16Gi", resources={_GPU: 2})
    await side.start(f"pod-{next(_numbers)}", asking)
    return await _time_spent(side) - before


async def _time_spent(side: Rig) -> float:
    text = await side.client.text(url("nodes", None, side.cluster.node_name, "proxy/metrics"))
    families = text_string_to_metric_families(text)
    (total,) = (s.value for family in families for s in family.samples if s.name == _TOTAL)
    return total
