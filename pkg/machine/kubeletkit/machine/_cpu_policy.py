"""The CPU policies as pure decisions: who gets exclusive CPUs, which, and when to refuse."""

import itertools
import math
from collections.abc import Collection, Mapping

from kubeletkit.core import Quantity, Rejection, UsageError
from kubeletkit.internal.model import (
    Json,
    all_containers,
    init_containers,
    is_sidecar,
    pod_requests,
    requests,
    uid,
)
from kubeletkit.internal.model.cpuset import format_cpus
from kubeletkit.internal.model.hints import Hint, numa_hints
from kubeletkit.machine._take import CpuPicker
from kubeletkit.machine.config import ResourceConfig
from kubeletkit.machine.hardware import Machine
from kubeletkit.machine.topology_manager import may_be_pinned

Cpus = frozenset[int]
Assignments = Mapping[str, Mapping[str, Cpus]]  # by pod UID, then container name

NO_CPUS: Cpus = frozenset()


class CpuPolicy:
    """`static`, or `none`, under which nothing is reserved and nobody is eligible."""

    def __init__(self, machine: Machine, config: ResourceConfig) -> None:
        """Raises UsageError if the reservation does not suit the policy or the machine."""
        self.machine = machine
        self.name = config.cpu_manager_policy
        self.whole_cores_only = config.full_pcpus_only
        self.strict_reservation = config.strict_cpu_reservation
        self.by_socket = config.align_by_socket
        self.picker = CpuPicker(machine, config)
        if self.by_socket and self.picker.sockets > len(self.picker.on_node):
            raise UsageError(
                "cpuManagerPolicyOptions: align by socket is not compatible with hardware where "
                "number of sockets are more than number of NUMA"
            )
        reserved = config.reserved_system_cpus
        if not reserved <= machine.cpus:
            raise UsageError(
                f"reservedSystemCPUs: {format_cpus(reserved)} is not a subset of "
                f"online-cpus: {format_cpus(machine.cpus)}"
            )
        if self.name == "none":
            self.reserved = NO_CPUS
            return
        count = config.reserved("cpu").value
        if not count:
            raise UsageError(
                "[cpumanager] the static policy requires systemreserved.cpu + kubereserved.cpu "
                "to be greater than zero; set one of them, or reservedSystemCPUs"
            )
        if count > len(machine.cpus):
            raise UsageError(
                f"[cpumanager] unable to reserve the required amount of CPUs: kubeReserved and "
                f"systemReserved ask for {count}, and the machine has {len(machine.cpus)}"
            )
        self.reserved = reserved or self.picker.take(machine.cpus, count)

    def allocatable(self) -> Cpus:
        return self.machine.cpus - self.reserved if self.name == "static" else NO_CPUS

    def shared(self, assignments: Assignments) -> Cpus:
        """Where containers without exclusive CPUs run."""
        if self.name != "static":
            return NO_CPUS
        pool = self.allocatable() if self.strict_reservation else self.machine.cpus
        return pool - in_use(assignments)

    def wanted(self, pod: Json, container: Json) -> int:
        """How many exclusive CPUs the container is entitled to."""
        if self.name != "static" or not may_be_pinned(pod):
            return 0
        cpus, fraction = divmod(requests(container)["cpu"].milli, 1000)
        return 0 if fraction else cpus

    def hints(self, assignments: Assignments, pod: Json, container: Json) -> list[Hint] | None:
        """Where the container's CPUs could come from, or None if it gets none."""
        if not (count := self.wanted(pod, container)):
            return None
        own = assignments.get(uid(pod), {})
        if held := own.get(container["name"]):
            return self._hints(count, held, NO_CPUS)
        return self._hints(count, self._free(assignments), _reusable(pod, own))

    def pod_hints(self, assignments: Assignments, pod: Json) -> list[Hint] | None:
        """Where the most CPUs that the pod ever uses at once could come from."""
        if not (count := self._peak(pod)):
            return None
        held = NO_CPUS.union(*assignments.get(uid(pod), {}).values())
        return self._hints(count, self._free(assignments), held)

    def choose(
        self, assignments: Assignments, pod: Json, container: Json, affinity: Cpus | None
    ) -> Cpus:
        """The container's exclusive CPUs, from the `affinity` NUMA nodes as far as they go.

        A container keeps what it has. Raises Rejection.
        """
        own = assignments.get(uid(pod), {})
        if held := own.get(container["name"]):
            return held
        if not (count := self.wanted(pod, container)):
            return NO_CPUS
        free = self._free(assignments)
        if self.whole_cores_only:
            # The kubelet only counts. It may still hand out the sibling of a reserved CPU.
            physical = free - self.machine.whole_cores(self.reserved)
            _check_whole_cores(count, len(physical), self.machine.threads_per_core)
        candidates = free | _reusable(pod, own)
        near = candidates & self._near(affinity or ())
        chosen = self.picker.take(near, min(count, len(near)))
        return chosen | self.picker.take(candidates - chosen, count - len(chosen))

    def conflict(self, shared: Cpus, assignments: Assignments) -> str | None:
        """Why a saved state cannot be carried on with this machine and reservation, if so."""
        if self.name != "static":
            return None
        pool = f'defaultCpuSet: "{format_cpus(shared)}"'
        if self.strict_reservation and (clash := self.reserved & shared):
            return f'some of strictly reserved cpus: "{format_cpus(clash)}" are present in {pool}'
        if not self.strict_reservation and not self.reserved <= shared:
            return f'not all reserved cpus: "{format_cpus(self.reserved)}" are present in {pool}'
        for pod_uid, containers in assignments.items():
            for container, cpus in containers.items():
                if cpus & shared:
                    return (
                        f'pod: {pod_uid}, container: {container} cpuset: "{format_cpus(cpus)}" '
                        f'overlaps with default cpuset "{format_cpus(shared)}"'
                    )
        expected, known = self.shared({}), shared | in_use(assignments)
        if expected != known:
            return (
                f'current set of available CPUs "{format_cpus(expected)}" '
                f'doesn\'t match with CPUs in state "{format_cpus(known)}"'
            )
        return None

    def _free(self, assignments: Assignments) -> Cpus:
        return self.allocatable() - in_use(assignments)

    def _near(self, nodes: Collection[int]) -> Cpus:
        if self.by_socket:
            socket_of = self.picker.socket_of
            sockets = {socket_of.get(node) for node in nodes}
            nodes = [node for node, socket in socket_of.items() if socket in sockets]
        return self.machine.cpus_on(nodes)

    def _peak(self, pod: Json) -> int:
        counts = {c["name"]: self.wanted(pod, c) for c in all_containers(pod)}
        exclusive_only = {
            group: [
                {**container, "resources": {"requests": {"cpu": counts[container["name"]]}}}
                for container in pod["spec"].get(group) or []
            ]
            for group in ("initContainers", "containers")
        }
        return pod_requests({"spec": exclusive_only}).get("cpu", Quantity(0)).value

    def _hints(self, count: int, free: Cpus, required: Cpus) -> list[Hint]:
        on_node = self.picker.on_node
        room = {node: len(cpus & (free | required)) for node, cpus in on_node.items()}
        needed = {self.machine.places[cpu].numa_node for cpu in required}
        hints = numa_hints(
            on_node,
            fits_when_empty=lambda nodes: sum(len(on_node[node]) for node in nodes) >= count,
            fits_now=lambda nodes: needed <= nodes and sum(room[node] for node in nodes) >= count,
        )
        return self._prefer_sockets(hints, count) if self.by_socket else hints

    def _prefer_sockets(self, hints: list[Hint], count: int) -> list[Hint]:
        """Also prefers any hint within as few sockets as the narrowest could be."""
        on_node, socket_of = self.picker.on_node, self.picker.socket_of
        largest_first = sorted(map(len, on_node.values()), reverse=True)
        narrowest = 1 + sum(total < count for total in itertools.accumulate(largest_first))
        sockets = math.ceil(narrowest / (len(on_node) // self.picker.sockets))
        return [
            Hint(h.numa, h.preferred or len({socket_of[node] for node in h.numa or ()}) == sockets)
            for h in hints
        ]


def in_use(assignments: Assignments) -> Cpus:
    return NO_CPUS.union(*(cpus for pod in assignments.values() for cpus in pod.values()))


def _reusable(pod: Json, own: Mapping[str, Cpus]) -> Cpus:
    """What the pod's ordinary init containers hold, and no long-running container has taken."""
    passing = {c["name"] for c in init_containers(pod) if not is_sidecar(c)}
    offered = NO_CPUS.union(*(cpus for name, cpus in own.items() if name in passing))
    return offered.difference(*(cpus for name, cpus in own.items() if name not in passing))


def _check_whole_cores(count: int, available: int, threads: int) -> None:
    if count % threads:
        problem = f"requested {count} cpus not multiple cpus per core = {threads}"
    elif count > available:
        problem = (
            f"not enough free physical CPUs: available physical CPUs = {available}, "
            f"requested CPUs = {count}, CPUs per core = {threads}"
        )
    else:
        return
    raise Rejection("SMTAlignmentError", f"SMT Alignment Error: {problem}")
