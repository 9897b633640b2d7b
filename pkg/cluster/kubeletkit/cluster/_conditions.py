"""Finds out whether a condition holds.

These poll: a process that is starting announces nothing. The HTTP client is a few lines of its
own because loading a real one would take a tenth of a cluster's whole start.
"""

import asyncio
import functools
import json
import ssl
import time
from pathlib import Path

from kubeletkit.cluster._component import Answers, Condition, Exists, Listens, Setup, Undone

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
    except (OSError, ValueError):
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
        case Undone(path):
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
            status, text = await _request(setup, path)
            if status != 200 or kind is None:
                return status == 200
            conditions = json.loads(text).get("status", {}).get("conditions", ())
            return any((each["type"], each["status"]) == (kind, "True") for each in conditions)
        case Exists(path, body):
            status, _ = await _request(setup, path, "POST", body)
            return status in (201, 409)
        case Undone(path, patch):
            status, _ = await _request(setup, path, "PATCH" if patch else "DELETE", patch)
            return status in (200, 404)


async def _request(
    setup: Setup, path: str, method: str = "GET", body: object = None
) -> tuple[int, bytes]:
    content = b"" if body is None else json.dumps(body).encode()
    kind = "json-patch+json" if method == "PATCH" else "json"
    head = (
        f"{method} {path} HTTP/1.0\r\nHost: 127.0.0.1\r\n"
        f"Content-Type: application/{kind}\r\nContent-Length: {len(content)}\r\n\r\n"
    )
    reader, writer = await asyncio.open_connection(
        "127.0.0.1", setup.ports["apiserver"], ssl=_tls(setup.folder.pki)
    )
    try:
        writer.write(head.encode() + content)
        response = await reader.read()
    finally:
        writer.transport.abort()
    return int(response[9:12]), response.partition(b"\r\n\r\n")[2]


@functools.cache
def _tls(pki: Path) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=pki / "ca.crt")
    context.load_cert_chain(pki / "admin.crt", pki / "admin.key")
    return context
