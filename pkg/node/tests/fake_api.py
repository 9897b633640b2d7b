"""An API server on loopback that stores any object in one namespace, and validates nothing."""

import asyncio
import contextlib
import itertools
import json
import re

from aiohttp import web

_PATH = re.compile(r"/(?:api|apis/[^/]+)/[^/]+(?:/namespaces/[^/]+)?/([^/]+)(?:/([^/]+))?")


def merged(old, patch):
    """A strategic merge patch, in which only conditions merge by key."""
    if not isinstance(patch, dict):
        return [e for e in patch if "$patch" not in e] if isinstance(patch, list) else patch
    new = dict(old or {})
    for key, value in patch.items():
        if value is None:
            new.pop(key, None)
        elif key == "conditions":
            by_type = {each["type"]: each for each in new.get(key, ())}
            changes = {each["type"]: None if "$patch" in each else each for each in value}
            new[key] = list(merged(by_type, changes).values())
        else:
            new[key] = merged(new.get(key), value)
    return new


class FakeApi:
    """`failing[method, resource]` is a status to answer with; `refused` lists who got one."""

    def __init__(self):
        self.minor = 37
        self.objects = {}
        self.history = []
        self.failing = {}
        self.refused = []
        self._changed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def serving(self, kubeconfig):
        runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True))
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

    def get(self, resource, name):
        return self.objects.get((resource, name))

    def all(self, resource):
        return [obj for (kind, _), obj in self.objects.items() if kind == resource]

    def versions(self, resource, name):
        """All that the object has been, oldest first."""
        objects = (obj for kind, _, obj in self.history if kind == resource)
        return [obj for obj in objects if obj["metadata"]["name"] == name]

    def put(self, resource, obj):
        serial = len(self.history) + 1
        name = obj["metadata"].get("name") or f"{obj['metadata']['generateName']}{serial}"
        metadata = {"name": name, "uid": f"uid-{serial}"} | obj["metadata"]
        change = "MODIFIED" if self.get(resource, name) else "ADDED"
        self.objects[resource, name] = self._record(resource, change, obj | {"metadata": metadata})
        return self.objects[resource, name]

    def patch(self, resource, name, patch):
        return self.put(resource, merged(self.get(resource, name), patch))

    def remove(self, resource, name):
        return self._record(resource, "DELETED", self.objects.pop((resource, name)))

    def _record(self, resource, change, obj):
        obj = merged(obj, {"metadata": {"resourceVersion": str(len(self.history) + 1)}})
        self.history.append((resource, change, obj))
        self._changed.set()
        return obj

    async def _handle(self, request):
        if request.path == "/version":
            return web.json_response({"minor": str(self.minor), "gitVersion": f"v1.{self.minor}.0"})
        resource, name = _PATH.match(request.path).groups()
        body = await request.json() if request.can_read_body else {}
        if status := self.failing.get((request.method, resource)):
            self.refused.append((request.method, resource))
            return _error(status, "told to fail")
        if "watch" in request.query:
            return await self._watch(request, resource)
        if request.method in ("POST", "PUT") or "apply" in request.content_type:
            return web.json_response(self.put(resource, body))
        if name is None:
            items = [obj for obj in self.all(resource) if _selects(request, obj)]
            metadata = {"resourceVersion": str(len(self.history))}
            return web.json_response({"metadata": metadata, "items": items})
        return self._serve_one(request.method, resource, name, body)

    def _serve_one(self, method, resource, name, body):
        if not (obj := self.get(resource, name)):
            return _error(404, f'{resource} "{name}" not found')
        expected = body.get("preconditions") or body.get("metadata") or {}
        if any(obj["metadata"].get(key) != value for key, value in expected.items()):
            return _error(409, "the object has been modified")
        if method == "PATCH":
            obj = self.patch(resource, name, body)
        elif method == "DELETE":
            obj = self.remove(resource, name)
        return web.json_response(obj)

    async def _watch(self, request, resource):
        response = web.StreamResponse()
        await response.prepare(request)
        for position in itertools.count(int(request.query["resourceVersion"])):
            while position >= len(self.history):
                self._changed.clear()
                await self._changed.wait()
            kind, change, obj = self.history[position]
            if kind == resource and _selects(request, obj):
                await response.write(json.dumps({"type": change, "object": obj}).encode() + b"\n")
        return response


def _selects(request, obj):
    terms = re.findall(r"(\w+)\.(\w+)=([^,]*)", request.query.get("fieldSelector", ""))
    return all(obj[section].get(key) == value for section, key, value in terms)


def _error(status, message):
    return web.json_response({"kind": "Status", "message": message}, status=status)
