"""The Container Device Interface: named devices, and the edits they make to a container."""

from kubeletkit.internal.cdi.edits import (
    CdiError,
    ContainerEdits,
    DeviceNode,
    Hook,
    Mount,
    for_plugin,
)
from kubeletkit.internal.cdi.files import load_spec, resolve, spec_path, write_spec
from kubeletkit.internal.cdi.names import QualifiedName, parse_name
from kubeletkit.internal.cdi.spec import Spec

__all__ = [
    "CdiError",
    "ContainerEdits",
    "DeviceNode",
    "Hook",
    "Mount",
    "QualifiedName",
    "Spec",
    "for_plugin",
    "load_spec",
    "parse_name",
    "resolve",
    "spec_path",
    "write_spec",
]
