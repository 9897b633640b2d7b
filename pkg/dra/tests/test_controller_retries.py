"""The claim controller against an API server that is in trouble."""

import asyncio

from kubeletkit.dra.controller import Gates
from kubeletkit.dra.controller._controller import _Controller
from kubeletkit.dra.controller._world import Kind
from kubeletkit.internal.kube import ApiError
from kubeletkit.internal.tasks import Backoff, Tasks

from .fakes import pod, until


async def test_news_of_a_pod_does_not_cut_short_the_wait_that_the_server_asked_for(monkeypatch):
    steps = []
    owner = pod(resourceClaims=[{"name": "c", "resourceClaimTemplateName": "t"}])
    owner["metadata"]["resourceVersion"] = "1"
    template = {"metadata": owner["metadata"] | {"name": "t", "uid": "t"}, "spec": {"spec": {}}}

    class Client:
        async def create(self, path, body):
            steps.append("create")
            controller.changed(Kind.POD, owner, owner | {"status": {"phase": "Pending"}})
            raise ApiError(429, "busy", retry_after=77)

    async def sleep(self, at_least=0):
        steps.append(at_least)
        await asyncio.sleep(0)

    monkeypatch.setattr(Backoff, "sleep", sleep)
    async with Tasks() as tasks:
        controller = _Controller(Client(), Gates(False, False, True), tasks)
        controller.changed(Kind.TEMPLATE, None, template)
        controller.changed(Kind.POD, None, owner)
        controller.synced.set()
        await until(lambda: len(steps) >= 4)
    assert steps[:4] == ["create", 77, "create", 77]
