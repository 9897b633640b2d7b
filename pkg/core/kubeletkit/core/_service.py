"""What a plugin or driver needs to be a well-behaved process: logs, signals, probes, metrics."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from http import HTTPStatus
from typing import Literal, NamedTuple

from kubeletkit.core._errors import KubeletKitError, UsageError

_log = logging.getLogger("kubeletkit")

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_MAX_REQUEST = 16 * 1024
_REQUEST_TIMEOUT = 10.0


class Metric(NamedTuple):
    """One Prometheus metric, with a value for each set of labels."""

    name: str
    kind: Literal["gauge", "counter"]
    help: str
    samples: Sequence[tuple[Mapping[str, str], float]]


def run(service: AbstractAsyncContextManager[object]) -> None:
    """Keep `service` entered until the process is told to stop, then leave it and return.

    Logs go to stderr unless logging is already set up. A KubeletKitError is logged as one
    sentence and ends the process with status 1, or 2 for a UsageError. A second signal ends
    the process at once.
    """
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    try:
        asyncio.run(_hold(service))
    except KubeletKitError as error:
        _log.error("%s", error)
        raise SystemExit(2 if isinstance(error, UsageError) else 1) from None


async def _hold(service: AbstractAsyncContextManager[object]) -> None:
    loop = asyncio.get_running_loop()

    async def stay() -> None:
        async with service:
            await asyncio.Event().wait()

    def stop(received: signal.Signals) -> None:
        _log.info("stopping on %s", received.name)
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        task.cancel()

    # Cancelling, unlike a flag, also interrupts a start-up that is stuck.
    task = asyncio.create_task(stay())
    for number in _STOP_SIGNALS:
        loop.add_signal_handler(number, stop, number)
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()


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
) -> AsyncIterator[int]:
    """Serve /healthz and /metrics, and yield the port.

    /healthz answers 503 with the text of `problem()`, or 200 if that is None. /metrics has
    `metrics()` and whatever is in prometheus_client's default registry. Both are answered on
    the event loop, so a stuck loop fails its probe.
    """
    host, port = parse_address(address)
    connections: set[asyncio.Task[None]] = set()

    def page(path: bytes) -> tuple[HTTPStatus, bytes]:
        if path == b"/healthz":
            found = problem()
            status = HTTPStatus.SERVICE_UNAVAILABLE if found else HTTPStatus.OK
            return status, f"{found or 'ok'}\n".encode()
        if path == b"/metrics":
            return HTTPStatus.OK, _exposition(metrics())
        return HTTPStatus.NOT_FOUND, b"try /healthz or /metrics\n"

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(_answer(reader, writer, page))
        connections.add(task)
        task.add_done_callback(connections.discard)
        task.add_done_callback(lambda _: writer.close())

    try:
        server = await asyncio.start_server(accept, host, port, limit=_MAX_REQUEST)
    except (OSError, ValueError) as error:
        raise KubeletKitError(f"cannot listen on {address}: {error}") from error
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        server.close()
        for task in connections:
            task.cancel()
        await asyncio.gather(*connections, return_exceptions=True)


async def _answer(
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
    page: Callable[[bytes], tuple[HTTPStatus, bytes]],
) -> None:
    # Two fixed pages do not justify the memory of an HTTP library on every node.
    with contextlib.suppress(OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
        async with asyncio.timeout(_REQUEST_TIMEOUT):
            match (await reader.readuntil(b"\r\n\r\n")).split(maxsplit=2):
                case [b"GET", target, _]:
                    status, body = page(target.partition(b"?")[0])
                case _:
                    status, body = HTTPStatus.BAD_REQUEST, b"only GET is served\n"
            head = (
                f"HTTP/1.1 {status.value} {status.phrase}\r\n"
                "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
                f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
            )
            writer.write(head.encode() + body)
            await writer.drain()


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
