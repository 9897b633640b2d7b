"""An API server with just what DRA touches, a driver on the bare stubs, and builders of objects."""

import asyncio
import contextlib
import itertools
import json
import socket
from dataclasses import dataclass, field

from aiohttp import web

from kubeletkit.core import KubeletPaths
from kubeletkit.dra.kubelet import PLUGIN_TYPE, ClaimManager
from kubeletkit.internal.kube import connect
from kubeletkit.internal.rpc import channel, serve
from kubeletkit.internal.rpc.registration import Registration
from kubeletkit.internal.rpc.watcher import PluginWatcher
from kubeletkit.proto.dra.v1 import api_pb2, api_pb2_grpc
from kubeletkit.proto.dra.v1beta1 import api_pb2 as beta_pb2
from kubeletkit.proto.dra.v1beta1 import api_pb2_grpc as beta_grpc
from kubeletkit.proto.dra_health.v1 import api_pb2 as health_pb2
from kubeletkit.proto.dra_health.v1 import api_pb2_grpc as health_grpc

from .objects import Collection, failure

DRIVER = "widgets.example.com"
NODE = "node-1"
STATUS_GATE = "DRAResourceClaimDeviceStatus"
GATED = {
    "DRADeviceTaints": ["taints"],
    "DRAPartitionableDevices": ["sharedCounters", "consumesCounters"],
    "DRAConsumableCapacity": ["allowMultipleAllocations"],
    "DRADeviceBindingConditions": ["bindingConditions", "bindingFailureConditions", "bindsToNode"],
}


async def until(check):
    async with asyncio.timeout(60):
        while not (value := check()):
            await asyncio.sleep(0.005)
    return value


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


