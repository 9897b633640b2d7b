"""Follows one pod until its resize has an outcome."""

import asyncio
from collections.abc import Callable, Collection

from kubeletkit.core._kube import ApiError, Client, url
from kubeletkit.core._model import Json, name, namespace, uid
from kubeletkit.core._tasks import Backoff
from kubeletkit.resize._sizes import differ, sizes_of
from kubeletkit.resize._verdict import Outcome, Verdict, generation_of, judge, verdict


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
        self._latest = Verdict(Outcome.WAITING)

    async def run(self, seconds: float | None) -> Verdict:
        backoff = Backoff(most=2.0)
        try:
            async with asyncio.timeout(seconds):
                while not await self._watch_once():
                    await backoff.sleep()
        except TimeoutError:
            return Verdict(Outcome.TIMED_OUT, f"still {self._latest}")
        return self._latest

    async def _watch_once(self) -> bool:
        path = url("pods", namespace(self._applied))
        selector = f"metadata.name={name(self._applied)}"
        try:
            listing = await self._client.get(path, fieldSelector=selector)
            if self._see(next(iter(listing.get("items") or ()), None)):
                return True
            version = listing["metadata"]["resourceVersion"]
            async with self._client.watch(
                path, fieldSelector=selector, resourceVersion=version
            ) as changes:
                async for kind, pod in changes:
                    if self._see(None if kind == "DELETED" else pod):
                        return True
        except ApiError as error:
            if not error.transient and error.status != 410:
                raise
            if error.transient:
                self._report(Verdict(Outcome.WAITING, error.message))
        return False

    def _see(self, pod: Json | None) -> bool:
        generation = generation_of(self._applied)
        if pod is None or uid(pod) != uid(self._applied):
            self._report(verdict(None, generation))
        else:
            # A new toleration or image raises the generation too, and supersedes nothing.
            superseded = differ(sizes_of(self._applied), sizes_of(pod))
            self._report(judge(pod, generation, superseded=superseded))
        return self._latest.outcome not in self._through

    def _report(self, latest: Verdict) -> None:
        if latest != self._latest:
            self._latest = latest
            if self._on_change:
                self._on_change(latest)
