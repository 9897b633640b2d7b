"""One watch that keeps some pods current, through outages and expired versions.

It asks for no more than it must: one pod by its name, and several by the labels that they share.
A pod that drops out of such a selection may only have been relabelled, so the watch then widens.
"""

import asyncio
from collections.abc import Callable, Sequence

from kubeletkit.internal.kube import ApiError, Client, expected_shape, url
from kubeletkit.internal.model import Json, name, namespace, uid
from kubeletkit.internal.tasks import Backoff
from kubeletkit.resize._replies import checked_pod, metadata_text


class PodWatch:
    """Unlike an `Informer`, it raises a refusal, and tells its listeners of an outage."""

    def __init__(self, client: Client, pods: Sequence[Json]) -> None:
        self.pods = {uid(pod): pod for pod in pods}
        """Those that still exist, by UID."""
        self.listeners: dict[str, Callable[[], None]] = {}
        """By UID: what to call when that pod changes, or `open` or `outage` does."""
        self.open = asyncio.Event()
        """Set from when a watch is granted until an outage."""
        self.outage: ApiError | None = None
        self._client = client
        spaces = {namespace(pod) for pod in pods}
        self._path = url("pods", spaces.pop() if len(spaces) == 1 else None)
        self._fields = f"metadata.name={name(pods[0])}" if len(pods) == 1 else None
        self._labels = None if self._fields else _shared_labels(pods)
        self._backoff = Backoff(most=5.0)
        self._version: str | None = None

    async def run(self, until: Callable[[], bool] = lambda: False) -> None:
        while not until():
            pause = 0.0
            try:
                if self._version is None:
                    await self._list()
                if not until():
                    await self._watch()
            except ApiError as error:
                if error.transient:
                    self.open.clear()
                    self._announce(outage=error)
                elif error.status != 410:
                    raise
                if _cannot_resume(error):
                    self._version = None
                pause = error.retry_after or 0.0
            await self._backoff.sleep(at_least=pause)

    async def _list(self) -> None:
        listing = await self._client.get(
            self._path, fieldSelector=self._fields, labelSelector=self._labels
        )
        with expected_shape():
            version = metadata_text(listing, "resourceVersion")
            found = {uid(p): _kept(p) for p in listing["items"] or () if uid(p) in self.pods}
        if self._labels and len(found) < len(self.pods):
            self._labels = None
            await self._list()
        else:
            self._version, self.pods = version, found
            self._announce()

    async def _watch(self) -> None:
        since = self._version
        async with self._client.watch(
            self._path,
            fieldSelector=self._fields,
            labelSelector=self._labels,
            resourceVersion=since,
            allowWatchBookmarks="true",
        ) as changes:
            self.open.set()
            self._announce()
            async for kind, obj in changes:
                self._version = metadata_text(obj, "resourceVersion")
                if kind == "BOOKMARK" or (key := uid(obj)) not in self.pods:
                    continue
                if kind != "DELETED":
                    self.pods[key] = _kept(obj)
                elif self._labels and not obj["metadata"].get("deletionTimestamp"):
                    self._labels = self._version = None
                    return
                else:
                    del self.pods[key]
                if listener := self.listeners.get(key):
                    listener()
        if self._version != since:  # Only a watch that worked to its end shows a sound server.
            self._backoff.reset()

    def _announce(self, outage: ApiError | None = None) -> None:
        self.outage = outage
        for listener in self.listeners.values():
            listener()


def _kept(pod: Json) -> Json:
    checked_pod(pod)["metadata"].pop("managedFields", None)  # Half of what a change would copy.
    return pod


def _shared_labels(pods: Sequence[Json]) -> str | None:
    shared = set.intersection(*({*(p["metadata"].get("labels") or {}).items()} for p in pods))
    return ",".join(f"{key}={value}" for key, value in sorted(shared)) or None


def _cannot_resume(error: ApiError) -> bool:
    """The version has expired, would replay a malformed event, or is ahead of a restored server.

    After silence too, though not after a reset: a proxy may stall watches and pass other requests.
    """
    silent = isinstance(error.__cause__, TimeoutError)
    return silent or error.status in (410, 502) or "Too large resource version" in error.message
