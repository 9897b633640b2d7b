"""A local copy of a collection, kept current through expired watches and outages."""

import asyncio
import logging
import time
from collections.abc import Callable

from kubeletkit.internal.kube.client import Client
from kubeletkit.internal.kube.errors import ApiError
from kubeletkit.internal.kube.replies import expected_shape
from kubeletkit.internal.kube.transport import Query
from kubeletkit.internal.model import Json, uid
from kubeletkit.internal.tasks import Backoff

log = logging.getLogger(__name__)

_STABLE_SECONDS = 10.0

OnChange = Callable[[Json | None, Json | None], None]


class Informer:
    """Mirrors the objects at `path` into `objects`, by UID, for as long as `run` runs.

    `on_change(old, new)` is called after each change: `old` is None for a new object, and `new`
    is None for one that is gone. It must not block. Changes during an outage arrive merged.

    A list is costly for the server, so a broken watch resumes from the last version seen. Retries
    are up to `max_delay` seconds apart, unless the server asks for more.
    """

    def __init__(
        self,
        client: Client,
        path: str,
        on_change: OnChange | None = None,
        *,
        max_delay: float = 30.0,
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

    async def run(self) -> None:
        """Runs until cancelled, and retries every failure."""
        while True:
            retry_after = 0.0
            try:
                if self._version is None:
                    await self._list()
                await self._watch()
            except ApiError as error:
                retry_after = error.retry_after or 0
                if _needs_list(error):
                    self._version = None
                else:
                    log.warning("watching %s: %s", self._path, error)
                    self.error = error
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

    async def _watch(self) -> None:
        since = self._version
        async with self._client.watch(
            self._path, resourceVersion=since, allowWatchBookmarks="true", **self._query
        ) as changes:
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
                if time.monotonic() - opened > _STABLE_SECONDS:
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
