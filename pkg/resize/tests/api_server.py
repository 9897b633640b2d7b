"""An API server that keeps pods, with a node that grants each resize unless it is told not to."""

import asyncio
import contextlib
import json

from aiohttp import web
from aiohttp.test_utils import RawTestServer

from kubeletkit.resize import resized

from .fakes import condition, container, pod, reported


async def until(check):
    async with asyncio.timeout(60):
        while not check():
            await asyncio.sleep(0.001)


def refusal(status, message="no"):
    return web.json_response({"message": message, "details": {"name": "p"}}, status=status)


class ApiServer:
    def __init__(self):
        self.pods, self.others = {}, {}
        self.requests, self.patched = [], []
        self.node = lambda now: "done"
        """Says "done", the reason of a pending resize, or None to stay silent."""
        self.before_patch = lambda name: None
        """May change the pod first, or return a response in the server's place."""
        self.after_patch = lambda name: None
        self.down = None
        self._history, self._changed = [], asyncio.Event()

    @contextlib.asynccontextmanager
    async def serving(self, kubeconfig):
        async with RawTestServer(self._handle) as server:
            config = {
                "current-context": "x",
                "contexts": [{"name": "x", "context": {"cluster": "x", "user": "x"}}],
                "clusters": [{"name": "x", "cluster": {"server": str(server.make_url(""))}}],
                "users": [{"name": "x", "user": {}}],
            }
            self.kubeconfig = kubeconfig
            kubeconfig.write_text(json.dumps(config))
            yield self

    def add(self, *names, **metadata):
        for name in names:
            new = reported(pod(container(cpu="10m", memory="1Mi"), name=name))
            self.put(new, **{"labels": {"app": "web"}} | metadata)
        return [self.pods[name] for name in names]

    def put(self, new, **metadata):
        metadata["resourceVersion"] = str(len(self._history) + 1)
        new = new | {"metadata": new["metadata"] | metadata}
        self._history.append((self.pods.get(name := new["metadata"]["name"]), new))
        self.pods[name] = new
        self._changed.set()
        return new

    def resize(self, name, **amounts):
        """As someone else would."""
        self._store(resized(self.pods[name], **amounts))

    def grant(self, name):
        self.put(reported(self.pods[name]))

    def fail(self, status):
        self.down = status
        self._changed.set()

    def limits(self, name):
        return self.pods[name]["spec"]["containers"][0]["resources"]["limits"]

    def _store(self, new):
        return self.put(new, generation=new["metadata"]["generation"] + 1)

    async def _handle(self, request):
        verb = "WATCH" if "watch" in request.query else request.method
        self.requests.append((verb, request.path, request.query.get("labelSelector")))
        name = request.path.partition("/pods/")[2].removesuffix("/resize")
        if self.down:
            return refusal(self.down)
        if request.path in self.others:
            return web.json_response(self.others[request.path])
        if verb == "PATCH":
            return self._patch(name, await request.json(), "dryRun" in request.query)
        if verb == "WATCH":
            return await self._watch(request)
        if not request.path.endswith("/pods"):
            return web.json_response(self.pods[name]) if name in self.pods else refusal(404)
        items = [each for each in self.pods.values() if _selected(request, each)]
        version = {"resourceVersion": str(len(self._history))}
        return web.json_response({"metadata": version, "items": items})

    def _patch(self, name, patch, dry_run):
        if (instead := self.before_patch(name)) is not None:
            return instead
        if (old := self.pods.get(name)) is None:
            return refusal(404)
        if any(old["metadata"][key] != value for key, value in patch["metadata"].items()):
            return refusal(409)
        new = json.loads(json.dumps(old))
        for entry in patch["spec"].get("containers", ()):
            for side, amounts in entry["resources"].items():
                new["spec"]["containers"][0]["resources"][side].update(amounts)
        if dry_run:
            return web.json_response(new)
        self.patched.append(name)
        new = self._store(new)
        if (answer := self.node(new)) == "done":
            self.grant(name)
        elif answer:
            pending = condition("Pending", answer, new["metadata"]["generation"])
            self.put(reported(new, old, pending))
        instead = self.after_patch(name)
        return web.json_response(new) if instead is None else instead

    async def _watch(self, request):
        response, seen = web.StreamResponse(), int(request.query["resourceVersion"])
        await response.prepare(request)
        while not self.down:
            if seen == len(self._history):
                self._changed.clear()
                await self._changed.wait()
                continue
            (old, new), seen = self._history[seen], seen + 1
            if _selected(request, new) or (old and _selected(request, old)):
                kind = "MODIFIED" if _selected(request, new) else "DELETED"
                await response.write(json.dumps({"type": kind, "object": new}).encode() + b"\n")
        return response


def _selected(request, pod):
    """It knows only the selectors of the form key=value."""
    terms = (term.split("=") for term in request.query.get("labelSelector", "").split(","))
    return all(pod["metadata"]["labels"].get(t[0]) == t[1] for t in terms if len(t) == 2)
