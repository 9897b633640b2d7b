"""Admits a pod's hardware: agrees on NUMA nodes, then has each provider allocate there."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from kubeletkit.core import Rejection, UsageError
from kubeletkit.internal.metrics import Counter, Family, Histogram
from kubeletkit.internal.model import Json, all_containers, has_pod_level, qos_class, uid
from kubeletkit.internal.model.hints import Hint
from kubeletkit.machine._merge import merge
from kubeletkit.machine._metrics import Alignments, Attempts
from kubeletkit.machine.config import ResourceConfig
from kubeletkit.machine.hardware import Machine

MAX_NUMA_NODES = 16
"""The most for which hints are made, since there is one for every subset of the nodes."""

UNALIGNED = Hint(None, preferred=False)

Hints = Mapping[str, Sequence[Hint] | None]
"""By resource, the sets of NUMA nodes that it could come from. None is "no opinion"."""


class HintProvider:
    """A manager of resources that may lie on NUMA nodes. The defaults do nothing."""

    metrics: Sequence[Family] = ()

    def hints(self, pod: Json, container: Json, numa_nodes: Sequence[int], /) -> Hints:
        """Called right before `assign`, in container scope."""
        return {}

    def pod_hints(self, pod: Json, numa_nodes: Sequence[int], /) -> Hints:
        """Called once a pod, in pod scope, for the most that the pod needs at one time."""
        return {}

    async def assign(self, pod: Json, container: Json, hint: Hint, /, *, running: bool) -> None:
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
        if self._scope:
            if len(self._nodes) > config.max_allowable_numa_nodes:
                raise UsageError(
                    f"topologyManagerPolicy: {self._policy} is unsupported on machines with more "
                    f"than {config.max_allowable_numa_nodes} NUMA Nodes, and this one has "
                    f"{len(self._nodes)}; the option max-allowable-numa-nodes raises the limit"
                )
            check_width(machine, f"topologyManagerPolicy: {self._policy}")
        self._distances = {
            number: dict(zip(self._nodes, node.distances, strict=True))
            for number, node in machine.numa.items()
            if config.prefer_closest_numa_nodes
        }
        self._admissions = Attempts("topology_manager_admission", "admit a pod")
        self._duration = Histogram(
            "kubelet_topology_manager_admission_duration_ms",
            "How long it took to give a pod its devices, CPUs and memory.",
            buckets=[0.05 * 2**step for step in range(15)],
        )
        self._alignments = Alignments()
        for scope in ("container", "pod") if self._scope else ():
            self._alignments.declare(scope, "numa_node")
        self.metrics = (*self._admissions.families, self._duration, *self._alignments.families)

    async def admit(self, pod: Json, running: Collection[str] = ()) -> None:
        """Allocates for every container, or raises Rejection. Admit one pod at a time.

        `running` names the containers that outlived a restart of the node. Without any, a
        rejected pod holds nothing afterwards; with some, release it once they have stopped.
        """
        try:
            # Under the policy `none`, a kubelet counts no errors.
            with (
                self._admissions.counting(errors=bool(self._scope)),
                self._duration.timing(unit=0.001),
            ):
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
        providers, hint = self._providers, UNALIGNED
        if scope == "pod":
            hint = self._align(each.pod_hints(pod, self._nodes) for each in providers)
        for container in all_containers(pod):
            if scope == "container":
                hint = self._align(p.hints(pod, container, self._nodes) for p in providers)
            is_running = container["name"] in running
            for provider in providers:
                await provider.assign(pod, container, hint, running=is_running)
            if scope == "container":
                self._count(self._alignments.kept)
        if scope == "pod":
            self._count(self._alignments.kept)

    def _align(self, hints: Iterable[Hints]) -> Hint:
        offers = (offer for by_resource in hints for offer in by_resource.values())
        try:
            return merge(self._policy, self._nodes, offers, self._distances)
        except Rejection:
            self._count(self._alignments.failed)
            raise

    def _count(self, alignments: Counter) -> None:
        if self._scope and self._policy == "single-numa-node":  # No other guarantees alignment.
            alignments.add(self._scope, "numa_node")


def may_be_pinned(pod: Json) -> bool:
    """Whether the static policies give the pod's containers CPUs and memory of their own."""
    return not has_pod_level(pod) and qos_class(pod) == "Guaranteed"


def check_width(machine: Machine, setting: str) -> None:
    """Raises UsageError, naming the `setting` that needs hints, if there would be too many."""
    if len(machine.numa_nodes) > MAX_NUMA_NODES:
        raise UsageError(
            f"{setting}: the built-in node weighs every set of NUMA nodes, which it does for up to "
            f"{MAX_NUMA_NODES}, and this machine has {len(machine.numa_nodes)}"
        )
