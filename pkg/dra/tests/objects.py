"""A collection of the fake API server, with versions, preconditions and watches."""

import asyncio
import itertools
import json

from aiohttp import web


def failure(status, message):
    return web.json_response({"message": message}, status=status)


class Collection:
    def __init__(self, resource):
        self.by_name = {}
        self._resource = resource
        self._history = []
        self._watchers = set()

    def add_to(self, app, prefix):
        path = f"{prefix}/{self._resource}"
        app.router.add_get(path, self.list)
        app.router.add_post(path, self._create)
        app.router.add_route("*", path + "/{name}", self._one)

    def put(self, obj):
        obj["metadata"].setdefault("uid", f"uid-{len(self._history)}")
        self.by_name[obj["metadata"]["name"]] = obj
        return self._note("MODIFIED", obj)

    def remove(self, name):
        return self._note("DELETED", self.by_name.pop(name))

    def _note(self, change, obj):
        obj["metadata"]["resourceVersion"] = str(len(self._history) + 1)
        self._history.append(json.dumps({"type": change, "object": obj}))
        for watcher in self._watchers:
            watcher.set()
        return obj

    async def list(self, request):
        def selected(obj):
            name, metadata = request.query.get("fieldSelector"), obj["metadata"]
            labels = [f"{key}={value}" for key, value in metadata.get("labels", {}).items()]
            return name in (None, f"metadata.name={metadata['name']}") and (
                request.query.get("labelSelector") in (None, *labels)
            )

        if "watch" not in request.query:
            items = list(filter(selected, self.by_name.values()))
            metadata = {"resourceVersion": str(len(self._history))}
            return web.json_response({"metadata": metadata, "items": items})
        response = web.StreamResponse()
        await response.prepare(request)
        self._watchers.add(changed := asyncio.Event())
        for position in itertools.count(int(request.query["resourceVersion"])):
            while position >= len(self._history):
                changed.clear()
                await changed.wait()
            if selected(json.loads(event := self._history[position])["object"]):
                await response.write(event.encode() + b"\n")
        return response

    async def _create(self, request):
        body = await request.json()
        if body["metadata"]["name"] in self.by_name:
            return failure(409, "already exists")
        return web.json_response(self.put(body))

    async def _one(self, request):
        name, body = request.match_info["name"], json.loads(await request.read() or "{}")
        if (stored := self.by_name.get(name)) is None:
            return failure(404, f'{self._resource} "{name}" not found')
        if request.method == "GET":
            return web.json_response(stored)
        expected = body.get("metadata") or body["preconditions"]
        if expected["resourceVersion"] != stored["metadata"]["resourceVersion"]:
            return failure(409, "the object has been modified")
        if request.method == "DELETE":
            return web.json_response(self.remove(name))
        body["metadata"]["uid"] = stored["metadata"]["uid"]
        return web.json_response(self.put(body))
