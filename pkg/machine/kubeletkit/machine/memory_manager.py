"""Keeps the record of pinned memory and huge pages, in memory and in `memory_manager_state`."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from kubeletkit.internal.model import Json, all_containers, is_sidecar, uid
from kubeletkit.internal.model.hints import Hint
from kubeletkit.internal.store import Checkpoint, CorruptCheckpoint
from kubeletkit.machine._checkpoints import restoring, saving_grant, saving_release
from kubeletkit.machine._memory_policy import Block, MemoryPolicy, MemoryState
from kubeletkit.machine._metrics import Attempts
from kubeletkit.machine.config import ResourceConfig
from kubeletkit.machine.hardware import Machine
from kubeletkit.machine.topology_manager import HintProvider, Hints, may_be_pinned

__all__ = ["Block", "MemoryManager"]


class MemoryManager(HintProvider):
    """Hands out the memory of NUMA nodes. The caller confines the containers to those nodes.

    Creating one restores the checkpoint under `root`. If that does not agree with the machine and
    the configuration, it raises KubeletKitError and leaves the file as it was.
    """

    def __init__(self, machine: Machine, config: ResourceConfig, root: Path) -> None:
        self._policy = MemoryPolicy(machine, config)
        path = root / "memory_manager_state"
        self._checkpoint = Checkpoint(path, kind="memory-manager", version=1)
        with restoring("memory", path):
            self._state = self._restore()
        self._pinning = Attempts("memory_manager_pinning", "pin a container's memory")
        self.metrics = self._pinning.families

    def blocks(self, pod_uid: str, container_name: str) -> Sequence[Block]:
        return self._state.entries.get(pod_uid, {}).get(container_name, ())

    def allocatable(self) -> list[Block]:
        """One block for each NUMA node and type that has any, in use or not."""
        pools = sorted(self._policy.allocatable.items())
        return [Block(kind, size, frozenset({node})) for (node, kind), size in pools if size]

    def hints(self, pod: Json, container: Json, numa_nodes: Sequence[int] = ()) -> Hints:
        return self._policy.hints(self._state, pod, container)

    def pod_hints(self, pod: Json, numa_nodes: Sequence[int] = ()) -> Hints:
        return self._policy.pod_hints(self._state, pod)

    async def assign(
        self, pod: Json, container: Json, hint: Hint, *, running: bool = False
    ) -> None:
        if self._policy.name != "Static" or not may_be_pinned(pod):
            return
        with self._pinning.counting():
            state = self._policy.allocate(self._state, pod, container, hint)
        if state is not self._state:
            with saving_grant("memory"):
                self._save(state)
            self._state = state

    def starting(self, pod: Json, container_name: str) -> None:
        """Frees what is left to the ordinary init containers before this one: they have ended."""
        own = self._state.entries.get(uid(pod), {})
        if container_name not in own:
            return
        before = itertools.takewhile(lambda c: c["name"] != container_name, all_containers(pod))
        inits = pod["spec"].get("initContainers") or ()
        names = [c["name"] for c in before if c in inits and not is_sidecar(c) and c["name"] in own]
        if names:
            self._keep(self._policy.release(self._state, uid(pod), names))

    def release(self, pod_uid: str) -> None:
        self.retain(self._state.entries.keys() - {pod_uid})

    def retain(self, pod_uids: Collection[str]) -> None:
        """Releases the memory of every other pod."""
        state = self._state
        for pod_uid, own in self._state.entries.items():
            if pod_uid not in pod_uids:
                state = self._policy.release(state, pod_uid, own)
        if state is not self._state:
            self._keep(state)

    def _keep(self, state: MemoryState) -> None:
        self._state = state
        with saving_release("memory"):
            self._save(state)

    def _save(self, state: MemoryState) -> None:
        self._checkpoint.save(
            {
                "policyName": self._policy.name,
                "allocatable": _encoded(self.allocatable()),
                "entries": {
                    pod: {container: _encoded(blocks) for container, blocks in own.items()}
                    for pod, own in state.entries.items()
                },
            }
        )

    def _restore(self) -> MemoryState:
        saved = self._checkpoint.load_as(_Saved)
        if saved is None:
            self._save(empty := self._policy.restored({}))
            return empty
        if saved.policy_name != self._policy.name:
            raise CorruptCheckpoint(
                f'[memorymanager] configured policy "{self._policy.name}" differs from '
                f'state checkpoint policy "{saved.policy_name}"'
            )
        if _decoded(saved.allocatable) != self.allocatable():
            raise CorruptCheckpoint(
                "[memorymanager] the expected machine state is different from the real one"
            )
        known = {node for node, _ in self._policy.allocatable}
        for pod, own in saved.entries.items():
            for name, blocks in own.items():
                if not all(known.issuperset(block.numa_affinity) for block in blocks):
                    raise CorruptCheckpoint(
                        f"[memorymanager] (pod: {pod}, container: {name}) "
                        "the memory assignment uses the NUMA that does not exist"
                    )
        return self._policy.restored(
            {
                pod: {container: _decoded(blocks) for container, blocks in own.items()}
                for pod, own in saved.entries.items()
            }
        )


@dataclass(frozen=True)
class _SavedBlock:
    type: str
    size: int
    numa_affinity: list[int]

    def __post_init__(self) -> None:
        if self.size < 0 or not self.numa_affinity:
            raise ValueError("a block needs a NUMA node, and a size that is not negative")


@dataclass(frozen=True)
class _Saved:
    policy_name: str
    allocatable: list[_SavedBlock]
    entries: dict[str, dict[str, list[_SavedBlock]]]


def _encoded(blocks: Sequence[Block]) -> list[Json]:
    return [{"type": b.type, "size": b.size, "numaAffinity": sorted(b.numa_nodes)} for b in blocks]


def _decoded(blocks: Sequence[_SavedBlock]) -> list[Block]:
    return [Block(block.type, block.size, frozenset(block.numa_affinity)) for block in blocks]
