"""The machine, and how its CPUs and NUMA nodes are shared out among pods."""

from kubeletkit.machine._config import ResourceConfig, allocatable, capacity
from kubeletkit.machine._cpu_manager import CpuManager
from kubeletkit.machine._machine import Machine, discover, simulate
from kubeletkit.machine._topology_manager import HintProvider, Hints, TopologyManager

__all__ = [
    "CpuManager",
    "HintProvider",
    "Hints",
    "Machine",
    "ResourceConfig",
    "TopologyManager",
    "allocatable",
    "capacity",
    "discover",
    "simulate",
]