class Api:
    """`writes` lists the methods of all changing requests; `trim` edits each slice it stores.

    `reads` lists the claims that were asked for. If `pods` is a status, listing fails with it.
    `requests` has all but the watches. `await meddle(request, handler)` answers in their place.
    """

    def __init__(self):
        self.claim_objects = Collection("resourceclaims")
        self.claims = self.claim_objects.by_name
        self.leases = Collection("leases")
        self.configmaps = Collection("configmaps")
        self.gates = {"DRAPartitionableDevices", "DRAConsumableCapacity", STATUS_GATE}
        self.requests = []
        self.meddle = lambda request, handler: handler(request)
        self.slices = {}
        self.pods = []
        self.ready = {"type": "Ready", "status": "True"}
        self.reads = []
        self.writes = []
        self.minor = "37"
        self.versions = ["v1"]
        self.trim = lambda spec: None
        self.refusal = None
        self._versions = itertools.count(1)
        self._times = itertools.count(1)
        self.history = []
        self._watchers = set()

    @contextlib.asynccontextmanager
    async def serving(self, kubeconfig):
        app = web.Application(middlewares=[self._front])
        group = "/apis/resource.k8s.io"
        slices = group + "/{version}/resourceslices"
        app.router.add_get(group, self._group)
        app.router.add_get("/version", self._version)
        app.router.add_get("/api/v1/nodes/{name}", self._node)
        app.router.add_get(group + "/{version}/namespaces/ns/resourceclaims/{name}", self._get)
        app.router.add_get(group + "/{version}/resourceclaims", self.claim_objects.list)
        status = group + "/{version}/namespaces/ns/resourceclaims/{name}/status"
        app.router.add_patch(status, self._patch_status)
        self.leases.add_to(app, "/apis/coordination.k8s.io/v1/namespaces/default")
        self.configmaps.add_to(app, "/api/v1/namespaces/default")
        app.router.add_get("/api/v1/namespaces/ns/pods", self._pods)
        app.router.add_get(slices, self._list)
        app.router.add_post(slices, self._write)
        app.router.add_put(slices + "/{name}", self._write)
        app.router.add_delete(slices, self._delete)
        app.router.add_delete(slices + "/{name}", self._delete)
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        server = f"http://127.0.0.1:{runner.addresses[0][1]}"
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": server}}],
            "users": [{"name": "u", "user": {"token": "t"}}],
        }
        kubeconfig.write_text(json.dumps(config))
        try:
            yield self
        finally:
            await runner.cleanup()

    def claim(self, name="c", devices=("w0",), *, pods=("p",), config=(), uid=None, owner=None):
        """Store an allocated claim. A device is a name, or the fields that differ in its result."""
        base = {"driver": DRIVER, "pool": NODE, "request": "main"}
        results = [base | ({"device": d} if isinstance(d, str) else d) for d in devices]
        consumers = [
            {"resource": "pods", "name": p, "uid": f"uid-{p}"} if isinstance(p, str) else p
            for p in pods
        ]
        claim = {
            "metadata": {
                "namespace": "ns",
                "name": name,
                "uid": uid or f"uid-{name}",
                "ownerReferences": [owner | {"controller": True}] if owner else [],
            },
            "status": {
                "allocation": {"devices": {"results": results, "config": list(config)}},
                "reservedFor": consumers,
            },
        }
        return self.claim_objects.put(claim)

    def statuses(self, name="c"):
        """The claim's `status.devices`, by device."""
        return {each["device"]: each for each in self.claims[name]["status"].get("devices", ())}

    def published(self):
        specs = (self.slices[name]["spec"] for name in sorted(self.slices))
        return {device["name"]: device for spec in specs for device in spec.get("devices", ())}

    def put_slice(self, name, **spec):
        self._store(name, {"metadata": {"name": name}, "spec": spec})

    def remove_slices(self):
        for name in list(self.slices):
            self._store(name, None)

    def offered(self):
        """The names of the devices in the newest generation, or None unless it is complete."""
        specs = [self.slices[name]["spec"] for name in sorted(self.slices)]
        if {(s["pool"]["generation"], s["pool"]["resourceSliceCount"]) for s in specs} != {
            (specs[0]["pool"]["generation"], len(specs)) if specs else None
        }:
            return None
        return [device["name"] for spec in specs for device in spec.get("devices", ())]

    def _store(self, name, body):
        version = str(next(self._versions))
        old = self.slices.pop(name, None)
        uid = old["metadata"]["uid"] if old else version
        new = body or old
        new = new | {"metadata": new["metadata"] | {"uid": uid, "resourceVersion": version}}
        if body:
            self.slices[name] = new
        self.history.append({"type": "MODIFIED" if body else "DELETED", "object": new})
        for watcher in self._watchers:
            watcher.set()
        return new

    def _selected(self, request):
        terms = [term.split("=") for term in request.query["fieldSelector"].split(",")]
        return [
            found
            for found in self.slices.values()
            if all(found["spec"].get(key[len("spec.") :], "") == value for key, value in terms)
        ]

    @web.middleware
    async def _front(self, request, handler):
        if request.match_info.get("version", self.versions[0]) not in self.versions:
            message = "the server could not find the requested resource"
            return web.json_response({"message": message}, status=404)
        if "watch" in request.query:
            return await handler(request)
        self.requests.append((request.method, request.path))
        return await self.meddle(request, handler)

    async def _patch_status(self, request):
        patch, claim = await request.json(), self.claims.get(request.match_info["name"])
        if claim is None:
            return failure(404, '"the claim" not found')
        if patch["metadata"]["resourceVersion"] != claim["metadata"]["resourceVersion"]:
            return failure(409, "the object has been modified")
        results = claim["status"]["allocation"]["devices"]["results"]
        for entry in patch["status"]["devices"]:
            key = ("driver", "pool", "device", "shareID")
            assert any(all(entry.get(k) == result.get(k) for k in key) for result in results)
            assert all(each["lastTransitionTime"] for each in entry.get("conditions", ()))
        if STATUS_GATE in self.gates:
            claim["status"] |= patch["status"]
        return web.json_response(self.claim_objects.put(claim))

    def _admit(self, spec):
        """Drop and fill in fields as a server with `gates` does. Returns why it is invalid."""
        devices = [device.get("basic", device) for device in spec.get("devices", ())]
        for gate in GATED.keys() - self.gates:
            for part, key in itertools.product([spec, *devices], GATED[gate]):
                part.pop(key, None)
        for device in devices:
            for taint in device.get("taints", ()):
                taint.setdefault("timeAdded", f"time-{next(self._times)}")
                if self.minor < "35" and (taint["effect"] == "None" or len(device["taints"]) > 4):
                    return "unsupported taints"
            kinds = {kind for value in device.get("attributes", {}).values() for kind in value}
            if any(k.endswith("s") for k in kinds) and "DRAListTypeAttributes" not in self.gates:
                return "exactly one value must be specified"
        self.trim(spec)
        return None

    async def _group(self, request):
        return web.json_response({"versions": [{"version": each} for each in self.versions]})

    async def _version(self, request):
        return web.json_response({"minor": self.minor})

    async def _node(self, request):
        status = {"conditions": [self.ready]}
        return web.json_response({"metadata": {"name": NODE, "uid": "uid-node"}, "status": status})

    async def _pods(self, request):
        assert request.query["fieldSelector"] == f"spec.nodeName={NODE}"
        if isinstance(self.pods, int):
            return web.json_response({"message": "no pods for you"}, status=self.pods)
        return web.json_response({"metadata": {}, "items": self.pods})

    async def _get(self, request):
        name = request.match_info["name"]
        self.reads.append(name)
        if name not in self.claims:
            return web.json_response({"message": f'"{name}" not found'}, status=404)
        return web.json_response(self.claims[name])

    async def _list(self, request):
        if "watch" not in request.query:
            metadata = {"resourceVersion": str(len(self.history))}
            return web.json_response({"metadata": metadata, "items": self._selected(request)})
        response = web.StreamResponse()
        await response.prepare(request)
        changed = asyncio.Event()
        self._watchers.add(changed)
        for position in itertools.count(int(request.query["resourceVersion"])):
            while position >= len(self.history):
                changed.clear()
                await changed.wait()
            await response.write(json.dumps(self.history[position]).encode() + b"\n")
        return response

    async def _write(self, request):
        body = await request.json()
        if complaint := self._admit(body["spec"]):
            return failure(422, complaint)
        if "dryRun" in request.query:
            return web.json_response(body | {"metadata": {"name": "generated"}})
        name = body["metadata"]["name"]
        self.writes.append(request.method)
        if self.refusal:
            return web.json_response({"message": self.refusal}, status=403)
        if (name in self.slices) != (request.method == "PUT"):
            return web.json_response({"message": "conflict"}, status=409)
        return web.json_response(self._store(name, body))

    async def _delete(self, request):
        self.writes.append("DELETE")
        named = request.match_info.get("name")
        for name in [named] if named else [s["metadata"]["name"] for s in self._selected(request)]:
            if name in self.slices:
                self._store(name, None)
        return web.json_response({})


