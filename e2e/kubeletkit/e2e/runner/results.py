"""How cases ended, and how that is shown."""

import enum
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TextIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

from kubeletkit.internal.text import printable


class Outcome(enum.Enum):
    """The word on a case's line, its colour, and the heading of its column in the summary."""

    PASSED = "PASS", "green", "passed"
    PARTIAL = "PART", "yellow", "partly skipped"
    FAILED = "FAIL", "bold red", "failed"
    SKIPPED = "SKIP", "yellow", "skipped"
    KNOWN_FAULT = "KNOWN", "magenta", "known faults"

    def __init__(self, word: str, style: str, heading: str) -> None:
        self.word, self.style, self.heading = word, style, heading


@dataclass(frozen=True)
class Result:
    outcome: Outcome
    seconds: float = 0.0
    reason: str = ""
    evidence: str = ""
    notes: Sequence[str] = ()


class Report:
    """One line a case as it ends; then the failures in full, and a table."""

    def __init__(self, stream: TextIO) -> None:
        self._console = Console(file=stream, highlight=False, soft_wrap=True)
        self._counts: dict[str, Counter[Outcome]] = {}
        self._failures: list[tuple[str, Result]] = []

    def add(self, suite: str, name: str, result: Result) -> None:
        outcome = result.outcome
        self._counts.setdefault(suite, Counter())[outcome] += 1
        if outcome is Outcome.FAILED:
            self._failures.append((name, result))
        line = Text()
        line.append(f"{outcome.word:<5}", outcome.style)
        line.append(f" {result.seconds:5.1f}s ", "dim")
        line.append(printable(name))
        if remarks := [*result.reason.splitlines()[:1], *result.notes]:
            line.append(printable(f": {'; '.join(remarks)}", keep="\n\t"), outcome.style)
        self._console.print(line)

    def finish(self) -> None:
        for name, result in self._failures:
            self._console.print(Text(f"\n--- {printable(name)}", Outcome.FAILED.style))
            self._console.print(
                Text(printable(f"{result.reason}\n\n{result.evidence}".strip(), keep="\n\t"))
            )
        if self._counts:
            self._console.print()
            self._console.print(self._summary())

    def _summary(self) -> Table:
        total = sum(self._counts.values(), Counter[Outcome]())
        shown = [kind for kind in Outcome if kind is not Outcome.PARTIAL or total[kind]]
        rows = list(self._counts.items())
        if len(rows) > 1:
            rows.append(("total", total))
        table = Table("suite", box=None, pad_edge=False)
        for kind in shown:
            table.add_column(kind.heading, justify="right")
        for suite, counts in rows:
            cells = (Text(str(counts[kind]), kind.style if counts[kind] else "") for kind in shown)
            table.add_row(Text(printable(suite)), *cells)
        return table
