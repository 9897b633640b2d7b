"""The image store, for both kinds of node: the host image, and those loaded from archives."""

from kubeletkit.images.host import HOST_IMAGE, HostImage, host_image
from kubeletkit.images.store import Image, ImageStore, check_layers, read_archive

__all__ = [
    "HOST_IMAGE",
    "HostImage",
    "Image",
    "ImageStore",
    "check_layers",
    "host_image",
    "read_archive",
]
