"""The memory policies as pure decisions: who gets memory of which NUMA nodes, and when to refuse.

A container gets one block of each type that it asks for, all on one set of NUMA nodes. The kernel
does not say how it spreads a block, so nodes that share one become a *group*, and are offered only
together until it has gone. Within a set, nodes are charged and credited in the order of their ids.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from kubeletkit.core import Quantity, Rejection, UsageError
from kubeletkit.internal.model import (
    Json,
    Resources,
    aggregate,
    all_containers,
    app_containers,
    init_containers,
    is_sidecar,
    requests,
    uid,
)
from kubeletkit.internal.model.hints import Hint, numa_hints
from kubeletkit.internal.model.hugepages import is_memory, resource_name
from kubeletkit.machine.config import ResourceConfig, held_back
from kubeletkit.machine.hardware import Machine
from kubeletkit.machine.topology_manager import Hints, check_width, may_be_pinned

Nodes = frozenset[int]
Pool = tuple[int, str]  # a NUMA node and a type


@dataclass(frozen=True)
class Block:
    """`size` bytes of `memory` or `hugepages-<size>`."""

    type: str
    size: int
    numa_nodes: Nodes


Blocks = Mapping[str, Sequence[Block]]  # of one pod, by container name


@dataclass(frozen=True)
class MemoryState:
    """`entries` are by pod UID. `groups` lists only the NUMA nodes that have a block."""

    free: Mapping[Pool, int]
    groups: Mapping[int, Nodes] = field(default_factory=dict)
    entries: Mapping[str, Blocks] = field(default_factory=dict)

    def room(self, nodes: Nodes, kind: str) -> int:
        return sum(self.free.get((node, kind), 0) for node in nodes)

    def keeps_groups(self, nodes: Nodes) -> bool:
        return all(self.groups.get(node, nodes) == nodes for node in nodes)

    def charged(self, blocks: Iterable[Block]) -> Self:
        free, groups = Counter(self.free), dict(self.groups)
        for block in blocks:
            due = block.size
            for node in sorted(block.numa_nodes):
                part = min(due, free[node, block.type])
                free[node, block.type] -= part
                due -= part
                groups[node] = block.numa_nodes
        return replace(self, free=free, groups=groups)


class MemoryPolicy:
    """`Static`, or `None`, under which nothing is allocatable and nobody is eligible."""

    def __init__(self, machine: Machine, config: ResourceConfig) -> None:
        """Raises UsageError if the reservation does not suit the policy or the machine."""
        self.name = config.memory_manager_policy
        self._nodes = machine.numa_nodes
        self.allocatable = _allocatable(machine, config) if self.name == "Static" else {}
        self._empty = MemoryState(self.allocatable)

    def restored(self, entries: Mapping[str, Blocks]) -> MemoryState:
        # Narrow blocks have the least choice, so they go first.
        blocks = sorted(_blocks(entries), key=lambda block: len(block.numa_nodes))
        return replace(self._empty.charged(blocks), entries=entries)

    def hints(self, state: MemoryState, pod: Json, container: Json) -> Hints:
        if held := state.entries.get(uid(pod), {}).get(container["name"]):
            return {block.type: [Hint(block.numa_nodes, preferred=True)] for block in held}
        if not self._needs_blocks(state, pod, container):
            return {}
        return self._offers(state, pod, _sizes(requests(container)))

    def pod_hints(self, state: MemoryState, pod: Json) -> Hints:
        if not self._needs_blocks(state, pod, all_containers(pod)[0]):
            return {}
        # Like the kubelet, this overlooks a type that no app container asks for.
        named = {kind for container in app_containers(pod) for kind in requests(container)}
        peak = {kind: n for kind, n in aggregate(pod, requests).items() if kind in named}
        return self._offers(state, pod, _sizes(peak))

    def allocate(self, state: MemoryState, pod: Json, container: Json, hint: Hint) -> MemoryState:
        """The state with the container's blocks. One that has some keeps them. Raises Rejection."""
        if not self._needs_blocks(state, pod, container):
            return state
        if any(n.milli % 1000 for kind, n in requests(container).items() if is_memory(kind)):
            raise _refusal("failed to represent quantity as int64")
        wanted = _sizes(requests(container))
        nodes = self._place(state, pod, wanted, hint)
        own = dict(state.entries.get(uid(pod), {}))
        due = dict(wanted)
        for name in _passing(pod):
            # What a later container takes over is no longer the init container's.
            kept = []
            for block in own.get(name, ()):
                reused = min(block.size, due.get(block.type, 0)) * (block.numa_nodes == nodes)
                if reused:
                    due[block.type] -= reused
                kept.append(replace(block, size=block.size - reused))
            if kept:
                own[name] = kept
        own[container["name"]] = [Block(kind, size, nodes) for kind, size in wanted.items()]
        state = state.charged(Block(kind, size, nodes) for kind, size in due.items())
        return replace(state, entries={**state.entries, uid(pod): own})

    def release(self, state: MemoryState, pod_uid: str, names: Collection[str]) -> MemoryState:
        """The state without the blocks of these containers."""
        own, free = state.entries[pod_uid], Counter(state.free)
        for block in (block for name in names for block in own[name]):
            due = block.size
            for pool in ((node, block.type) for node in sorted(block.numa_nodes)):
                part = min(due, self.allocatable.get(pool, 0) - free[pool])
                free[pool] += part
                due -= part
        entries = {**state.entries, pod_uid: {n: own[n] for n in own if n not in names}}
        if not entries[pod_uid]:
            del entries[pod_uid]
        in_use = {node for block in _blocks(entries) for node in block.numa_nodes}
        return MemoryState(free, {node: state.groups[node] for node in in_use}, entries)

    def _needs_blocks(self, state: MemoryState, pod: Json, container: Json) -> bool:
        """An init container that has none, before one that has some, has given its own back."""
        if self.name != "Static" or not may_be_pinned(pod):
            return False
        names = [each["name"] for each in all_containers(pod)]
        from_here = names[names.index(container["name"]) :]
        return not any(name in state.entries.get(uid(pod), ()) for name in from_here)

    def _offers(self, state: MemoryState, pod: Json, wanted: Mapping[str, int]) -> Hints:
        # Memory that fits nowhere has no opinion, so the pod is refused later, by `_place`.
        return dict.fromkeys(wanted, self._hints(state, pod, wanted) or None)

    def _hints(self, state: MemoryState, pod: Json, wanted: Mapping[str, int]) -> list[Hint]:
        own = state.entries.get(uid(pod), {})
        reusable: Counter[tuple[Nodes, str]] = Counter()
        for block in (block for name in _passing(pod) for block in own.get(name, ())):
            reusable[block.numa_nodes, block.type] += block.size

        def fits_when_empty(nodes: Nodes) -> bool:
            return all(self._empty.room(nodes, kind) >= size for kind, size in wanted.items())

        def fits_now(nodes: Nodes) -> bool:
            return state.keeps_groups(nodes) and all(
                state.room(nodes, kind) + reusable[nodes, kind] >= size
                for kind, size in wanted.items()
            )

        return numa_hints(self._nodes, fits_when_empty=fits_when_empty, fits_now=fits_now)

    def _place(self, state: MemoryState, pod: Json, wanted: Mapping[str, int], hint: Hint) -> Nodes:
        """The merged hint's nodes, or if they are too few, the best own hint that has them."""
        nodes = hint.numa
        if nodes is None or any(state.room(nodes, kind) < n for kind, n in wanted.items()):
            wider = {
                own.numa: own.preferred
                for own in self._hints(state, pod, wanted)
                if own.numa and own.numa.issuperset(nodes or ())
            }
            if not wider:
                raise _refusal(
                    "failed to find NUMA nodes to extend the current topology hint"
                    if nodes
                    else "failed to get the default NUMA affinity, "
                    "no NUMA nodes with enough memory is available"
                )
            # A preferred hint is also among the narrowest.
            best = min(wider, key=lambda each: (len(each), sorted(each, reverse=True)))
            if hint.preferred and not wider[best]:
                which = "extended" if nodes else "default"
                raise _refusal(f"failed to find the {which} preferred hint")
            return best
        if len(nodes) > 1 and not state.keeps_groups(nodes):
            raise _refusal("preferred hint violates NUMA node allocation")
        return nodes


