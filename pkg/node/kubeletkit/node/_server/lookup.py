"""From a request's path to the runs of a container."""

from collections.abc import Callable

from aiohttp import web

from kubeletkit.internal.model import Json, all_containers, uid
from kubeletkit.runtime import Container, Runtime

FindPod = Callable[[str, str], Json | None]
"""By namespace and name."""


def find_runs(
    runtime: Runtime, find_pod: FindPod, request: web.Request
) -> tuple[Json, list[Container]]:
    """The pod, and the container's runs with the oldest first."""
    namespace, name, container = (request.match_info[k] for k in ("namespace", "pod", "container"))
    pod = find_pod(namespace, name)
    if pod is None:
        raise web.HTTPNotFound(text=f'pod "{name}" does not exist')
    if all(each["name"] != container for each in all_containers(pod)):
        raise web.HTTPNotFound(text=f'container "{container}" not found in pod "{name}"')
    return pod, runtime.list_containers(uid(pod), container)
