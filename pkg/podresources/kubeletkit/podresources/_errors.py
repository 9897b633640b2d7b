"""The failures that a caller may want to tell apart."""

from kubeletkit.core import KubeletKitError


class Unavailable(KubeletKitError):
    """The kubelet gave no answer in time. That says nothing about who holds what."""


class Unsupported(KubeletKitError):
    """This kubelet is too old for the call, or has its feature gate off."""


class PodNotFound(KubeletKitError, LookupError):
    """The kubelet knows no such pod."""
