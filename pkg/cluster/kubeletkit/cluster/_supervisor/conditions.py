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
from pathlib import Path

from kubeletkit.cluster._components.component import Answers, Condition, Exists, Listens, Withdrawn
from kubeletkit.cluster.record import Setup

_FIRST_INTERVAL = 0.005
_LONGEST_INTERVAL = 0.04
_REQUEST_TIMEOUT = 10.0


async def until(setup: Setup, condition: Condition) -> None:
    interval, started = _FIRST_INTERVAL, time.monotonic()
    while not await holds(setup, condition):
        await asyncio.sleep(interval)
        # On a slow machine, so many TLS handshakes would starve what is waited for.
        longest = max(_LONGEST_INTERVAL, (time.monotonic() - started) / 25)
        interval = min(interval * 1.5, longest)


async def holds(setup: Setup, condition: Condition) -> bool:
    try:
        async with asyncio.timeout(_REQUEST_TIMEOUT):
            return await _check(setup, condition)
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


async def _check(setup: Setup, condition: Condition) -> bool:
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
            status, text = await asyncio.to_thread(_request, setup, path)
            if status != 200 or kind is None:
                return status == 200
            conditions = json.loads(text).get("status", {}).get("conditions", ())
            return any((each["type"], each["status"]) == (kind, "True") for each in conditions)
        case Exists(path, body):
            status, _ = await asyncio.to_thread(_request, setup, path, "POST", body)
            return status in (201, 409)
        case Withdrawn(path, patch):
            method = "PATCH" if patch else "DELETE"
            status, _ = await asyncio.to_thread(_request, setup, path, method, patch)
            return status in (200, 404)


def _request(
    setup: Setup, path: str, method: str = "GET", body: object = None
) -> tuple[int, bytes]:
    kind = "application/json-patch+json" if method == "PATCH" else "application/json"
    connection = http.client.HTTPSConnection(
        "127.0.0.1",
        setup.ports["apiserver"],
        timeout=_REQUEST_TIMEOUT,
        context=tls(setup.folder.pki),
    )
    with contextlib.closing(connection):
        connection.request(method, path, json.dumps(body) if body else None, {"Content-Type": kind})
        with connection.getresponse() as response:
            return response.status, response.read()


@functools.cache
def tls(pki: Path) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=pki / "ca.crt")
    context.load_cert_chain(pki / "admin.crt", pki / "admin.key")
    return context
