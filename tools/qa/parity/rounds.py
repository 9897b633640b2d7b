"""A parity run: two clusters, the lanes, and the rounds."""

import contextlib
import itertools
import math
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Sequence
from functools import partial
from pathlib import Path
from random import Random

from kubeletkit.e2e.harness import Case, Node, container, pod, together
from kubeletkit.e2e.harness.node import open_node
from kubeletkit.e2e.settings import Settings, Temporary
from kubeletkit.internal.text import printable
from tools.qa.parity.lane import Lane, agree
from tools.qa.parity.metrics import scrape
from tools.qa.parity.subject import Observation, Operation, Subject

_OPERATIONS_IN_A_ROUND = 4
_RESTART_CHANCE = 0.5
_MOST_DIFFERENCES = 10
_PROGRESS_EVERY = 50
# A kubelet counts each try at a resize as an admission. The subject `placement` compares these.
_RAISED_BY_RESIZES = (
    "metric/kubelet_topology_manager_admission_requests_total/",
    "metric/kubelet_topology_manager_admission_duration_ms/",
)


class Run:
    """A lane that differs is reported and replaced, so that one run can find several faults."""

    def __init__(self, seed: int, *, verbose: bool) -> None:
        self.operations = Counter[str]()
        self.tally = Counter[tuple[str, str]]()
        self.differences = 0
        self._seed = seed
        self._began = time.monotonic()
        self._verbose = verbose
        self._nodes: Sequence[Node] = ()
        self._lanes: list[Lane] = []
        self._numbers = itertools.count(1)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    async def go(self, kinds: list[type[Subject]], operations: int, binaries: Path | None) -> None:
        places = Temporary("builtin", binaries), Temporary("kubelet", binaries)
        async with contextlib.AsyncExitStack() as stack:
            self._nodes = [await stack.enter_async_context(open_node(Settings(p))) for p in places]
            stack.push_async_callback(self._close)
            _say(" against ".join(node.version_text for node in self._nodes))
            sharing = [kind for kind in kinds if not kind.owns_node]
            for group in filter(None, [sharing, *([kind] for kind in kinds if kind.owns_node)]):
                await self._phase(group, math.ceil(operations * len(group) / len(kinds)))

    async def _phase(self, kinds: Sequence[type[Subject]], operations: int) -> None:
        random, reported = Random(self._seed), self.operations.total()
        goal, shared = reported + operations, not kinds[0].owns_node
        wanted = [kind for kind in kinds for _ in range(kind.lanes)]
        await self._close()
        while self.operations.total() < goal and self.differences < _MOST_DIFFERENCES:
            await self._fill(wanted)
            await self._round()
            # After a difference, the nodes may have counted different things for good reason.
            if shared and not self.differences:
                await self._compare_metrics()
            if shared and random.random() < _RESTART_CHANCE:
                await self._restart(kill=random.random() < 0.5)
            if self.operations.total() >= reported + _PROGRESS_EVERY:
                reported = self.operations.total()
                print(f"{reported} operations in {self.seconds:.0f} s", file=sys.stderr)

    async def _compare_metrics(self) -> None:
        async def look(node: Node) -> Observation:
            seen = await scrape(node)
            return {key: value for key, value in seen.items() if key not in _RAISED_BY_RESIZES}

        try:
            await agree([partial(look, node) for node in self._nodes], self._nodes[1].version)
        except AssertionError as difference:
            self.differences += 1
            _say(f"\n--- metrics: {difference}\n")

    async def _fill(self, wanted: Sequence[type[Subject]]) -> None:
        missing = Counter(wanted) - Counter(lane.kind for lane in self._lanes)
        new = [Lane(k, next(self._numbers), self._nodes, self._seed) for k in missing.elements()]
        self._lanes += new
        await together(*(self._judge(lane, lane.open()) for lane in new))

    async def _round(self) -> None:
        """Each lane goes at its own pace for a few operations. Those that compete come last."""
        postponed: dict[Lane, Sequence[Operation]] = {}

        async def advance(lane: Lane) -> None:
            for _ in range(_OPERATIONS_IN_A_ROUND):
                drawn = lane.draw()
                if drawn[0].alone:
                    postponed[lane] = drawn
                    return
                await self._perform(lane, drawn)

        await together(*(self._judge(lane, advance(lane)) for lane in self._lanes))
        for lane in [lane for lane in self._lanes if lane in postponed]:
            await self._judge(lane, self._perform(lane, postponed[lane]))

    async def _perform(self, lane: Lane, drawn: Sequence[Operation]) -> None:
        self.operations[lane.kind.__name__] += 1
        if self._verbose:
            _say(f"{lane.name}: {drawn[0].text}")
        await lane.perform(drawn)

    async def _restart(self, *, kill: bool) -> None:
        self.operations["node restart"] += 1
        if self._verbose:
            _say("the node is killed" if kill else "the node restarts")
        await together(*(self._judge(lane, lane.restarting()) for lane in self._lanes))
        await together(*(_restart(node, kill=kill) for node in self._nodes))
        await together(*(self._judge(lane, lane.restarted()) for lane in self._lanes))

    async def _judge(self, lane: Lane, step: Awaitable[None]) -> None:
        try:
            await step
        except AssertionError as difference:
            self.differences += 1
            _say(f"\n--- {lane.name}: {difference}\n\n{await lane.account(self._verbose)}\n")
            await self._retire(lane)

    async def _retire(self, lane: Lane) -> None:
        self._lanes.remove(lane)
        self.tally += lane.tally
        await lane.close(tidy=True)

    async def _close(self) -> None:
        await together(*map(self._retire, self._lanes))


async def _restart(node: Node, *, kill: bool) -> None:
    """Restart, and run a pod: by its end, the node has dealt with those it found."""
    await node.restart(kill=kill)
    case = Case(node, "parity-probe")
    try:
        await case.open()
        probe = pod("probe", container(stay=False), restart="Never", nodeName=node.name)
        await case.finished(await case.create(probe))
    finally:
        await case.close()


def _say(text: str) -> None:
    print(printable(text, keep="\n\t"), flush=True)
