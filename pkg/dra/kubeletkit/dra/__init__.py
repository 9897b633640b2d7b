"""Write a Dynamic Resource Allocation driver: subclass `Driver`, and call `run()`."""

from kubeletkit.dra._claim import AllocatedDevice, Claim
from kubeletkit.dra._device import CounterSet, Device, Version
from kubeletkit.dra._driver import Driver, Options
from kubeletkit.internal.cdi import CdiError, ContainerEdits, DeviceNode, Hook, Mount
from kubeletkit.internal.hooks import HookError

__all__ = [
    "AllocatedDevice",
    "CdiError",
    "Claim",
    "ContainerEdits",
    "CounterSet",
    "Device",
    "DeviceNode",
    "Driver",
    "Hook",
    "HookError",
    "Mount",
    "Options",
    "Version",
]
