"""The least that a node does for a resize: it copies a pod's new amounts to its status."""

import asyncio
import sys

from kubeletkit.internal.kube import Informer, connect, url
from kubeletkit.internal.model import Json, name
from kubeletkit.internal.tasks import Tasks


async def _write_statuses(kubeconfig: str) -> None:
    async with connect(kubeconfig) as client, Tasks() as tasks:

        def changed(_: Json | None, pod: Json | None) -> None:
            if pod and pod["status"].get("observedGeneration") != pod["metadata"]["generation"]:
                path = url("pods", "default", name(pod), "status")
                tasks.spawn(client.patch(path, {"status": _status(pod)}))

        await Informer(client, url("pods", "default"), changed).run()


def _status(pod: Json) -> Json:
    containers = [
        {
            "name": container["name"],
            "state": {"running": {}},
            "resources": container["resources"],
            "allocatedResources": container["resources"]["requests"],
        }
        for container in pod["spec"]["containers"]
    ]
    generation = pod["metadata"]["generation"]
    return {"phase": "Running", "observedGeneration": generation, "containerStatuses": containers}


if __name__ == "__main__":
    asyncio.run(_write_statuses(sys.argv[1]))
