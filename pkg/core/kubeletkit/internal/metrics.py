"""Counters, gauges and histograms for the node's `/metrics`, in Prometheus' text format.

prometheus_client cannot write the kubelet's names: it appends `_total` to every counter's. Whoever
counts owns the metric, and lists it in an attribute `metrics` for the node to collect.
"""

import abc
import bisect
import contextlib
import itertools
import operator
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import ClassVar, TypeAlias

Values: TypeAlias = tuple[str, ...]
"""One value for each of a metric's labels."""

DEFAULT_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


class Family(abc.ABC):
    """One metric. Without labels it starts at zero; with them, a series appears on first use."""

    kind: ClassVar[str]

    def __init__(self, name: str, help: str, *labels: str) -> None:
        self.name, self.help, self.labels = name, help, labels

    @abc.abstractmethod
    def lines(self) -> Iterable[str]: ...

    def _line(self, values: Values, number: float, suffix: str = "", **more: str) -> str:
        pairs = [*sorted(zip(self.labels, values, strict=True)), *more.items()]
        labels = ",".join(f'{key}="{value.translate(_ESCAPES)}"' for key, value in pairs)
        return f"{self.name}{suffix}{labels and f'{{{labels}}}'} {number}"


class Counter(Family):
    kind = "counter"

    def __init__(self, name: str, help: str, *labels: str) -> None:
        super().__init__(name, help, *labels)
        self._counts: dict[Values, int] = {} if labels else {(): 0}

    def add(self, *values: str, amount: int = 1) -> None:
        self._counts[values] = self._counts.get(values, 0) + amount

    def lines(self) -> Iterable[str]:
        return itertools.starmap(self._line, sorted(self._counts.items()))


class Gauge(Family):
    """`read` is called for each scrape, so a gauge costs nothing in between and cannot drift."""

    kind = "gauge"

    def __init__(
        self, name: str, help: str, *labels: str, read: Callable[[], Mapping[Values, int]]
    ) -> None:
        super().__init__(name, help, *labels)
        self._read = read

    def lines(self) -> Iterable[str]:
        return itertools.starmap(self._line, sorted(self._read().items()))


class Histogram(Family):
    kind = "histogram"

    def __init__(
        self, name: str, help: str, *labels: str, buckets: Sequence[float] = DEFAULT_BUCKETS
    ) -> None:
        super().__init__(name, help, *labels)
        self._buckets = buckets
        self._counts = defaultdict[Values, list[int]](lambda: [0] * (len(buckets) + 1))
        self._sums: dict[Values, float] = {} if labels else {(): 0}

    def observe(self, amount: float, *values: str) -> None:
        self._counts[values][bisect.bisect_left(self._buckets, amount)] += 1
        self._sums[values] = self._sums.get(values, 0) + amount

    @contextlib.contextmanager
    def timing(
        self,
        labels: Callable[[BaseException | None], Values] = lambda error: (),
        *,
        unit: float = 1,
    ) -> Iterator[None]:
        """Observe how many `unit` seconds the block takes. `labels` gets what it raised."""
        began, raised = time.perf_counter(), None
        try:
            yield
        except BaseException as error:
            raised = error
            raise
        finally:
            self.observe((time.perf_counter() - began) / unit, *labels(raised))
            del raised  # It refers to this frame.

    def lines(self) -> Iterable[str]:
        bounds = [*map(str, self._buckets), "+Inf"]
        for values, total in sorted(self._sums.items()):
            counts = self._counts[values]
            for bound, count in zip(bounds, itertools.accumulate(counts), strict=True):
                yield self._line(values, count, "_bucket", le=bound)
            yield self._line(values, total, "_sum")
            yield self._line(values, sum(counts), "_count")


def exposition(families: Iterable[Family]) -> str:
    """The families that have samples, by name. Two of one name must have different series."""
    page = []
    by_name = operator.attrgetter("name")
    for name, group in itertools.groupby(sorted(families, key=by_name), by_name):
        parts = list(group)
        if lines := [line for part in parts for line in part.lines()]:
            page += [f"# HELP {name} {parts[0].help}", f"# TYPE {name} {parts[0].kind}", *lines]
    return "".join(f"{line}\n" for line in page)
