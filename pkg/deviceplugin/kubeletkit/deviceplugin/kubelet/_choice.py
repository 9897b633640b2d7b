"""Which devices a container gets, and from which NUMA nodes it could get them. No I/O."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from kubeletkit.deviceplugin.kubelet._inventory import Place
from kubeletkit.internal.model.hints import Hint, numa_hints


@dataclass(frozen=True)
class Choice:
    """Devices that are settled, and the groups to make up the count from, best first."""

    count: int
    taken: tuple[str, ...]
    candidates: tuple[Collection[str], ...] = ()

    @property
    def is_open(self) -> bool:
        """Whether there is anything left for the plugin to have a preference about."""
        return len(self.taken) < self.count

    def offer(self) -> list[str]:
        return [*self.taken, *itertools.chain(*self.candidates)]

    def settle(self, preferred: Iterable[str] = ()) -> list[str]:
        """The final IDs. A preference outside the candidates is dropped, a short one topped up."""
        valid = (id_ for id_ in preferred if any(id_ in group for group in self.candidates))
        chosen = dict.fromkeys(self.taken)
        for id_ in itertools.chain(valid, *self.candidates):
            if len(chosen) == self.count:
                break
            chosen[id_] = None
        return list(chosen)


def choose(
    count: int,
    reusable: Sequence[str],
    free: Mapping[Place, Collection[str]],
    affinity: frozenset[int] | None,
) -> Choice:
    """Reuse first, then devices on the `affinity` nodes, then others, then those with no place."""
    taken = tuple(reusable[:count])
    if len(taken) == count:
        return Choice(count, taken)
    aligned: list[Collection[str]] = []
    unaligned: list[Collection[str]] = []
    unplaced: list[Collection[str]] = []
    for place, ids in free.items():
        if not place:
            unplaced.append(ids)
        else:
            (aligned if affinity and _touches(place, affinity) else unaligned).append(ids)
    if sum(map(len, aligned)) > count - len(taken):
        return Choice(count, taken, tuple(aligned))
    return Choice(count, (*taken, *itertools.chain(*aligned)), (*unaligned, *unplaced))


def device_hints(
    count: int,
    numa_nodes: Iterable[int],
    *,
    everything: Mapping[Place, int],
    available: Mapping[Place, int],
    reusable: Collection[Place] = (),
) -> list[Hint]:
    """The sets of nodes that can supply `count` devices, given how many are in each place."""
    pinned = [place for place in reusable if place is not None]

    def within(nodes: frozenset[int], sizes: Mapping[Place, int]) -> int:
        return sum(size for place, size in sizes.items() if _touches(place, nodes))

    def fits_now(nodes: frozenset[int]) -> bool:
        # Reusable devices are taken whatever the hint, so the hint must cover them.
        covered = all(_touches(place, nodes) for place in pinned)
        return covered and len(pinned) + within(nodes, available) >= count

    return numa_hints(
        numa_nodes,
        fits_when_empty=lambda nodes: within(nodes, everything) >= count,
        fits_now=fits_now,
    )


def _touches(place: Place, nodes: frozenset[int]) -> bool:
    return not nodes.isdisjoint(place or ())
