"""Follows one pod until its resize has an outcome."""

import asyncio
from collections.abc import Callable, Collection

from kubeletkit.internal.kube import expected_shape
from kubeletkit.internal.model import Json, uid
from kubeletkit.internal.tasks import Tasks
from kubeletkit.resize._sizes import differ, generation_of, sizes_of
from kubeletkit.resize._verdict import Outcome, Verdict, judge, unconfirmed, verdict
from kubeletkit.resize._watch import PodWatch

GRACE_SECONDS = 10.0
"""How long a kubelet that reports no generations gets to change a verdict that may be old."""

_FROM_THE_NODE = (Outcome.DONE, Outcome.DEFERRED, Outcome.INFEASIBLE, Outcome.ERROR)


class Wait:
    """One wait for the resize that `applied` shows."""

    def __init__(
        self,
        watch: PodWatch,
        applied: Json,
        through: Collection[Outcome],
        on_change: Callable[[Verdict], object] | None = None,
    ) -> None:
        self._watch = watch
        self._applied = applied
        self._through = {Outcome.WAITING, *through}
        self._on_change = on_change
        self._tasks = Tasks()
        self._grace: asyncio.Task[None] | None = None
        self._in_grace = True
        self._latest = Verdict(Outcome.WAITING)
        self._ended = asyncio.Event()

    async def run(self, seconds: float | None, *, shared: bool = False) -> Verdict:
        """It runs the watch too, unless that is `shared` and so runs already."""
        self._watch.listeners[uid(self._applied)] = self._judge
        try:
            async with asyncio.timeout(seconds), self._tasks:
                if shared:
                    self._judge()  # The watch may have been quicker than the reply to the patch.
                else:
                    self._tasks.spawn(self._watch.run(until=self._ended.is_set))
                await self._ended.wait()
        except TimeoutError:
            if not self._ended.is_set():
                return Verdict(Outcome.TIMED_OUT, f"still {self._latest}")
        finally:
            del self._watch.listeners[uid(self._applied)]
        return self._latest

    async def _end_grace(self) -> None:
        await asyncio.sleep(GRACE_SECONDS)
        self._in_grace = False
        self._judge()

    def _judge(self) -> None:
        if self._ended.is_set():
            return
        if outage := self._watch.outage:
            if self._grace:  # What stands still during an outage proves nothing.
                self._grace.cancel()
            self._grace, self._in_grace = None, True
            latest = Verdict(Outcome.WAITING, outage.message)
        else:
            if not self._grace and self._watch.open.is_set():
                self._grace = self._tasks.spawn(self._end_grace())
            with expected_shape():
                latest = self._verdict_on(self._watch.pods.get(uid(self._applied)))
        if latest != self._latest:
            self._latest = latest
            if self._on_change:
                self._on_change(latest)
            if latest.outcome not in self._through:
                self._ended.set()

    def _verdict_on(self, pod: Json | None) -> Verdict:
        generation = generation_of(self._applied)
        if pod is None:
            return verdict(None, generation)
        # A new toleration or image raises the generation too, and supersedes nothing.
        resized = differ(sizes_of(self._applied), sizes_of(pod))
        latest = judge(pod, generation, superseded=resized and generation_of(pod) >= generation)
        if self._in_grace and latest.outcome in _FROM_THE_NODE and unconfirmed(pod, self._applied):
            return Verdict(Outcome.WAITING, "the node may not have seen it yet")
        return latest
