"""One comparison, and how it is printed."""

import statistics
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Figure:
    """Samples of ours and of a reference. `kind` says how their medians are compared."""

    name: str
    unit: str
    ours: Sequence[float]
    beside: str
    theirs: Sequence[float]
    kind: Literal["speed-up", "ratio", "difference"] = "ratio"

    @property
    def result(self) -> float:
        ours, theirs = statistics.median(self.ours), statistics.median(self.theirs)
        if self.kind == "difference":
            return ours - theirs
        return theirs / ours if self.kind == "speed-up" else ours / theirs

    def row(self) -> list[str]:
        shapes = {"speed-up": "{:.1f}x faster", "ratio": "{:.2f}x", "difference": "{:+.0f} ms"}
        return [
            self.name,
            _spread(self.ours, self.unit),
            self.beside,
            _spread(self.theirs, self.unit),
            shapes[self.kind].format(self.result),
        ]


def table(figures: Sequence[Figure]) -> str:
    """Markdown, aligned so that it reads in a terminal too."""
    rows = [["Figure", "Ours", "Beside", "Theirs", "Result"], *(f.row() for f in figures)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


async def alternate(count: int, *sides: Callable[[], Awaitable[float]]) -> list[list[float]]:
    """Samples of each side, taken in turns so that both meet the same load, after a warm-up."""
    rounds = [[await side() for side in sides] for _ in range(count + 1)]
    return [list(samples) for samples in zip(*rounds[1:], strict=True)]


def _spread(samples: Sequence[float], unit: str) -> str:
    """The median, and the quartiles in brackets."""

    def number(value: float) -> str:
        return f"{value:.0f}" if value >= 100 else f"{value:.3g}"

    text = f"{number(statistics.median(samples))} {unit}"
    if len(samples) > 1:
        low, _, high = statistics.quantiles(samples, method="inclusive")
        text += f" ({number(low)} to {number(high)})"
    return text
