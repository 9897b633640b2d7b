"""Files with a sound checksum and any content. Damaged ones are tested with `Checkpoint`."""

from hypothesis import example, given
from hypothesis import strategies as st

from kubeletkit.core import KubeletKitError, Quantity
from kubeletkit.internal.store import Checkpoint
from kubeletkit.machine.config import ResourceConfig
from kubeletkit.machine.cpu_manager import CpuManager
from kubeletkit.machine.hardware import NumaNode, assemble, simulate
from kubeletkit.machine.memory_manager import Block, MemoryManager

WORDS = ["", "a", "static", "0-3", "0,2", "3-1", "9", "2025-01-01T00:00:00+00:00"]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.sampled_from(WORDS), inner),
    max_leaves=8,
)
STATIC = ResourceConfig(cpu_manager_policy="static", reserved_system_cpus=frozenset({1}))
CPUS = {"policyName": "static", "defaultCpuSet": "1,3", "entries": {"a": {"a": "0,2"}}}


def altered(sound):
    return st.builds(lambda key, value: sound | {key: value}, st.sampled_from(list(sound)), VALUES)


@given(VALUES | altered(CPUS))
@example(CPUS)
def test_any_cpu_state_is_restored_or_refused_and_left_as_it_was(tmp_path_factory, data):
    path = tmp_path_factory.mktemp("root") / "cpu_manager_state"
    Checkpoint(path, kind="cpu-manager", version=1).save(data)
    before = path.read_bytes()
    try:
        manager = CpuManager(simulate("1x2x2"), STATIC, path.parent)
    except KubeletKitError:
        assert data != CPUS
        assert path.read_bytes() == before
    else:
        assert manager.exclusive("a", "a") == (set() if data is None else {0, 2})


BLOCK = {"type": "memory", "size": 9, "numaAffinity": [0]}
MEMORY = {"policyName": "Static", "allocatable": [BLOCK], "entries": {"a": {"a": [BLOCK]}}}


@given(
    VALUES | altered(MEMORY) | altered(BLOCK).map(lambda b: MEMORY | {"entries": {"a": {"a": [b]}}})
)
@example(MEMORY)
def test_any_memory_state_is_restored_or_refused_and_left_as_it_was(tmp_path_factory, data):
    path = tmp_path_factory.mktemp("root") / "memory_manager_state"
    Checkpoint(path, kind="memory-manager", version=1).save(data)
    before = path.read_bytes()
    machine = assemble([NumaNode(10, {}, (10,))], sockets=1, cores=1, threads=1)
    config = ResourceConfig(
        memory_manager_policy="Static",
        eviction_memory=Quantity(1),
        reserved_memory={(0, "memory"): Quantity(1)},
    )
    try:
        manager = MemoryManager(machine, config, path.parent)
    except KubeletKitError:
        assert data != MEMORY
        assert path.read_bytes() == before
    else:
        assert data != MEMORY or manager.blocks("a", "a") == [Block("memory", 9, frozenset({0}))]
        manager.retain(())
        assert not manager.blocks("a", "a")
