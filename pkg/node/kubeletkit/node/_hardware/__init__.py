"""The machine, and how its CPUs and NUMA nodes are shared out among pods."""

from kubeletkit.node._hardware._capacity import allocatable, capacity
from kubeletkit.node._hardware._cpu_manager import CpuManager
from kubeletkit.node._hardware._machine import Machine, discover, simulate
from kubeletkit.node._hardware._topology_manager import TopologyManager

__all__ = [
    "CpuManager",
    "Machine",
    "TopologyManager",
    "allocatable",
    "capacity",
    "discover",
    "simulate",
]
