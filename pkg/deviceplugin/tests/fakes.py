"""A plugin written on the bare stubs, a steerable one on the library, and pods to admit."""

import asyncio
import contextlib
import itertools

import grpc

from kubeletkit.deviceplugin import Allocation, Device, DevicePlugin
from kubeletkit.internal.rpc import channel, serve
from kubeletkit.proto.deviceplugin.v1beta1 import api_pb2, api_pb2_grpc

WIDGET = "example.com/widget"

_numbers = itertools.count()


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.002)


async def offers(manager, capacity, allocatable, resource=WIDGET):
    await until(lambda: manager.capacity().get(resource) == (capacity, allocatable))


def container(name="main", count=1, resource=WIDGET, **fields):
    return {"name": name, "resources": {"limits": {resource: str(count)}}, **fields}


def pod(*containers, init=()):
    spec = {"containers": list(containers) or [container()], "initContainers": list(init)}
    return {"metadata": {"uid": f"pod-{next(_numbers)}"}, "spec": spec}


async def admit(manager, pod, **options):
    """Allocate for every container, and return each one's device IDs."""
    held = {}
    for each in pod["spec"]["initContainers"] + pod["spec"]["containers"]:
        await manager.allocate(pod, each, **options)
        records = manager.assigned(pod["metadata"]["uid"], each["name"])
        held[each["name"]] = {record.id for record in records}
    return held


async def start(manager, pod):
    return await manager.run_options(pod, pod["spec"]["containers"][0])


async def served_by(manager):
    """The name of the plugin that a new pod's Allocate reaches."""
    probe = pod()
    await admit(manager, probe)
    options = await start(manager, probe)
    manager.release(probe["metadata"]["uid"])
    return options.env["SERVED_BY"]


@contextlib.asynccontextmanager
async def dial(paths):
    [path] = paths.device_plugins.glob("widget-*.sock")
    async with channel(path) as connection:
        yield api_pb2_grpc.DevicePluginStub(connection)


def wire(id_, health="Healthy", numa=None):
    topology = None if numa is None else {"nodes": [{"ID": node} for node in numa]}
    return api_pb2.Device(ID=id_, health=health, topology=topology)


async def register(paths, endpoint, resource=WIDGET, version="v1beta1"):
    async with channel(paths.kubelet_socket) as connection:
        request = api_pb2.RegisterRequest(
            version=version, endpoint=endpoint, resource_name=resource
        )
        await api_pb2_grpc.RegistrationStub(connection).Register(request)


class Bare(api_pb2_grpc.DevicePluginServicer):
    """Does only what it is told. `fail` names the methods that return an error."""

    def __init__(self, *devices, name="bare", prefers=None, pre_start=False, reply=None):
        self.name, self.prefers, self.pre_start, self.reply = name, prefers, pre_start, reply
        self.lists = asyncio.Queue()
        self.calls, self.fail, self.streams = [], set(), 0
        self.gate = asyncio.Event()
        self.gate.set()
        self.send(*devices)

    def send(self, *devices):
        self.lists.put_nowait([wire(d) if isinstance(d, str) else d for d in devices])

    def add_to(self, server):
        api_pb2_grpc.add_DevicePluginServicer_to_server(self, server)

    @contextlib.asynccontextmanager
    async def registered(self, paths, resource=WIDGET):
        async with serve(paths.device_plugins / f"{self.name}.sock", self.add_to):
            await register(paths, f"{self.name}.sock", resource)
            await until(lambda: self.streams)
            yield self

    def requests(self, method):
        return [request for name, request in self.calls if name == method]

    async def _called(self, method, request, context):
        self.calls.append((method, request))
        await self.gate.wait()
        if method in self.fail:
            await context.abort(grpc.StatusCode.UNKNOWN, f"{method} failed")

    async def GetDevicePluginOptions(self, request, context):
        await self._called("GetDevicePluginOptions", request, context)
        return api_pb2.DevicePluginOptions(
            pre_start_required=self.pre_start,
            get_preferred_allocation_available=self.prefers is not None,
        )

    async def ListAndWatch(self, request, context):
        self.streams += 1
        try:
            while (devices := await self.lists.get()) is not None:
                await context.write(api_pb2.ListAndWatchResponse(devices=devices))
        finally:
            self.streams -= 1

    async def GetPreferredAllocation(self, request, context):
        await self._called("GetPreferredAllocation", request.container_requests[0], context)
        return api_pb2.PreferredAllocationResponse(
            container_responses=[{"deviceIDs": self.prefers}]
        )

    async def Allocate(self, request, context):
        await self._called("Allocate", set(request.container_requests[0].devices_ids), context)
        replies = [{"envs": {"SERVED_BY": self.name}}] if self.reply is None else self.reply
        return api_pb2.AllocateResponse(container_responses=replies)

    async def PreStartContainer(self, request, context):
        await self._called("PreStartContainer", set(request.devices_ids), context)
        return api_pb2.PreStartContainerResponse()


class Steered(DevicePlugin):
    """Yields each list that is put into `lists`, and raises each exception."""

    resource = WIDGET

    def __init__(self, first=None, name="steered"):
        self.name, self.runs = name, 0
        self.lists = asyncio.Queue()
        self.lists.put_nowait([Device("a"), Device("b")] if first is None else first)

    async def devices(self):
        self.runs += 1
        while True:
            item = await self.lists.get()
            if isinstance(item, BaseException):
                raise item
            yield item

    async def allocate(self, devices):
        return Allocation(env={"SERVED_BY": self.name})


class OneEndpointEach:
    """The bookkeeping of kubelets before 1.37: the end of any stream drops the newest plugin."""

    def __init__(self):
        self.newest = {}

    def add(self, endpoint):
        self.newest[endpoint.resource] = endpoint

    def remove(self, endpoint):
        newest = self.newest.pop(endpoint.resource, endpoint)
        if newest is not endpoint:
            newest.disconnect()

    def find(self, resource, path):
        return self.newest.get(resource)

    def active(self, resource):
        return self.newest.get(resource)
