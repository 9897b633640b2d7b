"""Admits a pod's hardware: agrees on NUMA nodes, then allocates devices and CPUs from them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from kubeletkit.core import Rejection, UsageError
from kubeletkit.internal.model import Hint, Json, all_containers, uid
from kubeletkit.machine._alignment import align
from kubeletkit.machine._cpu_manager import CpuManager
from kubeletkit.machine._machine import Machine
from kubeletkit.node.config import KubeletConfig

MAX_NUMA_NODES = 8
"""The kubelet's limit: there is a hint for every subset of the nodes."""

_Offers = Mapping[str, Sequence[Hint] | None]


class Devices(Protocol):
    """The part of the device manager that admission uses."""

    def hints(self, pod: Json, container: Json, numa_nodes: Sequence[int], /) -> _Offers: ...

    def pod_hints(self, pod: Json, numa_nodes: Sequence[int], /) -> _Offers: ...

    async def allocate(
        self, pod: Json, container: Json, affinity: frozenset[int] | None, /, *, running: bool
    ) -> None: ...

    def release(self, pod_uid: str, /) -> None: ...


class TopologyManager:
    def __init__(
        self, machine: Machine, config: KubeletConfig, cpus: CpuManager, devices: Devices
    ) -> None:
        self._policy = config.topology_manager_policy
        self._scope = None if self._policy == "none" else config.topology_manager_scope
        self._nodes = machine.numa_nodes
        self._cpus = cpus
        self._devices = devices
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
                self._devices.release(uid(pod))
                self._cpus.release(uid(pod))
            raise

    async def _allocate(self, pod: Json, running: Collection[str]) -> None:
        # A running pod was aligned when it was admitted. Its plugins may not be back yet, and
        # their silence must not count against it.
        scope = None if running else self._scope
        affinity = None
        if scope == "pod":
            affinity = self._align(
                self._devices.pod_hints(pod, self._nodes), self._cpus.pod_hints(pod)
            )
        for container in all_containers(pod):
            if scope == "container":
                affinity = self._align(
                    self._devices.hints(pod, container, self._nodes),
                    self._cpus.hints(pod, container),
                )
            is_running = container["name"] in running
            await self._devices.allocate(pod, container, affinity, running=is_running)
            self._cpus.allocate(pod, container, affinity)

    def _align(self, devices: _Offers, cpus: _Offers) -> frozenset[int] | None:
        return align(self._policy, self._nodes, [*devices.values(), *cpus.values()])
