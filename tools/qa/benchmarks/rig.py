"""A cluster under measurement, with its pods and its Node under a watch."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from kubeletkit.cluster import Cluster, ClusterOptions, local_cluster
from kubeletkit.core import Quantity
from kubeletkit.e2e.harness import Watched, phase, pod
from kubeletkit.e2e.harness.api import Client, connect, url
from kubeletkit.e2e.harness.pods import placed
from kubeletkit.images.host import HOST_IMAGE
from kubeletkit.internal.model import Json
from kubeletkit.internal.tasks import Tasks


@dataclass(frozen=True)
class Rig:
    cluster: Cluster
    client: Client
    pods: Watched
    nodes: Watched

    async def create(self, name: str, container: Json, *, host_network: bool = True) -> None:
        manifest = pod(name, container, hostNetwork=host_network)
        manifest = placed(manifest, node=self.cluster.node_name, image=HOST_IMAGE)
        await self.client.create(url("pods", "default"), manifest)

    async def start(self, name: str, container: Json) -> None:
        await self.create(name, container)
        await self.pods.until(lambda pods: phase(pods[name]) == "Running", f"{name} to run")

    async def remove(self, name: str) -> None:
        await self.client.delete(url("pods", "default", name))
        await self.pods.until(lambda pods: name not in pods, f"{name} to be gone")

    async def offers(self, resource: str, count: int) -> None:
        node, amount = self.cluster.node_name, str(Quantity(count))
        await self.nodes.until(
            lambda nodes: nodes[node]["status"]["allocatable"][resource] == amount,
            f"{count} of {resource}",
        )


@contextlib.asynccontextmanager
async def rig(options: ClusterOptions) -> AsyncIterator[Rig]:
    async with local_cluster(options) as cluster, watching(cluster) as side:
        yield side


@contextlib.asynccontextmanager
async def watching(cluster: Cluster) -> AsyncIterator[Rig]:
    async with connect(cluster.kubeconfig) as client, Tasks() as tasks:
        watches = Watched(client, url("pods", "default")), Watched(client, url("nodes"))
        for watch in watches:
            tasks.spawn(watch.run())
            await watch.synced.wait()
        yield Rig(cluster, client, *watches)
