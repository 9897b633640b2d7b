"""`/allocatedPods` on the kubelet's HTTPS port."""

from collections.abc import Callable, Iterable

from aiohttp import web

from kubeletkit.internal.model import Json, name, namespace, uid


def allocated_pods_routes(allocated_pods: Callable[[], Iterable[Json]]) -> list[web.RouteDef]:
    """Returns the routes to add when the gate `KubeletAllocatedPodsEndpoint` is on."""

    async def list_pods(request: web.Request) -> web.Response:
        items = [_without_status(pod) for pod in allocated_pods()]
        return web.json_response(
            {"kind": "PodList", "apiVersion": "v1", "metadata": {}, "items": items}
        )

    async def get_pod(request: web.Request) -> web.Response:
        asked = request.match_info
        if not asked["namespace"] or not asked["name"]:
            raise web.HTTPBadRequest(text="podNamespace and podID are required")
        for pod in allocated_pods():
            identity = {"namespace": namespace(pod), "name": name(pod), "uid": uid(pod)}
            if all(identity[key] == value for key, value in asked.items()):
                return web.json_response({"kind": "Pod", "apiVersion": "v1"} | _without_status(pod))
        raise web.HTTPNotFound(text="pod not found")

    one = "/allocatedPods/{namespace:[^/]*}/{name:[^/]*}"
    return [
        web.get("/allocatedPods", list_pods),
        web.get("/allocatedPods/", list_pods),
        web.get(one, get_pod),
        web.get(one + "/{uid}", get_pod),
    ]


def _without_status(pod: Json) -> Json:
    return {"metadata": pod["metadata"], "spec": pod["spec"], "status": {}}
