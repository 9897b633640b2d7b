"""Memory as resources of the container manager: its NUMA nodes, and limits on huge pages."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from kubeletkit.internal.model import Json, limits, pod_level, pod_requests, requests, uid
from kubeletkit.internal.model.hints import Hint
from kubeletkit.internal.model.hugepages import by_page_size
from kubeletkit.machine.config import ResourceConfig
from kubeletkit.machine.hardware import Machine
from kubeletkit.machine.memory_manager import MemoryManager
from kubeletkit.node._cm.resource_manager import ResourceManager
from kubeletkit.runtime import RunContainerOptions

log = logging.getLogger(__name__)


class Memory(MemoryManager, ResourceManager):
    def __init__(self, machine: Machine, config: ResourceConfig, root: Path) -> None:
        super().__init__(machine, config, root)
        self._pins = not machine.simulated
        if machine.simulated and config.memory_manager_policy == "Static":
            log.warning("the machine is simulated: memory's NUMA nodes are accounted, not applied")

    async def add_run_options(
        self, pod: Json, container: Json, options: RunContainerOptions
    ) -> RunContainerOptions:
        self.starting(pod, container["name"])
        blocks = self.blocks(uid(pod), container["name"])
        return replace(options, mems=blocks[0].numa_nodes) if blocks and self._pins else options


@dataclass
class HugePages(ResourceManager):
    """The fit check counts them and `Memory` places them, so all that is left is to limit them."""

    machine: Machine
    event: Callable[[Json, str, str, str], None]

    async def assign(self, pod: Json, container: Json, hint: Hint, *, running: bool) -> None:
        asked = by_page_size(pod_level(pod, "limits") | requests(container))
        if self.machine.simulated and not running and any(map(asked.get, self.machine.hugepages)):
            message = (
                "The machine is simulated: huge pages are accounted, but none can be mapped, "
                "and a HugePages volume is an ordinary directory"
            )
            self.event(pod, "Normal", "SimulatedHugePages", message)

    async def add_run_options(
        self, pod: Json, container: Json, options: RunContainerOptions
    ) -> RunContainerOptions:
        asked = by_page_size(pod_level(pod, "limits") | limits(container))
        return replace(options, hugepages=self._limits(asked))

    def pod_limits(self, pod: Json) -> dict[int, int]:
        return self._limits(by_page_size(pod_requests(pod)))

    def _limits(self, asked: dict[int, int]) -> dict[int, int]:
        """One for every size that the machine has, since no limit would allow any amount."""
        sizes = () if self.machine.simulated else self.machine.hugepages
        return {size: asked.get(size, 0) for size in sizes}
