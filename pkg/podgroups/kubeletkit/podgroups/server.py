"""The layer's HTTPS server, which answers the API server and nobody else.

The API server has authenticated and authorized a request by the time it passes it on, and the
layer acts on it as an administrator. So who may connect is the whole of its security.
"""

import contextlib
import ssl
from collections.abc import AsyncIterator, Iterable
from http import HTTPStatus
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from kubeletkit.core import UsageError
from kubeletkit.internal.kube import ApiError

_CALLER = (("commonName", "front-proxy-client"),)
_MAX_BODY = 8 << 20  # A review holds two objects, and the API server takes 3 MiB for each.


@contextlib.asynccontextmanager
async def serve(pki: Path, port: int, routes: Iterable[web.RouteDef]) -> AsyncIterator[int]:
    """Serves on loopback, and yields the port."""
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pki / "extension.crt", pki / "extension.key")
    tls.load_verify_locations(pki / "front-proxy-ca.crt")
    tls.verify_mode = ssl.CERT_REQUIRED
    app = web.Application(middlewares=[_guard], client_max_size=_MAX_BODY)
    app.add_routes(routes)
    # A watch ends only when its handler is cancelled.
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.05)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", port, ssl_context=tls).start()
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


@web.middleware
async def _guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    if _CALLER not in (request.get_extra_info("peercert") or {}).get("subject", ()):
        return _failure(401, "only the API server may call this server")
    try:
        return await handler(request)
    except UsageError as error:
        return _failure(400, str(error))
    except ApiError as error:
        return _failure(error.status or 503, error.message)
    except web.HTTPClientError as error:
        return _failure(error.status, error.text or error.reason)


def _failure(code: int, message: str) -> web.Response:
    reason = HTTPStatus(code).phrase.replace(" ", "")
    status = {"apiVersion": "v1", "kind": "Status", "metadata": {}, "status": "Failure"}
    return web.json_response(
        {**status, "code": code, "reason": reason, "message": message}, status=code
    )
