"""The cluster under test, with two instances of a device plugin and a DRA driver beside it."""

import asyncio
import contextlib
import itertools
import os
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kubeletkit import podresources
from kubeletkit.cluster import Cluster, ClusterOptions, local_cluster
from kubeletkit.e2e.harness import Watched, eventually, pod
from kubeletkit.e2e.harness.api import ApiError, Client, connect, url
from kubeletkit.e2e.harness.pods import placed
from kubeletkit.images.host import HOST_IMAGE
from kubeletkit.internal.linux import mount, namespaces
from kubeletkit.internal.model import Json
from kubeletkit.internal.tasks import Tasks
from tools.qa.soak import driver, plugin
from tools.qa.soak.controls import Controls

PLUGINS = ("plugin-a", "plugin-b")
DRA_API = "resource.k8s.io/v1"

_OPTIONS = ClusterOptions(
    machine="2x16x1",
    feature_gates={"DRAPartitionableDevices": True},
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
    _serialize: Iterator[bool] = field(default_factory=lambda: itertools.cycle([False, True]))

    @property
    def kubepods(self) -> Path:
        assert self.cluster.cgroup, "the soak needs cgroups"
        return self.cluster.cgroup.directory("memory") / "kubepods"

    def controls(self, name: str) -> Controls:
        return Controls(self.log(name).with_suffix(".controls"))

    def start(self, name: str) -> None:
        env = {
            "KUBELET_ROOT": str(self.cluster.paths.root),
            "CDI_ROOT": str(self.cluster.paths.cdi),
            "KUBECONFIG": str(self.cluster.kubeconfig),
            "NODE_NAME": self.cluster.node_name,
            "POD_NAME": name,
            "PYTHONPATH": os.pathsep.join(sys.path),  # `tools` is not installed.
        }
        with self.log(name).open("ab") as log:
            self.programs[name] = subprocess.Popen(
                ["setpriv", "--pdeathsig=KILL", sys.executable, "-m", *self._command(name)],
                env=os.environ | env,
                stdout=log,
                stderr=log,
            )

    async def kill(self, name: str) -> None:
        self.programs[name].kill()
        await asyncio.to_thread(self.programs[name].wait)

    async def restart(self, *names: str) -> None:
        """Kill them all, and only then start any."""
        for name in names:
            await self.kill(name)
        for name in names:
            self.start(name)

    def log(self, name: str) -> Path:
        return self.cluster.log("node").with_name(f"{name}.log")

    async def create_pod(
        self, name: str, main: Json, *, init: Sequence[Json] = (), role: str | None = None
    ) -> None:
        """With a `role`, `main` claims such a device. All pods of "shared" use one claim."""
        claims = []
        if role:
            source = "resourceClaimName" if role == "shared" else "resourceClaimTemplateName"
            claims = [{"name": "device", source: role}]
            main.setdefault("resources", {})["claims"] = [{"name": "device"}]
        manifest = pod(name, main, init=init, restart="OnFailure", resourceClaims=claims)
        manifest = placed(manifest, node=self.cluster.node_name, image=HOST_IMAGE)
        await insist(lambda: self.client.create(url("pods", "default"), manifest))

    async def delete_pod(self, name: str, *, force: bool = False) -> None:
        options: Json = {"gracePeriodSeconds": 0} if force else {}
        await insist(lambda: self.client.delete(url("pods", "default", name), options))

    def _command(self, name: str) -> list[str]:
        controls = str(self.controls(name).folder)
        if name in PLUGINS:
            way = "direct" if name == PLUGINS[0] else "watcher"
            return [plugin.__name__, controls, f"--registration={way}"]
        # The library locks in two ways, so each life of the driver takes the other.
        flags = ["--serialize"] if next(self._serialize) else []
        return [driver.__name__, controls, str(self.kubepods), *flags]


async def insist(request: Callable[[], Awaitable[object]]) -> None:
    async def attempt() -> None:
        try:
            await request()
        except ApiError as error:
            if error.reason != "AlreadyExists":  # from an attempt whose answer was lost
                raise

    await eventually(attempt, "the API server to accept a request")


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
            while_stopped=lambda: mount(root, kind="tmpfs", options="size=64m"),
        )
        stack.callback(namespaces.detach, root)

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
        for name in (*PLUGINS, "driver"):
            world.controls(name).folder.mkdir()
            world.controls(name).records.touch()
            world.start(name)
            stack.push_async_callback(world.kill, name)
        await _declare_claims(client)
        yield world


async def _declare_claims(client: Client) -> None:
    """A template for each role, and the claim "shared".

    That claim can have only one device. A kubelet prepares a claim once, so it would not notice
    one that was allocated another while a force-deleted pod still had it.
    """
    name = driver.DRIVER
    await client.create(url("deviceclasses", api=DRA_API), {"metadata": {"name": name}, "spec": {}})
    for role in {device.attributes["role"] for device in driver.DEVICES}:
        selector = {"cel": {"expression": f"device.attributes['{name}'].role == '{role}'"}}
        request = {"name": "one", "exactly": {"deviceClassName": name, "selectors": [selector]}}
        spec: Json = {"devices": {"requests": [request]}}
        kind = "resourceclaims"
        if role != "shared":
            kind, spec = "resourceclaimtemplates", {"spec": spec}
        await client.create(
            url(kind, "default", api=DRA_API), {"metadata": {"name": role}, "spec": spec}
        )
