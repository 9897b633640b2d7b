"""Probes and hooks over HTTP, TCP and gRPC, against servers on loopback."""

import asyncio
import contextlib
import socket
import ssl

import grpc
import pytest
from aiohttp import web

from .certificates import self_signed
from .harness import container, until
from .probing import is_ready, probe


@contextlib.asynccontextmanager
async def serving(tls=None):
    """Answers `/STATUS`, with the query as headers. Yields its port and the requests so far."""
    requests = []

    async def answer(request):
        requests.append(request)
        if request.path == "/hang":
            await asyncio.Event().wait()
        if request.path == "/loop":
            return web.Response(status=302, headers={"Location": "/loop"})
        return web.Response(status=int(request.path[1:]), headers=request.query, text="the body")

    # The pod is still being probed at the end, and the server would wait a minute for that.
    runner = web.ServerRunner(web.Server(answer, handler_cancellation=True), shutdown_timeout=0.01)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    try:
        yield runner.addresses[0][1], requests
    finally:
        await runner.cleanup()


@pytest.fixture
def closed_port():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield unheard.getsockname()[1]


async def ready(node, action, **fields):
    await node.run("p", container(readinessProbe=probe(action), **fields))
    await until(lambda: is_ready(node))


async def complaint(node, action, **fields):
    await node.run("p", container(readinessProbe=probe(action, **fields)))
    said = await node.event("p", "Unhealthy")
    assert not is_ready(node)
    return said.removeprefix("Readiness probe ")


async def test_a_request_goes_to_a_named_port_with_the_kubelets_headers(node):
    async with serving() as (port, requests):
        ports = [{"name": "web", "containerPort": port}]
        await ready(node, {"httpGet": {"port": "web", "path": "204?a=b"}}, ports=ports)
    assert requests[0].path_qs == "/204?a=b"
    assert dict(requests[0].headers) == {
        "Host": f"127.0.0.1:{port}",
        "User-Agent": "kube-probe/1.37",
        "Accept": "*/*",
        "Connection": "close",
    }


async def test_the_pods_headers_replace_or_remove_the_usual_ones(node):
    given = [("host", "a.test"), ("user-agent", "me"), ("Accept", ""), ("X-A", "1"), ("X-A", "2")]
    headers = [{"name": name, "value": value} for name, value in given]
    async with serving() as (port, requests):
        await ready(node, {"httpGet": {"port": port, "path": "/200", "httpHeaders": headers}})
    got = requests[0].headers
    assert (got["Host"], got["User-Agent"], got.getall("X-A")) == ("a.test", "me", ["1", "2"])
    assert "Accept" not in got


async def test_https_takes_any_certificate(node, tmp_path):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(self_signed(tmp_path / "pod.pem"))
    async with serving(tls) as (port, _):
        await ready(node, {"httpGet": {"port": port, "path": "/200", "scheme": "HTTPS"}})


@pytest.mark.parametrize(
    ("action", "ending"),
    [
        ({"path": "/400"}, "failed: HTTP probe failed with statuscode: 400"),
        ({"path": "/302?Location=/503"}, "failed: HTTP probe failed with statuscode: 503"),
        ({"path": "/loop"}, '/loop": stopped after 10 redirects'),
        ({"scheme": "HTTPS"}, '/": http: server gave HTTP response to HTTPS client'),
        ({"port": "web"}, "errored and resulted in unknown state: port web not found"),
    ],
)
async def test_a_failed_request_is_told_in_the_kubelets_words(node, action, ending):
    async with serving() as (port, _):
        assert (await complaint(node, {"httpGet": {"port": port} | action})).endswith(ending)


async def test_a_redirect_to_another_host_is_not_followed_and_passes_with_a_warning(node):
    async with serving() as (port, requests):
        path = f"/302?Location=http://localhost:{port}/500"
        await ready(node, {"httpGet": {"port": port, "path": path}})
        assert await node.event("p", "ProbeWarning") == (
            "Readiness probe warning: Probe terminated redirects, Response body: the body"
        )
    assert {request.path for request in requests} == {"/302"}


async def test_a_server_that_never_answers_fails_at_the_time_out(node):
    async with serving() as (port, _):
        action = {"httpGet": {"port": port, "path": "/hang"}}
        assert "context deadline exceeded" in await complaint(node, action, timeoutSeconds=0.05)


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("tcpSocket", "dial tcp {0}: connect: connection refused"),
        ("httpGet", 'Get "http://{0}/": dial tcp {0}: connect: connection refused'),
        ("grpc", 'timeout: failed to connect service "{0}" within 1m0s: context deadline exceeded'),
    ],
)
async def test_a_closed_port_fails(node, closed_port, kind, text):
    said = await complaint(node, {kind: {"port": closed_port}})
    assert said == "failed: " + text.format(f"127.0.0.1:{closed_port}")


async def test_an_open_port_passes(node):
    async with serving() as (port, _):
        await ready(node, {"tcpSocket": {"port": port}})


@contextlib.asynccontextmanager
async def health_server(replies):
    """`replies` maps the bytes of each request to those of its answer."""

    async def check(request, context):
        if request not in replies:
            await context.abort(grpc.StatusCode.NOT_FOUND, "unknown service")
        return replies[request]

    server = grpc.aio.server()
    methods = {"Check": grpc.unary_unary_rpc_method_handler(check)} if replies else {}
    handler = grpc.method_handlers_generic_handler("grpc.health.v1.Health", methods)
    server.add_generic_rpc_handlers([handler])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        yield port
    finally:
        await server.stop(None)


@pytest.mark.parametrize("attempt", range(10))  # Only now and then does it leave in mid-probe.
async def test_a_grpc_service_that_is_serving_passes_and_may_go_away(node, attempt):
    async with health_server({b"\x0a\x02db": b"\x08\x01"}) as port:
        await ready(node, {"grpc": {"port": port, "service": "db"}})


@pytest.mark.parametrize(
    ("replies", "text"),
    [
        ({b"": b"\x08\x02"}, 'service unhealthy (responded with "NOT_SERVING")'),
        ({b"other": b""}, "error: health rpc probe failed: rpc error: code = NotFound desc = unk"),
        ({}, "error: this server does not implement the grpc health protocol"),
    ],
)
async def test_any_other_grpc_answer_fails(node, replies, text):
    async with health_server(replies) as port:
        assert (await complaint(node, {"grpc": {"port": port}})).startswith(f"failed: {text}")


async def test_a_hook_takes_any_status_and_falls_back_to_http_without_its_credentials(node):
    async with serving() as (port, requests):
        headers = [{"name": "Authorization", "value": "secret"}]
        action = {"port": port, "path": "/500", "scheme": "HTTPS", "httpHeaders": headers}
        await node.run("p", container(lifecycle={"postStart": {"httpGet": action}}))
        await node.event("p", "LifecycleHTTPFallback")
    (request,) = requests
    assert request.headers["User-Agent"] == "kube-lifecycle/1.37"
    assert "Authorization" not in request.headers
