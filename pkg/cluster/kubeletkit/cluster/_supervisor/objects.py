"""Watches API objects and gives them events, which spares the supervisor a whole API client."""

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any

from kubeletkit.cluster._components.component import API_READY, Exists
from kubeletkit.cluster._supervisor import conditions
from kubeletkit.cluster.record import Setup

Objects = dict[str, dict[str, Any]]
"""By UID."""

_MAX_OBJECT = 16 << 20
_MAX_MESSAGE = 1024


async def watch(
    setup: Setup, resource: str, field: str, changed: Callable[[Objects], Awaitable[None]]
) -> None:
    """Reports the objects that have a key named `field` at any depth, until cancelled."""
    key = json.dumps(field).encode()
    while True:
        await conditions.until(setup, [API_READY])
        with contextlib.suppress(OSError, ValueError):
            reader, writer = await asyncio.open_connection(
                "127.0.0.1",
                setup.ports["apiserver"],
                ssl=conditions.tls(setup.folder.pki),
                limit=_MAX_OBJECT,
            )
            try:
                # In HTTP/1.0 the answer is plain lines. It begins with every object that exists.
                writer.write(f"GET /api/v1/{resource}?watch=true HTTP/1.0\r\n\r\n".encode())
                known: Objects = {}
                await changed(known)
                async for line in reader:
                    if key in line and line.startswith(b'{"type"'):
                        await changed(_updated(known, json.loads(line)))
            finally:
                writer.transport.abort()
        await asyncio.sleep(0.2)


def _updated(known: Objects, event: dict[str, Any]) -> Objects:
    uid = event["object"]["metadata"].get("uid")
    known.pop(uid, None)
    if event["type"] in ("ADDED", "MODIFIED"):
        known[uid] = event["object"]
    return known


class Warnings:
    """Gives each object one event with this reason, however often it is asked to."""

    def __init__(self, setup: Setup, reason: str) -> None:
        self._setup = setup
        self._reason = reason
        self._told: set[str] = set()

    async def tell(self, subject: dict[str, Any], message: str) -> None:
        names = {key: subject["metadata"][key] for key in ("namespace", "name", "uid")}
        now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        event = {
            "metadata": {"name": f"{names['uid']}.{self._reason.lower()}"},
            "involvedObject": {"apiVersion": "v1", "kind": subject["kind"], **names},
            "type": "Warning",
            "reason": self._reason,
            "message": message[:_MAX_MESSAGE],
            "source": {"component": "kubeletkit"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        created = Exists(f"/api/v1/namespaces/{names['namespace']}/events", event)
        if names["uid"] not in self._told and await conditions.holds(self._setup, created):
            self._told.add(names["uid"])
