"""Runs the built-in node's containers, with crun and conmon."""

from kubeletkit.images import HOST_IMAGE, HostImage, Image, ImageStore, host_image
from kubeletkit.runtime.execution import Execution
from kubeletkit.runtime.logs import LogReader
from kubeletkit.runtime.runtime import Runtime
from kubeletkit.runtime.support import unsupported
from kubeletkit.runtime.values import Container, Extras, NodeFacts, StartFailure

__all__ = [
    "HOST_IMAGE",
    "Container",
    "Execution",
    "Extras",
    "HostImage",
    "Image",
    "ImageStore",
    "LogReader",
    "NodeFacts",
    "Runtime",
    "StartFailure",
    "host_image",
    "unsupported",
]
