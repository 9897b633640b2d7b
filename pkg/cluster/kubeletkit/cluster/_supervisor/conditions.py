"""Finds out whether a condition holds.

These poll: a process that is starting announces nothing. Requests go through `http.client` in a
thread, since importing aiohttp would take a tenth of a cluster's whole start.
"""

import asyncio
import contextlib
import functools
import http.client
import json
import ssl
import time
from collections.abc import Iterable
from pathlib import Path

from kubeletkit.cluster._components.component import Answers, Condition, Exists, Listens, Withdrawn
from kubeletkit.cluster.record import Setup

_FIRST_INTERVAL = 0.005
_LONGEST_INTERVAL = 0.04
_REQUEST_TIMEOUT = 10.0


class _Api:
    """Keeps its connection between requests, since a handshake costs more than most answers."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._idle: http.client.HTTPSConnection | None = None
        self._closed = False

    async def request(
        self, path: str, method: str = "GET", body: object = None
    ) -> tuple[int, bytes]:
        # A thread may outlast its caller, so it has the connection to itself.
        connection, self._idle = self._idle or self._connect(), None
        return await asyncio.to_thread(self._request, connection, path, method, body)

    def close(self) -> None:
        self._closed = True
        if self._idle:
            self._idle.close()

    def _connect(self) -> http.client.HTTPSConnection:
        port, context = self._setup.ports["apiserver"], tls(self._setup.folder.pki)
        return http.client.HTTPSConnection(
            "127.0.0.1", port, timeout=_REQUEST_TIMEOUT, context=context
        )

    def _request(
        self, connection: http.client.HTTPSConnection, path: str, method: str, body: object
    ) -> tuple[int, bytes]:
        kind = "application/json-patch+json" if method == "PATCH" else "application/json"
        data = json.dumps(body) if body else None
        try:
            connection.request(method, path, data, {"Content-Type": kind})
            with connection.getresponse() as response:
                answer = response.status, response.read()
            self._idle = connection
            return answer
        finally:
            if self._closed or self._idle is not connection:
                connection.close()


async def until(setup: Setup, conditions: Iterable[Condition]) -> None:
    """Waits for each in turn."""
    with contextlib.closing(_Api(setup)) as api:
        for condition in conditions:
            interval, started = _FIRST_INTERVAL, time.monotonic()
            while not await _holds(api, condition):
                await asyncio.sleep(interval)
                # On a slow machine, so many requests would starve what is waited for.
                longest = max(_LONGEST_INTERVAL, (time.monotonic() - started) / 25)
                interval = min(interval * 1.5, longest)


async def holds(setup: Setup, condition: Condition) -> bool:
    with contextlib.closing(_Api(setup)) as api:
        return await _holds(api, condition)


async def _holds(api: _Api, condition: Condition) -> bool:
    try:
        async with asyncio.timeout(_REQUEST_TIMEOUT):
            return await _check(api, condition)
    except (OSError, ValueError, http.client.HTTPException):
        return False


def describe(condition: Condition) -> str:
    match condition:
        case Listens(address):
            return f"a listener on {address}"
        case Answers(path, None):
            return f"an answer from {path}"
        case Answers(path, kind):
            return f"{path} to be {kind}"
        case Exists(path, body):
            return f"{path}/{body['metadata']['name']} to be created"
        case Withdrawn(path):
            return f"{path} to be withdrawn"


async def _check(api: _Api, condition: Condition) -> bool:
    match condition:
        case Listens(address):
            _, writer = await (
                asyncio.open_unix_connection(address)
                if isinstance(address, Path)
                else asyncio.open_connection("127.0.0.1", address)
            )
            writer.close()
            return True
        case Answers(path, kind):
            status, text = await api.request(path)
            if status != 200 or kind is None:
                return status == 200
            conditions = json.loads(text).get("status", {}).get("conditions", ())
            return any((each["type"], each["status"]) == (kind, "True") for each in conditions)
        case Exists(path, body):
            status, _ = await api.request(path, "POST", body)
            return status in (201, 409)
        case Withdrawn(path, patch):
            method = "PATCH" if patch else "DELETE"
            status, _ = await api.request(path, method, patch)
            return status in (200, 404)


@functools.cache
def tls(pki: Path) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=pki / "ca.crt")
    context.load_cert_chain(pki / "admin.crt", pki / "admin.key")
    return context
