"""Runs the built-in node's containers, with crun and conmon."""

from kubeletkit.node._runtime.execution import Execution
from kubeletkit.node._runtime.images import HOST_IMAGE, HostImage, Image, ImageStore, host_image
from kubeletkit.node._runtime.logs import LogReader
from kubeletkit.node._runtime.runtime import Runtime
from kubeletkit.node._runtime.support import unsupported
from kubeletkit.node._runtime.values import Container, Extras, NodeFacts, StartFailure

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
