"""One subject on both nodes: the same draws, the same operations, and then the comparison."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from random import Random

from kubeletkit.e2e.harness import Case, Node, eventually, evidence, together
from tools.qa.parity.differences import unexplained
from tools.qa.parity.subject import Operation, Subject

SIDES = ("built-in", "kubelet")
_SETTLE_SECONDS = 30
_HISTORY_SHOWN = 25


class Lane:
    """Every method raises AssertionError on a difference, after which the lane is of no use."""

    def __init__(self, kind: type[Subject], number: int, nodes: Sequence[Node], seed: int) -> None:
        self.kind = kind
        self.name = f"{kind.__name__}-{number}"
        self._twins = [kind(Case(node, f"parity-{number}"), number) for node in nodes]
        self._randoms = [Random(f"{seed}/{self.name}") for _ in nodes]
        self._kubelet = nodes[1].version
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
        await self._on_both(ours.text, [ours.run, theirs.run])

    async def restarting(self) -> None:
        await self._on_both("a restart is due", [twin.restarting for twin in self._twins])

    async def restarted(self) -> None:
        await self._on_both("the node restarts", [twin.restarted for twin in self._twins])

    async def _on_both(self, text: str, steps: Sequence[Callable[[], Awaitable[object]]]) -> None:
        async def attempt(side: str, step: Callable[[], Awaitable[object]]) -> object:
            try:
                return await step()
            except Exception as error:
                raise AssertionError(f"on the {side} node: {error!r}") from error

        self._history.append(text)
        ours, theirs = await together(*map(attempt, SIDES, steps))
        if ours != theirs:
            raise AssertionError(_table({"the result": (ours, theirs)}))
        await eventually(self._agree, "the nodes to agree", within=_SETTLE_SECONDS)

    async def _agree(self) -> None:
        ours, theirs = await together(*(twin.observe() for twin in self._twins))
        if found := unexplained(ours, theirs, self._kubelet):
            raise AssertionError(_table(found))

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


def _table(found: Mapping[str, tuple[object, object]]) -> str:
    return "".join(
        f"\n  {key}\n    built-in: {ours!r}\n    kubelet:  {theirs!r}"
        for key, (ours, theirs) in found.items()
    )
