"""`/pods` and `/metrics`."""

from collections.abc import Callable, Iterable, Sequence

from aiohttp import web

from kubeletkit.internal.metrics import Family, exposition
from kubeletkit.internal.model import Json


def report_routes(
    pods: Callable[[], Iterable[Json]], metrics: Sequence[Family]
) -> list[web.RouteDef]:
    async def list_pods(_request: web.Request) -> web.Response:
        items = [
            {key: pod.get(key, {}) for key in ("metadata", "spec", "status")} for pod in pods()
        ]
        return web.json_response(
            {"kind": "PodList", "apiVersion": "v1", "metadata": {}, "items": items}
        )

    async def scrape(_request: web.Request) -> web.Response:
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=exposition(metrics).encode(), headers=headers)

    return [web.get("/pods", list_pods), web.get("/pods/", list_pods), web.get("/metrics", scrape)]
