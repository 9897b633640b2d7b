"""Whether the commands that read a whole cluster take time in step with its size.

The control plane is real. Its nodes are only API objects: each has eight devices, and a pod whose
claim holds half of them.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from functools import partial

from kubeletkit.cluster import Cluster, ClusterOptions, local_cluster
from kubeletkit.internal.kube import Client, connect, url
from kubeletkit.internal.model import Json, uid
from tools.qa.benchmarks.figure import Figure, alternate
from tools.qa.benchmarks.processes import KUBELETKIT, python_time

_DRA = "resource.k8s.io/v1"
_DRIVER = "gpu.example.com"
_NODES = 1000
_DEVICES_A_NODE = 8
_WRITERS = 16

_COMMANDS = {"resources list": ("resources", "list"), "explain": ("explain", "waiting")}


async def operators(samples: int) -> AsyncIterator[Figure]:
    async with _populated(_NODES) as large, _populated(_NODES // 10) as small:
        for name, words in _COMMANDS.items():
            ours, theirs = await alternate(
                min(samples, 7),
                *(
                    partial(python_time, *KUBELETKIT, *words, f"--kubeconfig={cluster.kubeconfig}")
                    for cluster in (large, small)
                ),
            )
            size = f"{_NODES:,} nodes and {_NODES * _DEVICES_A_NODE:,} devices"
            yield Figure(f"{name}, at {size}", "ms", ours, "a tenth", theirs)


@contextlib.asynccontextmanager
async def _populated(count: int) -> AsyncIterator[Cluster]:
    async with local_cluster(ClusterOptions(node=None)) as cluster:
        async with connect(cluster.kubeconfig) as client:
            selector = {"cel": {"expression": f'device.driver == "{_DRIVER}"'}}
            device_class = {"metadata": {"name": _DRIVER}, "spec": {"selectors": [selector]}}
            await client.create(url("deviceclasses", api=_DRA), device_class)
            numbers = iter(range(count))

            async def write() -> None:
                for number in numbers:
                    await _add_node(client, f"node-{number}")

            await asyncio.gather(*(write() for _ in range(_WRITERS)))
            await _add_waiting_pod(client)
        yield cluster


async def _add_waiting_pod(client: Client) -> None:
    """Each node has enough devices for it, but not on one NUMA node, so each must be searched."""
    metadata = {"name": "waiting"}
    large = f'device.capacity["{_DRIVER}"].memory.isGreaterThan(quantity("40Gi"))'
    exactly = {
        "deviceClassName": _DRIVER,
        "count": 3,
        "selectors": [{"cel": {"expression": large}}],
    }
    devices = {
        "requests": [{"name": "gpus", "exactly": exactly}],
        "constraints": [{"matchAttribute": "resource.kubernetes.io/numaNode"}],
    }
    pod_spec = {
        "containers": [{"name": "main", "image": "kubeletkit.invalid/host"}],
        "resourceClaims": [{"name": "gpus", "resourceClaimName": "waiting"}],
        "tolerations": [{"operator": "Exists"}],  # Nothing reports these nodes ready.
    }
    claim = {"metadata": metadata, "spec": {"devices": devices}}
    await client.create(url("resourceclaims", "default", api=_DRA), claim)
    await client.create(url("pods", "default"), {"metadata": metadata, "spec": pod_spec})


async def _add_node(client: Client, node: str) -> None:
    """With a slice, a pod and a claim that all have its name."""
    metadata = {"name": node}
    devices: list[Json] = [
        {
            "name": f"gpu-{number}",
            "attributes": {
                "model": {"string": "a100"},
                "resource.kubernetes.io/numaNode": {"int": number // 4},
            },
            "capacity": {"memory": {"value": "80Gi"}},
        }
        for number in range(_DEVICES_A_NODE)
    ]
    held = devices[::2]
    pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
    offer = {"driver": _DRIVER, "nodeName": node, "pool": pool, "devices": devices}
    request = {"name": "gpus", "exactly": {"deviceClassName": _DRIVER, "count": len(held)}}
    pod_spec = {
        "nodeName": node,
        "containers": [{"name": "main", "image": "kubeletkit.invalid/host"}],
        "resourceClaims": [{"name": "gpus", "resourceClaimName": node}],
    }
    await client.create(url("nodes"), {"metadata": metadata})
    await client.create(url("resourceslices", api=_DRA), {"metadata": metadata, "spec": offer})
    pod = await client.create(url("pods", "default"), {"metadata": metadata, "spec": pod_spec})
    claim = {"metadata": metadata, "spec": {"devices": {"requests": [request]}}}
    await client.create(url("resourceclaims", "default", api=_DRA), claim)
    results = [
        {"request": "gpus", "driver": _DRIVER, "pool": node, "device": device["name"]}
        for device in held
    ]
    status = {
        "allocation": {"devices": {"results": results}},
        "reservedFor": [{"resource": "pods", "name": node, "uid": uid(pod)}],
    }
    await client.patch(
        url("resourceclaims", "default", node, "status", api=_DRA), {"status": status}
    )
