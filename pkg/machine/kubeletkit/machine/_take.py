"""Which CPUs a request gets: the kubelet's order, under each option of the static policy.

Packing takes whole units first, largest kind first, and each step prefers the fullest unit that
will do. That leaves large free units for large requests. The options add a step for uncore caches,
drop the one for cores, or first split the request evenly among NUMA nodes.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TypeVar

from kubeletkit.core import Rejection
from kubeletkit.machine.config import ResourceConfig
from kubeletkit.machine.hardware import Machine

K = TypeVar("K")
_Path = tuple[int, ...]  # from the upper level down to a core; a prefix names a larger unit
_Step = Callable[[frozenset[int], int], Collection[int]]
_UPPER, _LOWER, _CORE = _DEPTHS = 1, 2, 3


class CpuPicker:
    def __init__(self, machine: Machine, config: ResourceConfig) -> None:
        self._config = config
        self._places = places = machine.places
        self._threads = machine.threads_per_core
        self.on_node = _grouped(places, lambda cpu: places[cpu].numa_node)
        """The CPUs of each NUMA node that has any."""
        self.socket_of = {place.numa_node: place.socket for place in places.values()}
        self.sockets = len({place.socket for place in places.values()})
        self.distributes_within_socket = False
        """Whether a split among NUMA nodes would rather stay in one socket than be even."""
        numa_first = self.sockets >= len(self.on_node)
        self._paths = {
            cpu: (at.numa_node, at.socket, at.core)
            if numa_first
            else (at.socket, at.numa_node, at.core)
            for cpu, at in places.items()
        }
        self._units = {depth: self._units_at(depth) for depth in _DEPTHS}
        self._caches = _grouped(places, lambda cpu: places[cpu].cache)

    def take(self, free: frozenset[int], count: int) -> frozenset[int]:
        """Picks `count` of the `free` CPUs. Raises Rejection if there are too few."""
        if count > len(free):
            raise Rejection.unexpected(
                "not enough cpus available to satisfy request: "
                f"requested={count}, available={len(free)}"
            )
        if not (count and self._config.distribute_cpus_across_numa):
            return self._pack(free, count)
        taken: frozenset[int] = frozenset()
        for node, size in self._distribute(free, count):
            taken |= self._pack((free - taken) & self.on_node[node], size)
        return taken or self._pack(free, count)

    def _pack(self, free: frozenset[int], count: int) -> frozenset[int]:
        steps: list[_Step] = [partial(self._whole_units, depth) for depth in (_UPPER, _LOWER)]
        if self._config.prefer_align_cpus_by_uncorecache:
            steps.append(self._by_cache)
        if self._config.distribute_cpus_across_cores:
            steps.append(self._threads_by_socket)
        else:
            steps += [partial(self._whole_units, _CORE), self._threads_by_core]
        taken: frozenset[int] = frozenset()
        for step in steps:
            if len(taken) < count:
                taken = taken.union(step(free - taken, count - len(taken)))
        return taken

    # The steps of packing. Each gives at most `count` CPUs, and the last exactly that many.

    def _by_cache(self, free: frozenset[int], count: int) -> Collection[int]:
        taken: set[int] = set()
        for cache in self._fullest_caches(free):
            if count - len(taken) >= len(self._places) // len(self._caches):
                left = free - taken
                taken |= _whole(self._fullest_caches(left), left, count - len(taken))
            if rest := self._all_from((free - taken) & cache, count - len(taken)):
                return taken.union(rest)
        return taken

    def _threads_by_core(self, free: frozenset[int], count: int) -> Collection[int]:
        return self._fullest_first(free)[:count]

    def _threads_by_socket(self, free: frozenset[int], count: int) -> Collection[int]:
        sockets = _grouped(self._fullest_first(free), lambda cpu: self._places[cpu].socket)
        return [cpu for cpus in sockets.values() for cpu in sorted(cpus)][:count]

    def _units_at(self, depth: int) -> dict[_Path, frozenset[int]]:
        return _grouped(self._places, lambda cpu: self._paths[cpu][:depth])

    def _whole_units(self, depth: int, free: frozenset[int], count: int) -> set[int]:
        if not any(len(unit) <= count and unit <= free for unit in self._units[depth].values()):
            return set()
        paths = dict.fromkeys(self._paths[cpu][:depth] for cpu in self._fullest_first(free))
        return _whole((self._units[depth][path] for path in paths), free, count)

    def _all_from(self, free: frozenset[int], count: int) -> list[int]:
        """`count` CPUs from as few of the first cores as could hold them, or else none."""
        cores = _grouped(free, lambda cpu: self._places[cpu].core)
        first = sorted(cores)[: math.ceil(count / self._threads)]
        cpus = sorted(cpu for core in first for cpu in cores[core])
        if count % 2 and len(cpus) > count:
            cpus.pop()
        return cpus if len(cpus) == count else []

    def _fullest_first(self, free: frozenset[int]) -> list[int]:
        """Orders CPUs by their unit at each level in turn: fewest free CPUs, then lowest id."""
        room = Counter(self._paths[cpu][:depth] for cpu in free for depth in _DEPTHS)

        def rank(cpu: int) -> tuple[int, ...]:
            upper, lower, core = path = self._paths[cpu]
            return room[path[:1]], upper, room[path[:2]], lower, room[path], core, cpu

        return sorted(free, key=rank)

    def _fullest_nodes(self, free: frozenset[int]) -> dict[int, frozenset[int]]:
        return _grouped(self._fullest_first(free), lambda cpu: self._places[cpu].numa_node)

    def _fullest_caches(self, free: frozenset[int]) -> list[frozenset[int]]:
        room = Counter(self._places[cpu].cache for cpu in free)
        return [
            self._caches[cache]
            for cpus in self._fullest_nodes(free).values()
            for cache in sorted({self._places[c].cache for c in cpus}, key=lambda c: (room[c], c))
        ]

    def _distribute(self, free: frozenset[int], count: int) -> list[tuple[int, int]]:
        """How many CPUs to take from which NUMA node, in turn. Empty if no split is even."""
        group = self._threads if self._config.full_pcpus_only else 1
        if count % group:
            return []
        room = {node: len(cpus) for node, cpus in self._fullest_nodes(free).items()}
        by_socket = self._config.align_by_socket and self.distributes_within_socket

        def rank(split: Sequence[tuple[int, int]]) -> tuple[bool, int]:
            left = dict(room)
            for node, size in split:
                left[node] -= size
            scattered = by_socket and len({self.socket_of[node] for node, _ in split}) > 1
            return scattered, _imbalance(left.values())

        groups_on_node = math.ceil(len(self._places) / group / len(self.on_node))
        for width in range(math.ceil(count / group / groups_on_node), count // group + 1):
            splits = (
                split
                for nodes in itertools.combinations(room, width)
                for split in _splits({n: room[n] // group for n in nodes}, count, group, by_socket)
            )
            if best := min(splits, key=rank, default=None):
                return best
        return []


def _splits(
    groups: Mapping[int, int], count: int, group: int, lenient: bool
) -> Iterator[list[tuple[int, int]]]:
    """The ways for nodes with so many free `groups` to give equal parts, and some the remainder.

    If `lenient`, the equal part is no more than the fullest of them has.
    """
    part = count // group // len(groups)
    if part > (least := min(groups.values())):
        if not lenient:
            return
        part = least
    equal = [(node, part * group) for node in groups]
    remainder = count // group - part * len(groups)
    if not remainder:
        yield equal
        return
    spare = [node for node in groups if groups[node] > part]
    for width in range(len(spare), 0, -1):
        for givers in itertools.combinations(spare, width):
            rounds = range(part, part + remainder)
            turns = [(node, group) for given in rounds for node in givers if groups[node] > given]
            if len(turns) >= remainder:
                yield equal + turns[:remainder]


def _imbalance(counts: Collection[int]) -> int:
    """The standard deviation in thousandths. The kubelet's rounding decides what is a tie."""
    mean = math.floor(sum(counts) / len(counts) * 1000 + 0.5) / 1000
    return math.floor(math.sqrt(sum((n - mean) ** 2 for n in counts) / len(counts)) * 1000 + 0.5)


def _whole(units: Iterable[frozenset[int]], free: frozenset[int], count: int) -> set[int]:
    """Each unit in turn that is all free, and no larger than what is still needed."""
    taken: set[int] = set()
    for unit in units:
        if unit <= free and len(unit) <= count - len(taken):
            taken |= unit
    return taken


def _grouped(cpus: Iterable[int], key: Callable[[int], K]) -> dict[K, frozenset[int]]:
    """In the order of each group's first CPU."""
    groups: dict[K, list[int]] = {}
    for cpu in cpus:
        groups.setdefault(key(cpu), []).append(cpu)
    return {name: frozenset(members) for name, members in groups.items()}
