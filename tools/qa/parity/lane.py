"""One subject on both nodes: the same draws, the same operations, and then the comparison."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from random import Random

from kubeletkit.e2e.harness import Case, Node, eventually, evidence, together
from kubeletkit.e2e.harness.versions import Version
from tools.qa.parity.differences import unexplained
from tools.qa.parity.subject import Observation, Operation, Subject

Step = Callable[[], Awaitable[object]]

SIDES = ("built-in", "kubelet")
_SETTLE_SECONDS = 30
_HISTORY_SHOWN = 45


class Lane:
    """Every method raises AssertionError on a difference, after which the lane is of no use."""

    def __init__(self, kind: type[Subject], number: int, nodes: Sequence[Node], seed: int) -> None:
        self.kind = kind
        self.name = f"{kind.__name__}-{number}"
        self._twins = [kind(Case(node, f"parity-{number}"), number) for node in nodes]
        self._randoms = [Random(f"{seed}/{self.name}") for _ in nodes]
        self._kubelet = nodes[1].version
        self.tally = self._twins[1].tally
        self._history: list[str] = []

    async def open(self) -> None:
        await together(*(twin.case.open() for twin in self._twins))
        await self._on_both("set up", [twin.set_up for twin in self._twins])

    def draw(self) -> Sequence[Operation]:
        return [twin.draw(random) for twin, random in zip(self._twins, self._randoms, strict=True)]

    async def perform(self, operations: Sequence[Operation]) -> None:
        ours, theirs = operations
        if ours.text != theirs.text:
            raise AssertionError(_table({"the operation drawn": (ours.text, theirs.text)}))
        if ours.then and theirs.then:
            results = await self._run(ours.text, [ours.run, theirs.run])
            steps = [partial(then, *results) for then in (ours.then, theirs.then)]
            await self._on_both(f"the results are {results}", steps)
        else:
            await self._on_both(ours.text, [ours.run, theirs.run])

    async def restarting(self) -> None:
        await self._on_both("a restart is due", [twin.restarting for twin in self._twins])

    async def restarted(self) -> None:
        await self._on_both("the node restarts", [twin.restarted for twin in self._twins])

    async def _on_both(self, text: str, steps: Sequence[Step]) -> None:
        ours, theirs = await self._run(text, steps)
        if theirs is not None:
            self._history[-1] += f": {theirs}"
        if ours != theirs:
            raise AssertionError(_table({"the result": (ours, theirs)}))
        await agree([twin.observe for twin in self._twins], self._kubelet)

    async def _run(self, text: str, steps: Sequence[Step]) -> list[object]:
        async def attempt(side: str, step: Step) -> object:
            try:
                return await step()
            except Exception as error:
                raise AssertionError(f"on the {side} node: {error!r}") from error

        self._history.append(text)
        return await together(*map(attempt, SIDES, steps))

    async def account(self, with_evidence: bool) -> str:
        """How the lane got here."""
        steps = list(enumerate(self._history, 1))[-_HISTORY_SHOWN:]
        parts = ["after:" + "".join(f"\n  {number}. {text}" for number, text in steps)]
        if with_evidence:
            for side, twin in zip(SIDES, self._twins, strict=True):
                parts.append(f"on the {side} node, {await evidence.collect(twin.case)}")
        return "\n\n".join(parts)

    async def close(self, *, tidy: bool) -> None:
        await together(*(twin.case.close(tidy=tidy) for twin in self._twins))


async def agree(looks: Sequence[Callable[[], Awaitable[Observation]]], kubelet: Version) -> None:
    """Wait until what is seen on the two nodes is alike."""

    async def compare() -> None:
        ours, theirs = await together(*(look() for look in looks))
        if found := unexplained(ours, theirs, kubelet):
            raise AssertionError(_table(found))

    await eventually(compare, "the nodes to agree", within=_SETTLE_SECONDS)


def _table(found: Mapping[str, tuple[object, object]]) -> str:
    return "".join(
        f"\n  {key}\n    built-in: {ours!r}\n    kubelet:  {theirs!r}"
        for key, (ours, theirs) in found.items()
    )
