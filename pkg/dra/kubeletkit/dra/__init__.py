"""Write a Dynamic Resource Allocation driver: subclass `Driver`, and call `run()`."""

from kubeletkit.dra._attributes import Version
from kubeletkit.dra._capacity import Capacity
from kubeletkit.dra._claim import AllocatedDevice, Claim
from kubeletkit.dra._device import CounterSet, Device, Taint
from kubeletkit.dra._driver import Driver
from kubeletkit.dra._pool import NetworkPool
from kubeletkit.dra._provider import Options, Provider, run, serve
from kubeletkit.dra._status import Condition, DeviceStatus, NetworkData
from kubeletkit.dra._sysfs import pci_attributes
from kubeletkit.internal.cdi import CdiError, ContainerEdits, DeviceNode, Hook, Mount
from kubeletkit.internal.hooks import HookError

__all__ = [
    "AllocatedDevice",
    "Capacity",
    "CdiError",
    "Claim",
    "Condition",
    "ContainerEdits",
    "CounterSet",
    "Device",
    "DeviceNode",
    "DeviceStatus",
    "Driver",
    "Hook",
    "HookError",
    "Mount",
    "NetworkData",
    "NetworkPool",
    "Options",
    "Provider",
    "Taint",
    "Version",
    "pci_attributes",
    "run",
    "serve",
]