def pod(name="p", claims=("c",), **spec):
    """A pod with an entry for each claim, named after it, all used by its one container."""
    return {
        "metadata": {"namespace": "ns", "name": name, "uid": f"uid-{name}"},
        "spec": {
            "resourceClaims": [{"name": claim, "resourceClaimName": claim} for claim in claims],
            "containers": [container(*claims)],
            **spec,
        },
    }


def container(*uses):
    claims = [dict(zip(("name", "request"), use.split("/"), strict=False)) for use in uses]
    return {"name": "main", "resources": {"claims": claims}}


def opaque(parameters, source="FromClaim", requests=(), driver=DRIVER):
    entry = {"driver": driver, "parameters": parameters}
    return {"source": source, "requests": list(requests), "opaque": entry}


@dataclass
class Node:
    """The folders and the API server that a kubelet and a driver share."""

    paths: KubeletPaths
    kubeconfig: object
    api: Api
    health_changes: list = field(default_factory=list)
    connections: int = 0

    @contextlib.asynccontextmanager
    async def kubelet(self, gates=None, client=None, **options):
        def connected():
            self.connections += 1

        self.connections = 0
        wipes = self.api.writes.count("DELETE")
        async with (
            connect(self.kubeconfig) as ours,
            ClaimManager(
                self.paths,
                client or ours,
                NODE,
                gates=gates or {},
                on_health=self.health_changes.append,
                on_driver=connected,
                **options,
            ) as manager,
        ):
            await until(lambda: self.api.writes.count("DELETE") > wipes)
            async with PluginWatcher(self.paths, {PLUGIN_TYPE: manager}):
                yield manager

    async def connected(self, count=1):
        await until(lambda: self.connections >= count)

    def sockets(self):
        return set(self.paths.plugins_registry.glob("*.sock"))

    def serve(self, driver, **options):
        return driver.serve(paths=self.paths, node_name=NODE, kubeconfig=self.kubeconfig, **options)

    @contextlib.asynccontextmanager
    async def calling(self, driver, **options):
        """Run a driver, with no kubelet but the caller."""
        others = self.sockets()
        async with self.serve(driver, **options):
            (socket,) = self.sockets() - others
            async with channel(socket) as connection:
                yield Caller(connection)


