"""The whole node in the test's process, between a fake API server and a fake runtime."""

import asyncio
import contextlib
import json
import socket
from dataclasses import replace

from kubeletkit.core import KubeletPaths
from kubeletkit.deviceplugin import Allocation, DevicePlugin
from kubeletkit.dra import ContainerEdits, Device, Driver
from kubeletkit.images.host import HOST_IMAGE
from kubeletkit.internal.kube import timestamp
from kubeletkit.node._node import NodeOptions, running_node
from kubeletkit.podresources import AsyncClient

from .certificates import self_signed
from .fake_api import FakeApi
from .fake_runtime import FakeRuntime

NODE = "node-1"
WIDGET = "example.com/widget"
STATIC = {"cpuManagerPolicy": "static", "reservedSystemCPUs": "0"}


async def until(check):
    async with asyncio.timeout(60):
        while not (value := check()):
            await asyncio.sleep(0.005)
    return value


def container(name="main", *, cpu=None, memory="64Mi", widgets=0, **fields):
    """With `cpu` it is Guaranteed."""
    amounts = {"cpu": str(cpu), "memory": memory} if cpu else {}
    amounts |= {WIDGET: str(widgets)} if widgets else {}
    resources = {"requests": amounts, "limits": amounts} if amounts else {}
    return {"name": name, "image": HOST_IMAGE, "resources": resources, **fields}


def sidecar(name):
    return container(name, restartPolicy="Always")


def condition(status, kind):
    return next((each for each in status.get("conditions", ()) if each["type"] == kind), {})


class Node:
    """The machine has 4 CPUs on 2 NUMA nodes. A pod's UID is its name."""

    def __init__(self, folder):
        self.api = FakeApi()
        self.runtime = FakeRuntime()
        self.paths = KubeletPaths(folder / "kubelet", cdi=folder / "cdi")
        self.options = NodeOptions(
            kubeconfig=folder / "kubeconfig",
            config=folder / "config.json",
            name=NODE,
            ip="192.0.2.1",
            image_dir=folder / "images",
            programs=folder / "no-programs",
            machine="2x2x1",
            root_dir=self.paths.root,
            runtime_dir=folder / "run",
        )
        self._pem = str(self_signed(folder / "node.pem"))
        self._task = None

    async def start(self, *, simulated=True, **config):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        config |= {"port": self.port, "tlsCertFile": self._pem, "tlsPrivateKeyFile": self._pem}
        config["authentication"] = {"x509": {"clientCAFile": self._pem}}
        self.options.config.write_text(json.dumps(config))
        options = self.options if simulated else replace(self.options, machine=None)
        up, self._stop = asyncio.Event(), asyncio.Event()

        async def run():
            async with running_node(options, self.runtime.attach):
                up.set()
                await self._stop.wait()

        self._task = asyncio.create_task(run())
        await until(lambda: up.is_set() or self._task.done())
        if self._task.done():
            await self.stop()

    async def stop(self):
        """Raises whatever ended the node."""
        task, self._task = self._task, None
        if task:
            self._stop.set()
            await task

    def create(self, name, *containers, **spec):
        metadata = {"name": name, "namespace": "default", "uid": name, "generation": 1}
        spec = {"nodeName": NODE, "containers": list(containers or [container()]), **spec}
        pod = {"metadata": metadata | {"creationTimestamp": timestamp()}, "spec": spec}
        self.api.put("pods", pod | {"status": {"phase": "Pending"}})

    async def run(self, name, *containers, **spec):
        self.create(name, *containers, **spec)
        return await self.phase(name, "Running")

    async def rejected(self, name, *containers, **spec):
        self.create(name, *containers, **spec)
        return await self.phase(name, "Failed")

    def change(self, name, *containers):
        generation = self.api.get("pods", name)["metadata"]["generation"] + 1
        patch = {"metadata": {"generation": generation}, "spec": {"containers": list(containers)}}
        self.api.patch("pods", name, patch)

    def delete(self, name, grace=30):
        deletion = {"deletionTimestamp": timestamp(), "deletionGracePeriodSeconds": grace}
        self.api.patch("pods", name, {"metadata": deletion})

    async def gone(self, name):
        await until(lambda: not self.api.get("pods", name) and name not in self.runtime.sandboxes)

    def status(self, name):
        return self.api.get("pods", name)["status"]

    def main(self, name):
        """The status of the pod's first container."""
        return self.status(name).get("containerStatuses", [{"state": {}}])[0]

    async def phase(self, name, phase):
        await until(lambda: self.status(name)["phase"] == phase)
        return self.status(name)

    async def waiting(self, name, reason):
        """The message with which the pod's first container comes to wait."""
        await until(lambda: self.main(name)["state"].get("waiting", {}).get("reason") == reason)
        return self.main(name)["state"]["waiting"].get("message")

    async def running(self, name, *containers):
        await until(lambda: self.runtime.running(name) == set(containers))

    async def event(self, name, reason):
        """The message of the pod's first event with that reason."""

        def messages():
            events = (e for e in self.api.all("events") if e["involvedObject"]["name"] == name)
            return [event["message"] for event in events if event["reason"] == reason]

        return (await until(messages))[0]

    def node_status(self):
        return (self.api.get("nodes", NODE) or {}).get("status", {})

    async def allocatable(self, resource, amount):
        await until(lambda: self.node_status().get("allocatable", {}).get(resource) == amount)

    async def held(self, name):
        """What the pod resources API says of the pod's first container."""
        async with AsyncClient(self.paths) as client:
            return (await client.get(name)).containers[0]

    @contextlib.asynccontextmanager
    async def widgets(self, *devices):
        plugin = Widgets(devices)
        async with plugin.serve(paths=self.paths):
            await self.allocatable(WIDGET, str(len(devices)))
            yield plugin

    def serve(self, driver):
        return driver.serve(paths=self.paths, node_name=NODE, kubeconfig=self.options.kubeconfig)

    def create_with_claim(self, name):
        """A pod whose claim is allocated the one device of `Gadgets`."""
        result = {"driver": Gadgets.name, "pool": NODE, "device": "g0", "request": "main"}
        status = {
            "allocation": {"devices": {"results": [result]}},
            "reservedFor": [{"resource": "pods", "name": name, "uid": name}],
        }
        metadata = {"name": "gadget", "namespace": "default"}
        self.api.put("resourceclaims", {"metadata": metadata, "status": status})
        self.create(
            name,
            container(resources={"claims": [{"name": "g"}]}),
            resourceClaims=[{"name": "g", "resourceClaimName": "gadget"}],
        )


class Widgets(DevicePlugin):
    resource = WIDGET

    def __init__(self, devices):
        self.lists = asyncio.Queue()
        self.lists.put_nowait(devices)
        self.allocations = 0
        self.error = None

    async def devices(self):
        while True:
            yield await self.lists.get()

    async def allocate(self, devices):
        if self.error:
            raise self.error
        self.allocations += 1
        ids = ",".join(sorted(device.id for device in devices))
        return Allocation(env={"WIDGETS": ids}, annotations={"widgets": ids})


class Gadgets(Driver):
    name = "gadgets.example.com"

    def __init__(self):
        self.prepared = set()
        self.error = None

    async def devices(self):
        return [Device("g0")]

    async def prepare(self, claim):
        self.prepared.add(claim.name)
        return {device: ContainerEdits(env={"GADGET": device.name}) for device in claim.devices}

    async def unprepare(self, claim):
        if self.error:
            raise self.error
        self.prepared.remove(claim.name)
