"""Both ends of the socket over which nodes, which may have no network, ask for pulls.

A connection carries one packet of JSON each way. The answer brings the archive as an open file,
since a node need not see the cache. Hanging up withdraws the request.
"""

import asyncio
import contextlib
import json
import logging
import os
import socket
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TypeVar

from kubeletkit.core import KubeletKitError
from kubeletkit.images.keyring import Credential
from kubeletkit.images.tar import ArchiveError
from kubeletkit.internal.convert import convert
from kubeletkit.internal.linux import readable
from kubeletkit.internal.tasks import Tasks

T = TypeVar("T")
log = logging.getLogger(__name__)

_MAX_PACKET = 1 << 17


class PullError(KubeletKitError):
    """An image could not be pulled. The message holds no credential."""


@dataclass(frozen=True)
class Request:
    image: str
    credentials: tuple[Credential, ...] = ()
    """The pod's own, in the order to try them."""
    always: bool = False
    """The cache may not answer for a registry that is out of reach."""
    afresh: bool = False
    """The cached archive could not be read, so download it again."""


@dataclass(frozen=True)
class Pulled:
    reference: str
    """`REPOSITORY@DIGEST`."""
    archive: str
    size: int
    source: str
    """`registry`; `cache`, with the registry's consent; or `offline`, the cache without it."""
    granted_to: str
    """The fingerprint of the pod's credential that got it. Empty if it took none."""


async def pull(path: Path, request: Request, unpack: Callable[[Pulled], Awaitable[T]]) -> T:
    """Asks for an image, and returns what `unpack` makes of its archive. Raises `PullError`."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.setblocking(False)
        try:
            connection.connect(str(path))
            connection.send(json.dumps(asdict(request)).encode())
            await readable(connection.fileno())
            packet, descriptors, _, _ = socket.recv_fds(connection, _MAX_PACKET, 1)
        except OSError as error:
            raise PullError(f"cannot ask the cluster's puller: {error.strerror}") from None
    if not descriptors:
        raise PullError(json.loads(packet)["error"] if packet else "the cluster's puller ended")
    with os.fdopen(descriptors[0], "rb") as file:
        pulled = Pulled(**json.loads(packet) | {"archive": f"/proc/self/fd/{file.fileno()}"})
        try:
            return await unpack(pulled)
        except ArchiveError as error:
            if pulled.source != "cache" or request.afresh:
                raise PullError(f"cannot unpack {request.image}: {error.__cause__}") from None
    return await pull(path, replace(request, afresh=True), unpack)


class Server:
    """Answers requests with `perform`. Equal ones share a call, which ends when all have left."""

    def __init__(self, perform: Callable[[Request], Awaitable[Pulled]]) -> None:
        self._perform = perform
        self._tasks = Tasks()
        self._calls: dict[Request, asyncio.Task[Pulled | str]] = {}
        self._waiting: Counter[asyncio.Task[Pulled | str]] = Counter()

    async def run(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        async with self._tasks:
            while True:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
                self._tasks.spawn(self._converse(connection))

    async def _converse(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError, ValueError):
            packet = await asyncio.get_running_loop().sock_recv(connection, _MAX_PACKET)
            with self._joined(convert(Request, json.loads(packet))) as call:
                async with Tasks() as tasks:
                    hung_up = tasks.spawn(readable(connection.fileno()))
                    await asyncio.wait([call, hung_up], return_when=asyncio.FIRST_COMPLETED)
                if not call.done():
                    return
            _answer(connection, call.result())

    @contextlib.contextmanager
    def _joined(self, request: Request) -> Iterator[asyncio.Task[Pulled | str]]:
        if request not in self._calls:
            self._calls[request] = self._tasks.spawn(self._outcome(request))
        call = self._calls[request]
        self._waiting[call] += 1
        try:
            yield call
        finally:
            self._waiting -= Counter([call])
            if call not in self._waiting:
                self._calls.pop(request).cancel()

    async def _outcome(self, request: Request) -> Pulled | str:
        try:
            pulled = await self._perform(request)
        except (KubeletKitError, OSError) as error:
            log.warning("cannot pull %s: %s", request.image, error)
            return str(error)
        log.info("%s is %s (%s)", request.image, pulled.reference, pulled.source)
        return pulled


def _answer(connection: socket.socket, outcome: Pulled | str) -> None:
    if isinstance(outcome, str):
        connection.send(json.dumps({"error": outcome}).encode())
        return
    with Path(outcome.archive).open("rb") as file:
        socket.send_fds(connection, [json.dumps(asdict(outcome)).encode()], [file.fileno()])
