"""The node's HTTPS port. Callers need a certificate from the client CA."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from kubeletkit.core import KubeletKitError, UsageError
from kubeletkit.internal.model import Json, all_containers, uid
from kubeletkit.node._server.logs import serve_logs
from kubeletkit.node._server.port_forward import serve_port_forward
from kubeletkit.node._server.remote_command import serve_attach, serve_exec
from kubeletkit.node.config import KubeletConfig
from kubeletkit.runtime import Runtime

_CONTAINER = "{namespace}/{pod}/{container}"
_MAX_URL_BYTES = 1 << 20  # As on a kubelet. The URL of an exec holds its whole command.
_KUBELET_ONLY = "runningpods|stats|metrics/[a-z]+|logs|run|checkpoint|flagz|statusz"


@asynccontextmanager
async def serve(
    config: KubeletConfig,
    runtime: Runtime,
    find_pod: Callable[[str, str], Json | None],
    routes: Iterable[web.AbstractRouteDef] = (),
) -> AsyncIterator[int]:
    """Serve logs, streams, the node's own endpoints and `routes`. Yields the port."""

    def pod_of(request: web.Request) -> Json:
        name = request.match_info["pod"]
        if (pod := find_pod(request.match_info["namespace"], name)) is None:
            raise web.HTTPNotFound(text=f'pod "{name}" does not exist')
        return pod

    async def port_forward(request: web.Request) -> web.StreamResponse:
        return await serve_port_forward(runtime, pod_of(request), request)

    async def with_container(
        handler: Callable[..., Awaitable[web.StreamResponse]], request: web.Request
    ) -> web.StreamResponse:
        pod, name = pod_of(request), request.match_info["container"]
        known = [*all_containers(pod), *(pod["spec"].get("ephemeralContainers") or ())]
        if (spec := next((each for each in known if each["name"] == name), None)) is None:
            where = request.match_info["pod"]
            raise web.HTTPNotFound(text=f'container "{name}" not found in pod "{where}"')
        return await handler(runtime, pod, spec, runtime.list_containers(uid(pod), name), request)

    tls = _tls(config)
    app = web.Application(middlewares=[_guard])
    app.add_routes(
        [
            web.get("/healthz", _healthz),
            web.get("/configz", partial(_configz, config)),
            web.get("/debug/tasks", _tasks),
            web.get(f"/containerLogs/{_CONTAINER}", partial(with_container, serve_logs)),
            web.route("*", f"/exec/{_CONTAINER}", partial(with_container, serve_exec)),
            web.route("*", f"/attach/{_CONTAINER}", partial(with_container, serve_attach)),
            web.route("*", "/portForward/{namespace}/{pod}", port_forward),
            *routes,
            web.route("*", f"/{{route:{_KUBELET_ONLY}}}{{rest:(/.*)?}}", _not_implemented),
        ]
    )
    # A followed log or a shell never ends by itself, so shutting down does not wait for them.
    runner = web.AppRunner(
        app,
        access_log=None,
        handler_cancellation=True,
        shutdown_timeout=0.05,
        max_line_size=_MAX_URL_BYTES,
    )
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, config.address, config.port, ssl_context=tls).start()
        except OSError as error:
            where = f"{config.address}:{config.port}"
            raise KubeletKitError(f"cannot listen on {where}: {error.strerror}") from error
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


def _tls(config: KubeletConfig) -> ssl.SSLContext:
    if not (config.tls_cert_file and config.tls_private_key_file and config.client_ca_file):
        raise UsageError(
            "the node's port needs tlsCertFile, tlsPrivateKeyFile and "
            "authentication.x509.clientCAFile in the configuration"
        )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # Optional, so that a caller with none reads "Unauthorized" and not a handshake failure.
    tls.verify_mode = ssl.CERT_OPTIONAL
    try:
        tls.load_cert_chain(config.tls_cert_file, config.tls_private_key_file)
        tls.load_verify_locations(config.client_ca_file)
    except OSError as error:
        files = f"{config.tls_cert_file}, {config.tls_private_key_file}, {config.client_ca_file}"
        raise UsageError(f"cannot use the TLS files {files}: {error}") from error
    return tls


@web.middleware
async def _guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    if not request.get_extra_info("peercert"):
        raise web.HTTPUnauthorized(text="Unauthorized\n")
    if request.match_info.http_exception is not None:
        raise web.HTTPNotFound(text="404 page not found\n")
    return await handler(request)


async def _healthz(_request: web.Request) -> web.Response:
    return web.Response(text="ok")


async def _configz(config: KubeletConfig, _request: web.Request) -> web.Response:
    """The settings that decide what a pod gets, under the kubelet's names."""
    settings = {
        "cpuManagerPolicy": config.cpu_manager_policy,
        "memoryManagerPolicy": config.memory_manager_policy,
        "topologyManagerPolicy": config.topology_manager_policy,
        "topologyManagerScope": config.topology_manager_scope,
        "maxPods": config.max_pods,
        "featureGates": dict(config.feature_gates),
    }
    return web.json_response({"kubeletconfig": settings})


async def _tasks(_request: web.Request) -> web.Response:
    """What the node is doing, as a kubelet's goroutine dump shows."""
    names = (getattr(task.get_coro(), "__qualname__", "?") for task in asyncio.all_tasks())
    return web.Response(text="".join(f"{name}\n" for name in sorted(names)))


async def _not_implemented(request: web.Request) -> web.Response:
    """The reason is in a Status, since kubectl prints no other text of a 404."""
    why = f"the built-in node has no /{request.match_info['route']}: use --node kubelet"
    status = {"apiVersion": "v1", "kind": "Status", "status": "Failure", "reason": "NotFound"}
    return web.json_response(status | {"code": 404, "message": why}, status=404)
