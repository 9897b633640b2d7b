"""Admits a pod's hardware: agrees on NUMA nodes, then has each provider allocate there."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from kubeletkit.core import Rejection, UsageError
from kubeletkit.internal.model import Json, all_containers, uid
from kubeletkit.internal.model.hints import Hint
from kubeletkit.machine.config import ResourceConfig
from kubeletkit.machine.hardware import Machine

MAX_NUMA_NODES = 8
"""The kubelet's limit: there is a hint for every subset of the nodes."""

_NO_OPINION = Hint(None, preferred=True)
_NOWHERE = Hint(None, preferred=False)

Hints = Mapping[str, Sequence[Hint] | None]
"""By resource, the sets of NUMA nodes that it could come from. None is "no opinion"."""


class HintProvider:
    """A manager of resources that may lie on NUMA nodes. The defaults do nothing."""

    def hints(self, pod: Json, container: Json, numa_nodes: Sequence[int], /) -> Hints:
        """Called right before `allocate`, in container scope."""
        return {}

    def pod_hints(self, pod: Json, numa_nodes: Sequence[int], /) -> Hints:
        """Called once a pod, in pod scope, for the most that the pod needs at one time."""
        return {}

    async def allocate(
        self, pod: Json, container: Json, affinity: frozenset[int] | None, /, *, running: bool
    ) -> None:
        """Called for each container in start order. May repeat. `Rejection` refuses the pod."""

    def release(self, pod_uid: str, /) -> None:
        """Free what the pod holds, which may be nothing. Must not raise."""


class TopologyManager:
    def __init__(
        self, machine: Machine, config: ResourceConfig, providers: Sequence[HintProvider]
    ) -> None:
        self._policy = config.topology_manager_policy
        self._scope = None if self._policy == "none" else config.topology_manager_scope
        self._nodes = machine.numa_nodes
        self._providers = providers
        if self._scope and len(self._nodes) > MAX_NUMA_NODES:
            raise UsageError(
                f"topologyManagerPolicy: {self._policy} is unsupported on machines with more than "
                f"{MAX_NUMA_NODES} NUMA Nodes, and this one has {len(self._nodes)}"
            )

    async def admit(self, pod: Json, running: Collection[str] = ()) -> None:
        """Allocates for every container, or raises Rejection. Admit one pod at a time.

        `running` names the containers that outlived a restart of the node. Without any, a
        rejected pod holds nothing afterwards; with some, release it once they have stopped.
        """
        try:
            await self._allocate(pod, running)
        except Rejection:
            if not running:
                for provider in self._providers:
                    provider.release(uid(pod))
            raise

    async def _allocate(self, pod: Json, running: Collection[str]) -> None:
        # A running pod was aligned when it was admitted. Its plugins may not be back yet, and
        # their silence must not count against it.
        scope = None if running else self._scope
        providers, affinity = self._providers, None
        if scope == "pod":
            affinity = self._align(each.pod_hints(pod, self._nodes) for each in providers)
        for container in all_containers(pod):
            if scope == "container":
                affinity = self._align(p.hints(pod, container, self._nodes) for p in providers)
            is_running = container["name"] in running
            for provider in providers:
                await provider.allocate(pod, container, affinity, running=is_running)

    def _align(self, hints: Iterable[Hints]) -> frozenset[int] | None:
        offers = (offer for by_resource in hints for offer in by_resource.values())
        return align(self._policy, self._nodes, offers)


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
