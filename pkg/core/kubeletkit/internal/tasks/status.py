"""A process's /healthz and /metrics."""

import asyncio
import contextlib
import json
import socket
import threading
from collections.abc import (
    AsyncIterator,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from concurrent.futures import Future
from http import HTTPStatus
from typing import Literal, NamedTuple, TypeVar

from kubeletkit.core import KubeletKitError, UsageError
from kubeletkit.internal.tasks import watchdog
from kubeletkit.internal.tasks.executor import settle

T = TypeVar("T")


class Metric(NamedTuple):
    """One Prometheus metric, with a value for each set of labels."""

    name: str
    kind: Literal["gauge", "counter"]
    help: str
    samples: Sequence[tuple[Mapping[str, str], float]]


def merged(metrics: Iterable[Metric]) -> list[Metric]:
    """Each metric once, with the samples of all that have its name."""
    by_name: dict[str, Metric] = {}
    for metric in metrics:
        earlier = by_name[metric.name].samples if metric.name in by_name else ()
        by_name[metric.name] = metric._replace(samples=[*earlier, *metric.samples])
    return list(by_name.values())


def parse_address(address: str | int) -> tuple[str | None, int]:
    """Split `PORT`, `:PORT`, `HOST:PORT` or `[V6]:PORT`. No host means every interface."""
    host, _, port = str(address).rpartition(":")
    if not (port.isascii() and port.isdigit() and len(port) <= 5 and int(port) <= 65535):
        raise UsageError(f"{address!r} is not an address to listen on: write PORT or HOST:PORT")
    return host.strip("[]") or None, int(port)


@contextlib.asynccontextmanager
async def serve_status(
    address: str | int,
    problem: Callable[[], str | None],
    metrics: Callable[[], Iterable[Metric]],
    documents: Mapping[str, Callable[[], Coroutine[None, None, object]]] | None = None,
) -> AsyncIterator[int]:
    """Serve /healthz, /metrics and the JSON `documents` by their paths, and yield the port.

    /healthz answers 503 with the text of `problem()`, or 200 if that is None. /metrics has
    `metrics()` and whatever is in prometheus_client's default registry. The server has threads
    of its own, so that it can report a blocked event loop. The two functions are called on the
    loop, except that `metrics` is called from such a thread while the loop is blocked.
    """
    host, port = parse_address(address)
    loop = asyncio.get_running_loop()

    def ask(question: Callable[[], T], if_blocked: Callable[[], T]) -> T:
        answer: Future[T] = Future()
        loop.call_soon_threadsafe(settle, answer, question)
        try:
            return answer.result(watchdog.BLOCKED)
        except TimeoutError:
            answer.cancel()
            return if_blocked()

    def page(path: str) -> tuple[HTTPStatus, bytes]:
        if path == "/healthz":
            found = ask(problem, lambda: watchdog.blockage(loop))
            status = HTTPStatus.SERVICE_UNAVAILABLE if found else HTTPStatus.OK
            return status, f"{found or 'ok'}\n".encode(errors="backslashreplace")
        if path == "/metrics":
            return HTTPStatus.OK, _exposition(ask(lambda: [*metrics()], lambda: [*metrics()]))
        if documents and path in documents:
            document = asyncio.run_coroutine_threadsafe(documents[path](), loop).result()
            return HTTPStatus.OK, json.dumps(document).encode()
        return HTTPStatus.NOT_FOUND, b"try /healthz or /metrics\n"

    with contextlib.ExitStack() as stack:
        try:
            # asyncio binds every address of a host, IPv6 included. http.server would bind one.
            bound = await loop.create_server(asyncio.Protocol, host, port, start_serving=False)
            with contextlib.closing(bound):
                ports = [stack.enter_context(_serve(each.dup(), page)) for each in bound.sockets]
        except (OSError, ValueError) as error:
            raise KubeletKitError(f"cannot listen on {address}: {error}") from None
        yield ports[0]


@contextlib.contextmanager
def _serve(
    listener: socket.socket, page: Callable[[str], tuple[HTTPStatus, bytes]]
) -> Iterator[int]:
    from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

    class Handler(BaseHTTPRequestHandler):
        protocol_version = default_request_version = "HTTP/1.1"
        timeout = 10.0

        def do_GET(self) -> None:
            status, body = page(self.path.partition("?")[0])
            self.send_response(status)
            self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Connection", "close")
            self.end_headers()
            self.wfile.write(body)

        def handle(self) -> None:
            with contextlib.suppress(ConnectionError):  # A probe that gave up.
                super().handle()

        def log_message(self, *_: object, **__: object) -> None:
            """Probes would fill the log."""

    with ThreadingHTTPServer(("", 0), Handler, bind_and_activate=False) as server:
        server.socket.close()
        server.socket = listener
        listener.listen()
        threading.Thread(target=server.serve_forever, args=(None,), daemon=True).start()
        try:
            yield listener.getsockname()[1]
        finally:
            listener.shutdown(socket.SHUT_RDWR)  # This wakes the thread, which need not poll.
            server.shutdown()


def _exposition(metrics: Iterable[Metric]) -> bytes:
    from prometheus_client import REGISTRY, generate_latest
    from prometheus_client.core import Metric as Family
    from prometheus_client.registry import Collector

    class Ours(Collector):
        def collect(self) -> Iterable[Family]:
            for name, kind, text, samples in metrics:
                stem = name.removesuffix("_total") if kind == "counter" else name
                family = Family(stem, text, kind)
                for labels, value in samples:
                    family.add_sample(name, dict(labels), value)
                yield family

    return generate_latest(Ours()) + generate_latest(REGISTRY)
