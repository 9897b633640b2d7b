"""The cluster under test, with two instances of a device plugin and a DRA driver beside it."""

import asyncio
import contextlib
import os
import subprocess
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path

from kubeletkit import podresources
from kubeletkit.cluster import Cluster, ClusterOptions, _namespaces, local_cluster
from kubeletkit.core._kube import Client, connect, url
from kubeletkit.core._tasks import Tasks
from kubeletkit.e2e._harness import Watched

RESOURCE = "example.com/widget"
DRIVER = "soak.example.com"
DRA_API = "resource.k8s.io/v1"
WIDGETS = 64

_PROGRAMS = "kubeletkit.e2e._programs"
_PLUGIN = (f"{_PROGRAMS}.widget_plugin", RESOURCE, *(f"w{n}" for n in range(WIDGETS)))
_COMMANDS = {
    "plugin-a": _PLUGIN,
    "plugin-b": (*_PLUGIN, "--registration=watcher"),
    "driver": (f"{_PROGRAMS}.sample_driver", DRIVER, "32"),
}
_OPTIONS = ClusterOptions(
    machine="2x16x1",
    config={
        "cpuManagerPolicy": "static",
        "reservedSystemCPUs": "0",
        "topologyManagerPolicy": "best-effort",
    },
)


@dataclass
class World:
    cluster: Cluster
    client: Client
    kubelet: podresources.AsyncClient
    pods: Watched
    claims: Watched
    programs: dict[str, subprocess.Popen[bytes]] = field(default_factory=dict)

    def start(self, name: str) -> None:
        env = {
            "KUBELET_ROOT": str(self.cluster.paths.root),
            "CDI_ROOT": str(self.cluster.paths.cdi),
            "KUBECONFIG": str(self.cluster.kubeconfig),
            "NODE_NAME": self.cluster.node_name,
            "POD_NAME": name,
        }
        with self.log(name).open("ab") as log:
            self.programs[name] = subprocess.Popen(
                ["setpriv", "--pdeathsig=KILL", sys.executable, "-m", *_COMMANDS[name]],
                env=os.environ | env,
                stdout=log,
                stderr=log,
            )

    async def kill(self, name: str) -> None:
        self.programs[name].kill()
        await asyncio.to_thread(self.programs[name].wait)

    def log(self, name: str) -> Path:
        return self.cluster.log("node").with_name(f"{name}.log")


@contextlib.asynccontextmanager
async def running_world() -> AsyncIterator[World]:
    """The caller must be in a mount namespace of its own."""
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        cluster = await enter(local_cluster(_OPTIONS))
        # A small file system of its own, so that the node's state folder can really be filled.
        root = cluster.paths.root
        await cluster.restart_node(
            reboot=True,
            while_stopped=lambda: _namespaces.mount(root, kind="tmpfs", options="size=64m"),
        )
        stack.callback(_namespaces.detach, root)

        client = await enter(connect(cluster.kubeconfig))
        world = World(
            cluster,
            client,
            await enter(podresources.AsyncClient(cluster.paths)),
            Watched(client, url("pods", "default")),
            Watched(client, url("resourceclaims", "default", api=DRA_API)),
        )
        tasks = await enter(Tasks())
        tasks.spawn(world.pods.run())
        tasks.spawn(world.claims.run())
        for name in _COMMANDS:
            world.start(name)
            stack.push_async_callback(world.kill, name)
        await _declare_claims(client)
        yield world


async def _declare_claims(client: Client) -> None:
    request = {"devices": {"requests": [{"name": "one", "exactly": {"deviceClassName": DRIVER}}]}}
    await client.create(
        url("deviceclasses", api=DRA_API), {"metadata": {"name": DRIVER}, "spec": {}}
    )
    await client.create(
        url("resourceclaimtemplates", "default", api=DRA_API),
        {"metadata": {"name": "own"}, "spec": {"spec": request}},
    )
    await client.create(
        url("resourceclaims", "default", api=DRA_API),
        {"metadata": {"name": "shared"}, "spec": request},
    )
