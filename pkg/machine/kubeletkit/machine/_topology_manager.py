"""Admits a pod's hardware: agrees on NUMA nodes, then has each provider allocate there."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from kubeletkit.core import Rejection, UsageError
from kubeletkit.internal.model import Hint, Json, all_containers, uid
from kubeletkit.machine._alignment import align
from kubeletkit.machine._config import ResourceConfig
from kubeletkit.machine._machine import Machine

MAX_NUMA_NODES = 8
"""The kubelet's limit: there is a hint for every subset of the nodes."""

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
