"""What a plugin or driver needs to be a well-behaved process: logs, signals, probes, metrics."""

import asyncio
import contextlib
import contextvars
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from http import HTTPStatus
from typing import Any, Literal, NamedTuple, TypeVar

from kubeletkit.core import KubeletKitError, UsageError
from kubeletkit.internal.tasks import watchdog
from kubeletkit.internal.tasks.executor import Executor, in_daemon_thread, settle
from kubeletkit.internal.tasks.program import log_to_stderr, on_stop_signal, stop_signals

_log = logging.getLogger("kubeletkit")

T = TypeVar("T")

_CLOSE_TIMEOUT = 5.0
_BLOCKED_TIMEOUT = 20.0
_MAX_REQUEST = 16 * 1024
_REQUEST_TIMEOUT = 10.0

contains_exits = contextvars.ContextVar("contains_exits", default=False)
"""Whether `run` goes on after a SystemExit in a task that is started from here."""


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
    the process at once, and nothing that is stuck holds it up for long. A SystemExit leaves
    `service` and is then raised, unless it comes from a task that `contains_exits` covers.
    """
    log_to_stderr()
    runner, status = asyncio.Runner(), 1
    runner.get_loop().set_default_executor(Executor())
    try:
        _hold(runner.get_loop(), service)
        status = 0
    except KubeletKitError as error:
        if isinstance(error.__cause__, SystemExit):  # From `lifespan`, with the author's status.
            raise error.__cause__ from None
        _log.error("%s", error)
        status = 2 if isinstance(error, UsageError) else 1
        raise SystemExit(status) from None
    finally:
        # Closing waits for tasks that ignore their cancellation, and for the executor's pool.
        reason = "a task or thread that a hook started is stuck"
        deadline = threading.Timer(_CLOSE_TIMEOUT, _exit, (status, reason, sys.exception()))
        deadline.start()
        try:
            runner.close()
        finally:
            deadline.cancel()


def _hold(loop: asyncio.AbstractEventLoop, service: AbstractAsyncContextManager[object]) -> None:
    async def stay() -> None:
        async with service:
            await asyncio.Event().wait()

    def stop(received: signal.Signals) -> None:
        _log.info("stopping on %s", received.name)
        task.cancel()

    # Unlike `stop`, this runs even while a hook blocks the loop.
    def signalled(*_: object) -> None:
        for number in stop_signals():
            signal.signal(number, signal.SIG_DFL)
        threading.Thread(target=exit_if_blocked, daemon=True).start()

    def exit_if_blocked() -> None:
        while not task.done():
            if not watchdog.ping(loop).wait(_BLOCKED_TIMEOUT):
                _exit(1, watchdog.blockage(loop))
            time.sleep(1)

    def start_task(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
        started = asyncio.Task(work, loop=loop, **options)
        if contains_exits.get():
            of_hooks.add(started)
            started.add_done_callback(of_hooks.discard)
        return started

    of_hooks: set[asyncio.Task[Any]] = set()
    asked: BaseException | None = None
    loop.set_task_factory(start_task)
    # Cancelling, unlike a flag, also interrupts a start-up that is stuck.
    task = loop.create_task(stay())
    on_stop_signal(loop, stop)
    for number in stop_signals():
        signal.signal(number, signalled)
    while not task.done():
        try:
            with contextlib.suppress(asyncio.CancelledError):
                loop.run_until_complete(task)
        except (SystemExit, KeyboardInterrupt) as error:
            # asyncio stops the loop when any task raises these, such as one that a hook started
            # with `gather`. Whoever awaits that task gets the error once the loop goes on.
            if any(t.done() and not t.cancelled() and t.exception() is error for t in of_hooks):
                _log.error("a hook's task raised %r, which does not stop the process", error)
            elif asked is None:
                asked = error
                task.cancel()
    if asked:
        raise asked
    if not task.cancelled():
        task.result()


def _exit(status: int, reason: str, error: BaseException | None = None) -> None:
    try:
        trace = None if isinstance(error, SystemExit) else error
        _log.error("exiting without waiting: %s", reason, exc_info=trace)
        sys.stdout.flush()
    finally:
        os._exit(status)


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
    `metrics()` and whatever is in prometheus_client's default registry. The server has a thread
    of its own, so that it can report a blocked event loop. The two functions are called on the
    loop, except that `metrics` is called from that thread while the loop is blocked.
    """
    host, port = parse_address(address)
    loop = asyncio.get_running_loop()
    listening: Future[int] = Future()
    stop: Future[None] = Future()

    async def ask(question: Callable[[], T], if_blocked: Callable[[], T]) -> T:
        answer: Future[T] = Future()
        loop.call_soon_threadsafe(settle, answer, question)
        try:
            return await asyncio.wait_for(asyncio.wrap_future(answer), watchdog.BLOCKED)
        except TimeoutError:
            return if_blocked()

    async def page(path: bytes) -> tuple[HTTPStatus, bytes]:
        if path == b"/healthz":
            found = await ask(problem, lambda: watchdog.blockage(loop))
            status = HTTPStatus.SERVICE_UNAVAILABLE if found else HTTPStatus.OK
            return status, f"{found or 'ok'}\n".encode(errors="backslashreplace")
        if path == b"/metrics":
            return HTTPStatus.OK, _exposition(await ask(lambda: [*metrics()], lambda: [*metrics()]))
        return HTTPStatus.NOT_FOUND, b"try /healthz or /metrics\n"

    async def serve() -> None:
        connections: set[asyncio.Task[None]] = set()

        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            task = asyncio.create_task(_answer(reader, writer, page))
            connections.add(task)
            task.add_done_callback(connections.discard)
            task.add_done_callback(lambda _: writer.close())

        try:
            server = await asyncio.start_server(accept, host, port, limit=_MAX_REQUEST)
        except (OSError, ValueError) as error:
            listening.set_exception(KubeletKitError(f"cannot listen on {address}: {error}"))
            return
        with contextlib.closing(server):
            listening.set_result(server.sockets[0].getsockname()[1])
            await asyncio.wrap_future(stop)

    listening.set_running_or_notify_cancel()
    stopped = in_daemon_thread(lambda: asyncio.run(serve()), Future[None]())
    try:
        yield await asyncio.wrap_future(listening)
    finally:
        stop.set_result(None)
        await asyncio.wrap_future(stopped)


async def _answer(
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
    page: Callable[[bytes], Awaitable[tuple[HTTPStatus, bytes]]],
) -> None:
    # Two fixed pages do not justify the memory of an HTTP library on every node.
    with contextlib.suppress(OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
        async with asyncio.timeout(_REQUEST_TIMEOUT):
            match (await reader.readuntil(b"\r\n\r\n")).split(maxsplit=2):
                case [b"GET", target, _]:
                    status, body = await page(target.partition(b"?")[0])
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
