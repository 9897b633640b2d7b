"""`kubectl logs`."""

import asyncio
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

from aiohttp import web
from asyncinotify import Inotify, Mask

from kubeletkit.core import UsageError
from kubeletkit.internal.model import Json, name
from kubeletkit.internal.tasks import Signal, Tasks
from kubeletkit.runtime import Container, Runtime
from kubeletkit.runtime.logs import LogReader

_LONGEST_AGO = 10**10
_STATUSES = ("initContainerStatuses", "containerStatuses", "ephemeralContainerStatuses")


@dataclass(frozen=True, slots=True)
class Options:
    follow: bool
    previous: bool
    timestamps: bool
    tail: int | None
    since: datetime | None
    limit: int

    @classmethod
    def parse(cls, query: Mapping[str, str], now: datetime) -> Self:
        def count(key: str) -> int | None:
            if key in query and not (query[key].isdecimal() and len(query[key]) < 20):
                raise UsageError(f"{key} must be a whole number, not {query[key][:40]!r}")
            return int(query[key]) if key in query else None

        if query.get("stream", "All") != "All":
            raise UsageError("the built-in node cannot give one stream of a log alone")
        since = None
        if (seconds := count("sinceSeconds")) is not None:
            since = now - timedelta(seconds=min(seconds, _LONGEST_AGO))
        elif "sinceTime" in query:
            try:
                since = datetime.fromisoformat(query["sinceTime"]).astimezone(UTC)
            except (ValueError, OverflowError):
                raise UsageError("sinceTime must be an RFC 3339 time") from None
        follow, previous, timestamps = (
            query.get(key) in ("true", "1") for key in ("follow", "previous", "timestamps")
        )
        limit = count("limitBytes") or sys.maxsize
        return cls(follow, previous, timestamps, count("tailLines"), since, limit)


def choose_run(pod: Json, container: str, runs: Sequence[Container], previous: bool) -> Container:
    """The run that the pod's status calls the current one, or the last."""
    status = pod.get("status") or {}
    statuses = [each for key in _STATUSES for each in status.get(key, ())]
    waiting = next((s["state"].get("waiting") for s in statuses if s["name"] == container), None)
    subject = f'container "{container}" in pod "{name(pod)}"'
    # While a container waits to restart, the run that has just ended is the previous one.
    if previous and not (runs and waiting and not runs[-1].running):
        runs = runs[:-1]
    if runs:
        return runs[-1]
    if previous:
        raise UsageError(f"previous terminated {subject} not found")
    reason = (waiting or {}).get("reason", "ContainerCreating")
    raise UsageError(f"{subject} is waiting to start: {reason}")


async def serve_logs(
    runtime: Runtime, pod: Json, spec: Json, runs: Sequence[Container], request: web.Request
) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/plain"})
    with ExitStack() as stack:
        try:
            options = Options.parse(request.query, datetime.now(UTC))
            run = choose_run(pod, spec["name"], runs, options.previous)
            path = Path(run.log_path)
            reader = stack.enter_context(
                LogReader(
                    path, tail=options.tail, since=options.since, timestamps=options.timestamps
                )
            )
            changes = None
            if options.follow and run.running:
                changes = stack.enter_context(Inotify())
                changes.add_watch(path.parent, Mask.MODIFY | Mask.MOVED_TO)
        except UsageError as error:
            raise web.HTTPBadRequest(text=str(error)) from error
        except OSError as error:
            text = f"unable to retrieve container logs for {run.id}: {error}"
            raise web.HTTPInternalServerError(text=text) from error
        grown, complete = Signal(), asyncio.Event()

        async def watch_file(events: Inotify) -> None:
            async for _ in events:
                grown.set()

        async def watch_run() -> None:
            await runtime.wait_container(run)
            complete.set()
            grown.set()

        async with Tasks() as tasks:
            if changes:
                tasks.spawn(watch_file(changes))
                tasks.spawn(watch_run())
            else:
                complete.set()
            with suppress(ConnectionError):
                await response.prepare(request)
                await _copy(reader, response, options.limit, grown, complete)
    return response


async def _copy(
    reader: LogReader,
    response: web.StreamResponse,
    limit: int,
    grown: Signal,
    complete: asyncio.Event,
) -> None:
    while limit > 0:
        chunk = reader.read()
        if chunk is None:
            if complete.is_set():
                return
            await grown.wait()
            continue
        if chunk:
            await response.write(chunk[:limit])
            limit -= len(chunk)
        await asyncio.sleep(0)  # A long log must not hold up the node.
