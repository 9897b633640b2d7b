"""Merges the resources' topology hints into the one that a container is placed by. No I/O.

The kubelet intersects every combination of one hint for each resource, and keeps the best result.
On 8 NUMA nodes that is 255 to the power of the number of resources. This gives the same answer:

- A result is preferred only if all its parts are the same preferred set. So the preferred results
  are the intersection of the resources' lists, and usually the search ends there.
- Otherwise it only matters which sets can come out. A result contains a set if all its parts do,
  so the number of such combinations is a product of one count for each resource. Inclusion and
  exclusion then leaves the number whose result is exactly that set. Both take 8 passes over 256
  numbers (the zeta and Möbius transforms).
"""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence

from kubeletkit.core import Rejection
from kubeletkit.internal.model.hints import Hint

Nodes = frozenset[int]
Distances = Mapping[int, Mapping[int, int]]


def merge(
    policy: str,
    numa_nodes: Sequence[int],
    offers: Iterable[Sequence[Hint] | None],
    distances: Distances | None = None,
) -> Hint:
    """The best hint. Raises Rejection if the policy refuses it.

    There is one offer for each resource: None for no opinion, and empty if it fits nowhere.
    With `distances`, the closer of two sets of one width is the better.
    """
    single, everywhere = policy == "single-numa-node", frozenset(numa_nodes)
    opinions = [offer for offer in offers if offer is not None]

    def rank(nodes: Nodes) -> tuple[int, int, list[int]]:
        apart = (
            sum(distances[a][b] for a in nodes for b in nodes) if distances and not single else 0
        )
        return len(nodes), apart, sorted(nodes, reverse=True)

    preferred = [
        {h.numa for h in hints if h.preferred and h.numa and not (single and len(h.numa) > 1)}
        for hints in opinions
    ]
    if agreed := set.intersection(*preferred) if preferred else {everywhere}:
        best = min(agreed, key=rank)
        return Hint(None if single and best == everywhere else best, preferred=True)
    if policy != "best-effort":
        raise Rejection(
            "TopologyAffinityError", "Resources cannot be allocated with Topology locality"
        )
    families = [[hint.numa or everywhere for hint in hints] for hints in opinions if hints]
    results = _intersections(sorted(everywhere), families) or [everywhere]
    # No narrower result can serve the resource that needs the most nodes.
    target = max((min(map(len, family)) for family in families), default=0)
    width = min(map(len, results), key=lambda n: (n > target, abs(n - target)))
    return Hint(min((nodes for nodes in results if len(nodes) == width), key=rank), preferred=False)


def _intersections(nodes: Sequence[int], families: Iterable[Iterable[Nodes]]) -> list[Nodes]:
    """Every set but the empty one that is the intersection of one set from each family."""
    subsets: list[Nodes] = [frozenset()]
    for node in nodes:
        subsets += [subset | {node} for subset in subsets]
    containing = [1] * len(subsets)
    for family in map(set, families):
        counts = _over_supersets([int(subset in family) for subset in subsets], operator.add)
        containing = list(map(operator.mul, containing, counts))
    exactly = _over_supersets(containing, operator.sub)
    return [subset for subset, ways in zip(subsets, exactly, strict=True) if subset and ways]


def _over_supersets(counts: list[int], combine: Callable[[int, int], int]) -> list[int]:
    """Adds to the count of each set those of its supersets, or undoes that.

    A position's bits say which nodes its set has. Each pass folds in the sets that have the lowest
    bit and moves that bit to the top, so after a pass for each node all are back in place.
    """
    for _ in range(len(counts).bit_length() - 1):
        lacking, having = counts[::2], counts[1::2]
        counts = [*map(combine, lacking, having), *having]
    return counts
