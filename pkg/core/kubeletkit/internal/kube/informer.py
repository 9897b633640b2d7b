"""A local copy of a collection, kept current through expired watches and outages."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import AsyncIterator, Callable

from kubeletkit.internal.kube.client import WATCH_SECONDS, Client
from kubeletkit.internal.kube.errors import ApiError, Unreachable
from kubeletkit.internal.kube.replies import expected_shape
from kubeletkit.internal.kube.transport import Query
from kubeletkit.internal.model import Json, uid
from kubeletkit.internal.tasks import Backoff

log = logging.getLogger(__name__)

_STABLE_SECONDS = 10.0
_LONG_WATCH_SECONDS = (300, 600)  # As in client-go.
_SPREAD_SECONDS = (1.0, 10.0)
_UPGRADE_RETRY_SECONDS = 600.0

OnChange = Callable[[Json | None, Json | None], None]


class Informer:
    """Mirrors the objects at `path` into `objects`, by UID, for as long as `run` runs.

    `on_change(old, new)` is called after each change: `old` is None for a new object, and `new`
    is None for one that is gone. It must not block. Changes during an outage arrive merged.

    A list is costly for the server, so a broken watch resumes from the last version seen. Retries
    are up to `max_delay` seconds apart, unless the server asks for more.

    `per_node` is for a program that runs on every node, and so must spare the server. Once a watch
    has run its term, the next ones last minutes where the way to the server allows it. And after a
    break, which all nodes see at the same moment, each waits a random time before every try.
    """

    def __init__(
        self,
        client: Client,
        path: str,
        on_change: OnChange | None = None,
        *,
        max_delay: float = 30.0,
        per_node: bool = False,
        **query: Query,
    ) -> None:
        self.objects: dict[str, Json] = {}
        self.synced = asyncio.Event()
        """Set once `objects` holds the first full list."""
        self.error: ApiError | None = None
        """Why `objects` is not being kept current, until a watch is open again."""
        self._client = client
        self._path = path
        self._query = query
        self._on_change = on_change or (lambda _old, _new: None)
        self._version: str | None = None
        self._backoff = Backoff(most=max_delay)
        self._per_node = per_node
        self._term = self._lasted = 0.0
        """For how long the last watch was to be open, and was."""
        self._upgrade_after = 0.0

    async def run(self) -> None:
        """Runs until cancelled, and retries every failure."""
        full_term = False
        while True:
            retry_after = self._lasted = 0.0
            try:
                if self._version is None:
                    await self._list()
                await self._watch(long=self._per_node and full_term)
                full_term = self._lasted > self._term - 1
                crowded = not full_term  # A server that shuts down ends its watches without error.
            except ApiError as error:
                full_term = False
                retry_after = error.retry_after or 0
                # Silence is noticed at each watch's own time, and has cost enough of it.
                silent = isinstance(error.__cause__, TimeoutError)
                crowded = not silent and (error.transient or self._lasted > 1)
                if _needs_list(error):
                    self._version = None
                else:
                    log.warning("watching %s: %s", self._path, error)
                    self.error = error
            if crowded and self._per_node and self.synced.is_set():
                retry_after += random.uniform(*_SPREAD_SECONDS)
            await self._backoff.sleep(at_least=retry_after)

    async def _list(self) -> None:
        listing = await self._client.get(self._path, **self._query)
        with expected_shape():
            version = listing["metadata"]["resourceVersion"]
            listed = {_key(obj): obj for obj in listing["items"] or ()}
        for gone in self.objects.keys() - listed.keys():
            self._store(gone, None)
        for key, obj in listed.items():
            self._store(key, obj)
        self._version = version
        self.synced.set()

    @contextlib.asynccontextmanager
    async def _open(self, *, long: bool) -> AsyncIterator[AsyncIterator[tuple[str, Json]]]:
        query = {"resourceVersion": self._version, "allowWatchBookmarks": "true", **self._query}
        async with contextlib.AsyncExitStack() as stack:
            changes = None
            if long and time.monotonic() >= self._upgrade_after:
                self._term = term = random.randint(*_LONG_WATCH_SECONDS)
                try:
                    watch = self._client.long_watch(self._path, timeoutSeconds=term, **query)
                    changes = await stack.enter_async_context(watch)
                except ApiError as error:
                    log.debug("watching %s without a WebSocket: %s", self._path, error)
                    self._upgrade_after = time.monotonic() + _UPGRADE_RETRY_SECONDS
                    if isinstance(error, Unreachable):
                        raise
            if changes is None:
                self._term = term = random.randint(*WATCH_SECONDS)
                watch = self._client.watch(self._path, timeoutSeconds=term, **query)
                changes = await stack.enter_async_context(watch)
            yield changes

    async def _watch(self, *, long: bool) -> None:
        since = self._version
        async with self._open(long=long) as changes:
            self.error = None
            opened = time.monotonic()
            try:
                async for kind, obj in changes:
                    self._apply(kind, obj)
                # The server ends every watch in time. Only one that ends at once and empty is odd.
                if self._version != since or time.monotonic() - opened > 1:
                    self._backoff.reset()
            finally:
                # An event alone proves nothing: a server may fail just after each one.
                self._lasted = time.monotonic() - opened
                if self._lasted > _STABLE_SECONDS:
                    self._backoff.reset()

    def _apply(self, kind: str, obj: Json) -> None:
        with expected_shape():
            version = obj["metadata"]["resourceVersion"]
            key = None if kind == "BOOKMARK" else _key(obj)
        self._version = version
        if key is not None:
            self._store(key, None if kind == "DELETED" else obj)

    def _store(self, key: str, new: Json | None) -> None:
        old = self.objects.get(key)
        if new is None:
            self.objects.pop(key, None)
        else:
            # Half of an object's size, and of no use to a reader.
            new["metadata"].pop("managedFields", None)
            self.objects[key] = new
        if _version(old) != _version(new):
            self._on_change(old, new)


def _version(obj: Json | None) -> str | None:
    return obj["metadata"]["resourceVersion"] if obj else None


def _key(obj: Json) -> str:
    """The UID. Raises `KeyError` for an object that has no version to compare."""
    if not _version(obj):
        raise KeyError("resourceVersion")
    return uid(obj)


def _needs_list(error: ApiError) -> bool:
    """Whether our version has expired, or is too new for a server that lost or lags in its data."""
    match error.body:
        case {"details": {"causes": [{"reason": "ResourceVersionTooLarge"}, *_]}}:
            return True
    return error.status == 410 or "Too large resource version" in error.message
