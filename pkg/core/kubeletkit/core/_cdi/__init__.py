"""The Container Device Interface: named devices, and the edits they make to a container."""

from kubeletkit.core._cdi._edits import (
    CdiError,
    ContainerEdits,
    DeviceNode,
    Hook,
    Mount,
)
from kubeletkit.core._cdi._files import load_spec, resolve, spec_path, write_spec
from kubeletkit.core._cdi._names import QualifiedName, parse_name
from kubeletkit.core._cdi._spec import Spec

__all__ = [
    "CdiError",
    "ContainerEdits",
    "DeviceNode",
    "Hook",
    "Mount",
    "QualifiedName",
    "Spec",
    "load_spec",
    "parse_name",
    "resolve",
    "spec_path",
    "write_spec",
]
