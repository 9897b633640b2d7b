"""Follows one pod until its resize has an outcome."""

import asyncio
from collections.abc import Callable, Collection

from kubeletkit.internal.kube import ApiError, Client, expected_shape, url
from kubeletkit.internal.model import Json, name, namespace, uid
from kubeletkit.internal.tasks import Backoff, Tasks
from kubeletkit.resize._replies import checked_pod, metadata_text
from kubeletkit.resize._sizes import differ, generation_of, sizes_of
from kubeletkit.resize._verdict import Outcome, Verdict, judge, unconfirmed, verdict

GRACE_SECONDS = 10.0
"""How long a kubelet that reports no generations gets to change a verdict that may be old."""

_FROM_THE_NODE = (Outcome.DONE, Outcome.DEFERRED, Outcome.INFEASIBLE, Outcome.ERROR)


class Wait:
    """One wait for the resize that `applied` shows, through outages and expired watches."""

    def __init__(
        self,
        client: Client,
        applied: Json,
        through: Collection[Outcome],
        on_change: Callable[[Verdict], object] | None,
    ) -> None:
        self._client = client
        self._applied = applied
        self._through = {Outcome.WAITING, *through}
        self._on_change = on_change
        self._path = url("pods", namespace(applied))
        self._selector = f"metadata.name={name(applied)}"
        self._backoff = Backoff(most=5.0)
        self._version: str | None = None
        self._pod: Json | None = applied
        self._tasks = Tasks()
        self._grace: asyncio.Task[None] | None = None
        self._in_grace = True
        self._latest = Verdict(Outcome.WAITING)
        self._ended = asyncio.Event()

    async def run(self, seconds: float | None) -> Verdict:
        try:
            async with asyncio.timeout(seconds), self._tasks:
                self._tasks.spawn(self._follow())
                await self._ended.wait()
        except TimeoutError:
            if not self._ended.is_set():
                return Verdict(Outcome.TIMED_OUT, f"still {self._latest}")
        return self._latest

    async def _end_grace(self) -> None:
        await asyncio.sleep(GRACE_SECONDS)
        self._in_grace = False
        self._judge()

    def _reset_grace(self) -> None:
        """What stands still during an outage proves nothing."""
        if self._grace:
            self._grace.cancel()
        self._grace, self._in_grace = None, True

    async def _follow(self) -> None:
        while not self._ended.is_set():
            pause = 0.0
            try:
                if self._version is None:
                    await self._list()
                if not self._ended.is_set():
                    await self._watch()
            except ApiError as error:
                if error.transient:
                    self._reset_grace()
                    self._report(Verdict(Outcome.WAITING, error.message))
                elif error.status != 410:
                    raise
                if _cannot_resume(error):
                    self._version = None
                pause = error.retry_after or 0.0
            await self._backoff.sleep(at_least=pause)

    async def _list(self) -> None:
        listing = await self._client.get(self._path, fieldSelector=self._selector)
        with expected_shape():
            version, items = metadata_text(listing, "resourceVersion"), listing["items"]
            pods = [] if items is None else [checked_pod(pod) for pod in items]
        self._version, self._pod = version, next(iter(pods), None)
        self._judge()

    async def _watch(self) -> None:
        since = self._version
        async with self._client.watch(
            self._path,
            fieldSelector=self._selector,
            resourceVersion=since,
            allowWatchBookmarks="true",
        ) as changes:
            self._grace = self._grace or self._tasks.spawn(self._end_grace())
            self._judge()  # Takes back the report of an outage.
            async for kind, obj in changes:
                self._version = metadata_text(obj, "resourceVersion")
                if kind != "BOOKMARK":
                    checked_pod(obj)
                    self._pod = None if kind == "DELETED" else obj
                    self._judge()
        if self._version != since:  # Only a watch that worked to its end shows a sound server.
            self._backoff.reset()

    def _judge(self) -> None:
        with expected_shape():
            latest = self._verdict_on(self._pod)
        self._report(latest)

    def _verdict_on(self, pod: Json | None) -> Verdict:
        generation = generation_of(self._applied)
        if pod is None or uid(pod) != uid(self._applied):
            return verdict(None, generation)
        # A new toleration or image raises the generation too, and supersedes nothing.
        resized = differ(sizes_of(self._applied), sizes_of(pod))
        latest = judge(pod, generation, superseded=resized and generation_of(pod) >= generation)
        if self._in_grace and latest.outcome in _FROM_THE_NODE and unconfirmed(pod, self._applied):
            return Verdict(Outcome.WAITING, "the node may not have seen it yet")
        return latest

    def _report(self, latest: Verdict) -> None:
        if latest == self._latest or self._ended.is_set():
            return
        self._latest = latest
        if self._on_change:
            self._on_change(latest)
        if latest.outcome not in self._through:
            self._ended.set()


def _cannot_resume(error: ApiError) -> bool:
    """The version has expired, would replay a malformed event, or is ahead of a restored server.

    After silence too, though not after a reset: a proxy may stall watches and pass other requests.
    """
    silent = isinstance(error.__cause__, TimeoutError)
    return silent or error.status in (410, 502) or "Too large resource version" in error.message