def _blocks(entries: Mapping[str, Blocks]) -> list[Block]:
    return [block for own in entries.values() for blocks in own.values() for block in blocks]


def _sizes(asked: Resources) -> dict[str, int]:
    return {kind: asked[kind].value for kind in sorted(asked) if is_memory(kind)}


def _passing(pod: Json) -> list[str]:
    """The names of the ordinary init containers."""
    return [container["name"] for container in init_containers(pod) if not is_sidecar(container)]


def _refusal(cause: str) -> Rejection:
    return Rejection.unexpected(f"[memorymanager] {cause}")


def _allocatable(machine: Machine, config: ResourceConfig) -> dict[Pool, int]:
    check_width(machine, "memoryManagerPolicy: Static")
    _check_reservation(machine, config)
    pools = {}
    for number, node in machine.numa.items():
        pages = {resource_name(size): size * count for size, count in node.hugepages.items()}
        for kind, size in {"memory": node.memory - sum(pages.values()), **pages}.items():
            reserved = config.reserved_memory.get((number, kind), Quantity(0))
            if reserved.value > size:
                raise UsageError(
                    f"reservedMemory: NUMA node {number} has {Quantity.from_bytes(size)} of "
                    f"{kind}, so {reserved} cannot be reserved there"
                )
            pools[number, kind] = size - reserved.value
    return pools


def _check_reservation(machine: Machine, config: ResourceConfig) -> None:
    totals = {"memory": Quantity(0)}
    for (node, kind), amount in config.reserved_memory.items():
        if node not in machine.numa:
            raise UsageError(
                f"reservedMemory: the reserved memory configuration references a NUMA node {node} "
                "that does not exist on this machine"
            )
        totals[kind] = amount + totals.get(kind, Quantity(0))
    for kind, amount in totals.items():
        if amount != (expected := held_back(machine, config, kind)):
            raise UsageError(
                f'reservedMemory: the total amount "{amount}" of type "{kind}" is not equal to the '
                f'value "{expected}" determined by Node Allocatable feature, which is the sum of '
                "kubeReserved, systemReserved and evictionHard"
            )
    if not totals["memory"]:
        raise UsageError(
            "[memorymanager] you should specify the system reserved memory; "
            "set it in systemReserved, and say on which NUMA nodes in reservedMemory"
        )
