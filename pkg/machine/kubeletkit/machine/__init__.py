"""The machine, and how its CPUs and NUMA nodes are shared out among pods."""

from kubeletkit.machine._capacity import allocatable, capacity
from kubeletkit.machine._cpu_manager import CpuManager
from kubeletkit.machine._machine import Machine, discover, simulate
from kubeletkit.machine._topology_manager import TopologyManager

__all__ = [
    "CpuManager",
    "Machine",
    "TopologyManager",
    "allocatable",
    "capacity",
    "discover",
    "simulate",
]
