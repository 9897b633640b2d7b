"""Runs the built-in node's containers: the `Runtime` Protocol, and `CrunRuntime` behind it."""

from kubeletkit.runtime.crun import CrunRuntime
from kubeletkit.runtime.execution import Execution
from kubeletkit.runtime.interface import (
    Container,
    ContainerConfig,
    RunContainerOptions,
    Runtime,
    SandboxConfig,
    StartFailure,
)
from kubeletkit.runtime.logs import LogReader

__all__ = [
    "Container",
    "ContainerConfig",
    "CrunRuntime",
    "Execution",
    "LogReader",
    "RunContainerOptions",
    "Runtime",
    "SandboxConfig",
    "StartFailure",
]
