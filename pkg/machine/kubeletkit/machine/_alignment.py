"""The topology policies as a pure decision: from each resource's hints to one set of NUMA nodes."""

from collections.abc import Collection, Iterable, Sequence

from kubeletkit.core import Rejection
from kubeletkit.internal.model import Hint

_NO_OPINION = Hint(None, preferred=True)
_NOWHERE = Hint(None, preferred=False)


def align(
    policy: str, numa_nodes: Collection[int], offers: Iterable[Sequence[Hint] | None]
) -> frozenset[int] | None:
    """The NUMA nodes to allocate from, or None for any. Raises Rejection if the policy refuses.

    There is one offer for each resource: None for no opinion, and empty if it fits nowhere.
    """
    choices = [[_NO_OPINION] if offer is None else offer or [_NOWHERE] for offer in offers]
    if policy == "single-numa-node":
        choices = [
            [hint for hint in hints if hint.preferred and (not hint.numa or len(hint.numa) == 1)]
            for hints in choices
        ]
    everywhere = frozenset(numa_nodes)
    best = _best(choices, everywhere)
    if not best.preferred and policy != "best-effort":
        raise Rejection(
            "TopologyAffinityError", "Resources cannot be allocated with Topology locality"
        )
    return None if policy == "single-numa-node" and best.numa == everywhere else best.numa


def _best(choices: Sequence[Sequence[Hint]], everywhere: frozenset[int]) -> Hint:
    # Merging one resource at a time keeps at most two hints for each set of nodes, where trying
    # every combination would grow exponentially with the number of resources.
    merged = {_NO_OPINION}
    for hints in choices:
        merged = {both for a in merged for b in hints if (both := _merge(a, b))}
    # No narrower result can serve the resource that needs the most nodes.
    target = max(
        (min((len(hint.numa) for hint in hints if hint.numa), default=0) for hints in choices),
        default=0,
    )

    def rank(hint: Hint) -> tuple[bool, bool, int, int]:
        nodes = hint.numa or everywhere
        mask = sum(1 << node for node in nodes)
        if hint.preferred:
            return False, False, len(nodes), mask
        return True, len(nodes) > target, abs(len(nodes) - target), mask

    best = min(merged, key=rank, default=_NOWHERE)
    return Hint(best.numa or everywhere, best.preferred)


def _merge(a: Hint, b: Hint) -> Hint | None:
    preferred = a.preferred and b.preferred
    if a.numa is None or b.numa is None:
        return Hint(a.numa or b.numa, preferred)
    common = a.numa & b.numa
    return Hint(common, preferred and a.numa == b.numa) if common else None
