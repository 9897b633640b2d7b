"""Keeps the record of exclusive CPUs, in memory and in `cpu_manager_state`."""

import collections
import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from kubeletkit.internal.convert import Via
from kubeletkit.internal.metrics import Gauge
from kubeletkit.internal.model import Json, uid
from kubeletkit.internal.model.cpuset import format_cpus, parse_cpus
from kubeletkit.internal.model.hints import Hint
from kubeletkit.internal.releases import Release, has
from kubeletkit.internal.store import Checkpoint, CorruptCheckpoint
from kubeletkit.machine._checkpoints import restoring, saving_grant, saving_release
from kubeletkit.machine._cpu_policy import NO_CPUS, Assignments, CpuPolicy, Cpus, in_use
from kubeletkit.machine._metrics import Alignments, Attempts
from kubeletkit.machine.config import ResourceConfig
from kubeletkit.machine.hardware import Machine
from kubeletkit.machine.topology_manager import HintProvider, Hints

_log = logging.getLogger(__name__)


class CpuManager(HintProvider):
    """Hands out exclusive CPUs. The caller writes the cpusets, unless the machine is simulated.

    Creating one restores the checkpoint under `root`. If that does not agree with the machine and
    the configuration, it raises KubeletKitError and leaves the file as it was.
    """

    def __init__(self, machine: Machine, config: ResourceConfig, root: Path) -> None:
        self._policy = CpuPolicy(machine, config)
        self._checkpoint = Checkpoint(root / "cpu_manager_state", kind="cpu-manager", version=1)
        with restoring("CPU", self._checkpoint.path):
            self._adopt(self._restore())
        if machine.simulated and self._policy.name == "static":
            _log.warning("the machine is simulated: exclusive CPUs are accounted, not applied")
        self._pinning = Attempts("cpu_manager_pinning", "give a container exclusive CPUs")
        self._alignments = Alignments()
        if self._policy.name == "static":
            self._alignments.declare("container", "physical_cpu")
            self._alignments.kept.add("container", "uncore_cache", amount=0)
        self.metrics = (*self._pinning.families, *self._alignments.families, *self._gauges())

    def follow(self, release: Release) -> None:
        """Choose CPUs as the kubelet of this release does."""
        self._policy.picker.distributes_within_socket = has("DistributesWithinSocket", release)

    def exclusive(self, pod_uid: str, container_name: str) -> Cpus:
        return self._assignments.get(pod_uid, {}).get(container_name, NO_CPUS)

    def cpuset(self, pod_uid: str, container_name: str) -> Cpus | None:
        """Where the container may run, or None for anywhere.

        The shared pool changes with each exclusive allocation and release.
        """
        return self.exclusive(pod_uid, container_name) or self._shared or None

    def allocatable(self) -> Cpus:
        return self._policy.allocatable()

    def hints(self, pod: Json, container: Json, numa_nodes: Sequence[int] = ()) -> Hints:
        return {"cpu": self._policy.hints(self._assignments, pod, container)}

    def pod_hints(self, pod: Json, numa_nodes: Sequence[int] = ()) -> Hints:
        return {"cpu": self._policy.pod_hints(self._assignments, pod)}

    async def assign(
        self, pod: Json, container: Json, hint: Hint, *, running: bool = False
    ) -> None:
        if not self._policy.wanted(pod, container):
            return
        by_core = self._policy.whole_cores_only
        with (
            self._pinning.counting(),
            self._alignments.counting("container", "physical_cpu", when=by_core),
        ):
            cpus = self._policy.choose(self._assignments, pod, container, hint.numa)
        if cpus == self.exclusive(uid(pod), container["name"]):
            return
        own = {**self._assignments.get(uid(pod), {}), container["name"]: cpus}
        assignments = {**self._assignments, uid(pod): own}
        with saving_grant("CPU"):
            self._save(assignments)
        self._adopt(assignments)
        if len({self._policy.machine.places[cpu].cache for cpu in cpus}) == 1:
            self._alignments.kept.add("container", "uncore_cache")

    def release(self, pod_uid: str) -> None:
        self.retain(self._assignments.keys() - {pod_uid})

    def retain(self, pod_uids: Collection[str]) -> None:
        """Releases the CPUs of every other pod."""
        kept = {pod: own for pod, own in self._assignments.items() if pod in pod_uids}
        if len(kept) == len(self._assignments):
            return
        self._adopt(kept)
        with saving_release("CPU"):
            self._save(kept)

    def _gauges(self) -> list[Gauge]:
        def taken() -> Cpus:
            return in_use(self._assignments)

        places = self._policy.machine.places
        return [
            Gauge(
                "kubelet_cpu_manager_shared_pool_size_millicores",
                "The CPUs that are neither reserved nor exclusive, in thousandths.",
                read=lambda: {(): 1000 * len(self.allocatable() - taken())},
            ),
            Gauge(
                "kubelet_cpu_manager_exclusive_cpu_allocation_count",
                "The CPUs that containers have to themselves.",
                read=lambda: {(): len(taken())},
            ),
            Gauge(
                "kubelet_cpu_manager_allocation_per_numa",
                "The exclusive CPUs of each NUMA node that has any.",
                "numa_node",
                read=lambda: collections.Counter((str(places[c].numa_node),) for c in taken()),
            ),
        ]

    def _adopt(self, assignments: Assignments) -> None:
        self._assignments = assignments
        self._shared = self._policy.shared(assignments)

    def _save(self, assignments: Assignments) -> None:
        self._checkpoint.save(
            {
                "policyName": self._policy.name,
                "defaultCpuSet": format_cpus(self._policy.shared(assignments)),
                "entries": {
                    pod: {container: format_cpus(cpus) for container, cpus in own.items()}
                    for pod, own in assignments.items()
                },
            }
        )

    def _restore(self) -> Assignments:
        saved = self._checkpoint.load_as(_Saved)
        if saved is None:
            self._save({})
            return {}
        if saved.policy_name != self._policy.name:
            raise CorruptCheckpoint(
                f'configured policy "{self._policy.name}" differs from '
                f'state checkpoint policy "{saved.policy_name}"'
            )
        if conflict := self._policy.conflict(saved.default_cpu_set, saved.entries):
            raise CorruptCheckpoint(conflict)
        return saved.entries


_Cpus = Annotated[frozenset[int], Via(str, parse_cpus)]


@dataclass(frozen=True)
class _Saved:
    policy_name: str
    default_cpu_set: _Cpus
    entries: dict[str, dict[str, _Cpus]]
