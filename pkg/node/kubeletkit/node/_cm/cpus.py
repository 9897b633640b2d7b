"""CPUs as a resource of the container manager: keeps containers on the CPUs that are theirs."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from kubeletkit.core import KubeletKitError
from kubeletkit.internal.model import Json, all_containers, uid
from kubeletkit.machine.config import ResourceConfig
from kubeletkit.machine.cpu_manager import CpuManager
from kubeletkit.machine.hardware import Machine
from kubeletkit.node._cm.resource_manager import ResourceManager
from kubeletkit.podresources.numa import Cpu, note_simulated_topology
from kubeletkit.runtime import RunContainerOptions, Runtime

log = logging.getLogger(__name__)


class Cpus(CpuManager, ResourceManager):
    def __init__(self, machine: Machine, config: ResourceConfig, root: Path) -> None:
        super().__init__(machine, config, root)
        self._pins = config.cpu_manager_policy == "static" and not machine.simulated
        self._pinned: dict[tuple[str, str], frozenset[int] | None] = {}
        places = machine.places.items() if machine.simulated else ()
        cpus = [Cpu(cpu, p.numa_node, p.socket, p.core, p.cache) for cpu, p in places]
        note_simulated_topology(root, cpus)

    async def add_run_options(
        self, pod: Json, container: Json, options: RunContainerOptions
    ) -> RunContainerOptions:
        cpus = self.cpuset(uid(pod), container["name"])
        return replace(options, cpus=cpus) if self._pins else options

    def reconcile(
        self, runtime: Runtime, pods: Iterable[Json], started: tuple[str, str] | None
    ) -> None:
        """Move each container whose CPU set has changed, and the one that has just `started`."""
        if not self._pins:
            return
        before, self._pinned = self._pinned, {}
        for key in ((uid(pod), each["name"]) for pod in pods for each in all_containers(pod)):
            cpus = self.cpuset(*key)
            try:
                if cpus and (key == started or cpus != before.get(key)):
                    runtime.update_cpuset(*key, cpus)
                self._pinned[key] = cpus
            except (KubeletKitError, OSError) as error:
                log.warning("cannot set the CPUs in pod %s of %s: %s", *key, error)