class Caller:
    """Calls a driver through the generated stubs. Results are by claim name."""

    def __init__(self, connection):
        self.connection = connection
        self.stub = api_pb2_grpc.DRAPluginStub(connection)

    async def prepare(self, *names, uid=None):
        return await self._call("NodePrepareResources", names or ["c"], uid)

    async def unprepare(self, *names, uid=None):
        return await self._call("NodeUnprepareResources", names or ["c"], uid)

    async def _call(self, method, names, uid):
        claims = [api_pb2.Claim(namespace="ns", name=n, uid=uid or f"uid-{n}") for n in names]
        request = getattr(api_pb2, f"{method}Request")(claims=claims)
        reply = await getattr(self.stub, method)(request, timeout=60)
        assert set(reply.claims) == {claim.uid for claim in claims}
        results = {claim.name: reply.claims[claim.uid] for claim in claims}
        return results if len(results) > 1 else results[names[0]]


class BareDriver:
    """Gives each claim the devices `a` and `b`, for the requests of those names.

    `tamper(reply)` may spoil each reply, and a call waits until `gate` is set.
    """

    def __init__(self, name=DRIVER, versions=("v1.DRAPlugin", "v1.DRAResourceHealth"), label="1"):
        self.name = name
        self.versions = versions
        self.label = label
        self.calls = []
        self.statuses = []
        self.tamper = lambda reply: None
        self.gate = asyncio.Event()
        self.gate.set()
        self.health = asyncio.Queue()
        self._messages = beta_pb2 if versions and "v1beta1" in versions[0] else api_pb2

    @contextlib.asynccontextmanager
    async def serving(self, paths):
        async with self.answering(paths), self.registered(paths):
            yield self

    def answering(self, paths):
        def add(server):
            stubs = api_pb2_grpc if self._messages is api_pb2 else beta_grpc
            stubs.add_DRAPluginServicer_to_server(self, server)
            health_grpc.add_DRAResourceHealthServicer_to_server(self, server)

        return serve(self.endpoint(paths), add)

    def registered(self, paths, socket=None):
        registration = Registration(
            PLUGIN_TYPE,
            self.name,
            self.versions,
            endpoint=self.endpoint(paths),
            on_status=self.statuses.append,
        )
        socket = socket or f"{self.name}-{self.label}-reg.sock"
        return serve(paths.plugins_registry / socket, registration.add_to)

    def endpoint(self, paths):
        return paths.plugins / self.name / f"dra-{self.label}.sock"

    def report(self, device, health, **fields):
        identity = health_pb2.DeviceIdentifier(pool_name=NODE, device_name=device)
        entry = health_pb2.DeviceHealth(device=identity, health=health, **fields)
        self.health.put_nowait(health_pb2.NodeWatchResourcesResponse(devices=[entry]))

    async def NodePrepareResources(self, request, context):
        reply = self._messages.NodePrepareResourcesResponse()
        for claim in request.claims:
            for device in "ab":
                reply.claims[claim.uid].devices.add(
                    request_names=[device],
                    pool_name=NODE,
                    device_name=device,
                    cdi_device_ids=[f"{self.name}/x={claim.name}-{device}"],
                )
        return await self._answer("prepare", request, reply)

    async def NodeUnprepareResources(self, request, context):
        reply = self._messages.NodeUnprepareResourcesResponse()
        for claim in request.claims:
            reply.claims.get_or_create(claim.uid)
        return await self._answer("unprepare", request, reply)

    async def NodeWatchResources(self, request, context):
        while (message := await self.health.get()) is not None:
            yield message

    async def _answer(self, operation, request, reply):
        self.calls.append((operation, *(claim.name for claim in request.claims)))
        await self.gate.wait()
        self.tamper(reply)
        return reply
