"""Runs the built-in node's containers, with crun and conmon."""

from kubeletkit.node._runtime.images import HOST_IMAGE, HostImage, Image, ImageStore, host_image

__all__ = ["HOST_IMAGE", "HostImage", "Image", "ImageStore", "host_image"]
