"""A local copy of a collection, kept current through expired watches and outages."""

import asyncio
import logging
from collections.abc import Callable

from kubeletkit.core._kube._client import ApiError, Client, Query
from kubeletkit.core._model import Json, uid
from kubeletkit.core._tasks import Backoff

log = logging.getLogger(__name__)

OnChange = Callable[[Json | None, Json | None], None]


class Informer:
    """Mirrors the objects at `path` into `objects`, by UID, for as long as `run` runs.

    `on_change(old, new)` is called after each change: `old` is None for a new object, and `new`
    is None for one that is gone. It must not block. Changes during an outage arrive merged.
    """

    def __init__(
        self, client: Client, path: str, on_change: OnChange | None = None, **query: Query
    ) -> None:
        self.objects: dict[str, Json] = {}
        self.synced = asyncio.Event()
        """Set once `objects` holds the first full list."""
        self._client = client
        self._path = path
        self._query = query
        self._on_change = on_change or (lambda _old, _new: None)
        self._version: str | None = None

    async def run(self) -> None:
        """Runs until cancelled, and retries every failure."""
        backoff = Backoff(most=2.0)
        while True:
            try:
                if self._version is None:
                    await self._list()
                await self._watch(backoff)
            except ApiError as error:
                if error.status != 410:
                    log.warning("watching %s: %s", self._path, error)
                # A version can also be too new for a server that restarted.
                self._version = None
            await backoff.sleep()

    async def _list(self) -> None:
        listing = await self._client.get(self._path, **self._query)
        listed = {uid(obj): obj for obj in listing.get("items") or ()}
        for gone in self.objects.keys() - listed.keys():
            self._store(gone, None)
        for key, obj in listed.items():
            self._store(key, obj)
        self._version = listing["metadata"]["resourceVersion"]
        self.synced.set()

    async def _watch(self, backoff: Backoff) -> None:
        async with self._client.watch(
            self._path, resourceVersion=self._version, allowWatchBookmarks="true", **self._query
        ) as changes:
            async for kind, obj in changes:
                backoff.reset()
                self._version = obj["metadata"]["resourceVersion"]
                if kind != "BOOKMARK":
                    self._store(uid(obj), None if kind == "DELETED" else obj)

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
