"""What release 68e12c3 stored still opens whole. Those files are never rewritten."""

from kubeletkit.machine.config import ResourceConfig
from kubeletkit.machine.cpu_manager import CpuManager
from kubeletkit.machine.hardware import simulate

POD = "0e425bd6-c48d-4c60-b07c-d329e8f4f343"


def test_the_cpu_managers_checkpoint(released):
    config = ResourceConfig(cpu_manager_policy="static", reserved_system_cpus=frozenset({0}))
    manager = CpuManager(simulate("2x2x1"), config, released)
    assert manager.exclusive(POD, "main") == {1}
    assert manager.cpuset("another", "main") == {0, 2, 3}
