"""Write a Dynamic Resource Allocation driver: subclass `Driver`, and call `run()`."""

from kubeletkit.dra._claim import AllocatedDevice, Claim
from kubeletkit.dra._device import CounterSet, Device, Version
from kubeletkit.dra._driver import Driver
from kubeletkit.internal.cdi import ContainerEdits, DeviceNode, Hook, Mount

__all__ = [
    "AllocatedDevice",
    "Claim",
    "ContainerEdits",
    "CounterSet",
    "Device",
    "DeviceNode",
    "Driver",
    "Hook",
    "Mount",
    "Version",
]
