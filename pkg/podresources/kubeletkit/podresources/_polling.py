"""Follows a kubelet by polling, since this API has no watch."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

from kubeletkit.core import KubeletKitError, UsageError
from kubeletkit.internal.rpc import socket_id
from kubeletkit.podresources._assignments import Holdings
from kubeletkit.podresources._values import Pod

MIN_INTERVAL = 0.1
"""A watch this quick takes a tenth of the calls that the kubelet allows all its clients."""

MAX_SECONDS = 86400

_log = logging.getLogger("kubeletkit.podresources")


class Poll(NamedTuple):
    known: Holdings
    answered: bool


async def poll(
    list_pods: Callable[[], Awaitable[tuple[Pod, ...]]], socket: Path, interval: float
) -> AsyncGenerator[Poll, None]:
    """Yields after every poll, for ever. Only a failure of the first one is raised."""
    check_seconds("interval", interval, least=MIN_INTERVAL)
    previous = socket_id(socket)
    known = Holdings().updated(await list_pods(), time.monotonic())
    answered = True
    while True:
        yield Poll(known, answered)
        await asyncio.sleep(interval)
        kubelet = socket_id(socket)
        try:
            pods = await list_pods()
        except KubeletKitError as error:
            if answered:
                _log.warning("%s; still trying", error)
            known, answered = known.interrupted(), False
            continue
        if not answered:
            _log.warning("the kubelet answers again")
        # A restart can fit between two polls, or inside one. Only the socket gives it away.
        if not previous == kubelet == socket_id(socket):
            known = known.interrupted()
        known, answered, previous = known.updated(pods, time.monotonic()), True, kubelet


def check_seconds(what: str, seconds: float, least: float) -> None:
    if not least <= seconds <= MAX_SECONDS:
        raise UsageError(f"the {what} must be {least} to {MAX_SECONDS} seconds, not {seconds}")
