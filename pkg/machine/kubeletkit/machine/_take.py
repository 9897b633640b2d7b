"""Which CPUs a request gets: the kubelet's packed order.

Whole units go first, largest kind first, and each step prefers the fullest unit that will do.
That leaves large free units for large requests.
"""

from collections import Counter
from collections.abc import Collection, Mapping

from kubeletkit.machine.hardware import Machine

_Path = tuple[int, ...]  # from the upper level down to a core; a prefix names a larger unit


def take(machine: Machine, free: Collection[int], count: int) -> frozenset[int]:
    """Picks `count` of the `free` CPUs, of which there must be enough."""
    paths = _paths(machine)
    left = set(free)
    taken: set[int] = set()
    for depth in (1, 2, 3):
        units: dict[_Path, set[int]] = {}
        for cpu, path in paths.items():
            units.setdefault(path[:depth], set()).add(cpu)
        for unit in dict.fromkeys(paths[cpu][:depth] for cpu in _fullest_first(paths, left)):
            if units[unit] <= left and len(units[unit]) <= count - len(taken):
                taken |= units[unit]
                left -= units[unit]
    return frozenset(taken.union(_fullest_first(paths, left)[: count - len(taken)]))


def _paths(machine: Machine) -> dict[int, _Path]:
    places = machine.places
    sockets = {place.socket for place in places.values()}
    if len(sockets) >= len({place.numa_node for place in places.values()}):
        return {cpu: (at.numa_node, at.socket, at.core) for cpu, at in places.items()}
    return {cpu: (at.socket, at.numa_node, at.core) for cpu, at in places.items()}


def _fullest_first(paths: Mapping[int, _Path], free: Collection[int]) -> list[int]:
    """Orders CPUs by their unit at each level in turn: fewest free CPUs, then lowest id."""
    room = Counter(paths[cpu][:depth] for cpu in free for depth in (1, 2, 3))

    def rank(cpu: int) -> tuple[list[tuple[int, int]], int]:
        path = paths[cpu]
        return [(room[path[:depth]], path[depth - 1]) for depth in (1, 2, 3)], cpu

    return sorted(free, key=rank)
