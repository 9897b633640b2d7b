"""Topology hints: the sets of NUMA nodes from which a request could be served."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Hint:
    """One way to place a request. `numa` is None for "anywhere"."""

    numa: frozenset[int] | None
    preferred: bool


def numa_hints(
    numa_nodes: Iterable[int],
    *,
    fits_when_empty: Callable[[frozenset[int]], bool],
    fits_now: Callable[[frozenset[int]], bool],
) -> list[Hint]:
    """A hint for each set of nodes that fits now, narrowest first.

    A hint is preferred if no narrower set could serve the request even on an empty machine.
    """
    nodes = sorted(numa_nodes)
    sets = [
        frozenset(chosen)
        for width in range(1, len(nodes) + 1)
        for chosen in itertools.combinations(nodes, width)
    ]
    narrowest = next((len(chosen) for chosen in sets if fits_when_empty(chosen)), len(nodes))
    return [Hint(chosen, len(chosen) == narrowest) for chosen in sets if fits_now(chosen)]
