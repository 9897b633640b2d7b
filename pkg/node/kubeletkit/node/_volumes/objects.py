"""ConfigMaps and Secrets that volumes show, watched once however many pods use them."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kubeletkit.core import KubeletKitError
from kubeletkit.internal.kube import Client, Informer, url
from kubeletkit.internal.model import Json
from kubeletkit.internal.tasks import Tasks

_SYNC_SECONDS = 10


class Watched:
    def __init__(self, client: Client, tasks: Tasks, kind: str, namespace: str, name: str) -> None:
        self.kind = kind
        self.listeners: list[Callable[[], None]] = []
        # By name, because a node may read only the objects that its pods use.
        path, selector = url(f"{kind}s", namespace), f"metadata.name={name}"
        self.informer = Informer(client, path, self._changed, max_delay=2.0, fieldSelector=selector)
        self.task = tasks.spawn(self.informer.run())

    def _changed(self, _old: Json | None, _new: Json | None) -> None:
        for listener in self.listeners:
            listener()

    async def current(self) -> Json | None:
        try:
            async with asyncio.timeout(_SYNC_SECONDS):
                await self.informer.synced.wait()
        except TimeoutError:
            message = f"failed to sync {self.kind} cache: timed out waiting for the condition"
            raise KubeletKitError(message) from None
        return next(iter(self.informer.objects.values()), None)


class ObjectCache:
    def __init__(self, client: Client, tasks: Tasks) -> None:
        self._client = client
        self._tasks = tasks
        self._watched: dict[tuple[str, str, str], Watched] = {}

    @contextmanager
    def watch(
        self, kind: str, namespace: str, name: str, on_change: Callable[[], None]
    ) -> Iterator[Watched]:
        key = (kind, namespace, name)
        if key not in self._watched:
            self._watched[key] = Watched(self._client, self._tasks, *key)
        watched = self._watched[key]
        watched.listeners.append(on_change)
        try:
            yield watched
        finally:
            watched.listeners.remove(on_change)
            if not watched.listeners:
                self._watched.pop(key).task.cancel()
