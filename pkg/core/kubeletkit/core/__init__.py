"""What every kubeletkit package shares: quantities, errors and the kubelet's paths."""

from kubeletkit.core._errors import KubeletKitError, Rejection, UsageError
from kubeletkit.core._paths import KubeletPaths, StrPath
from kubeletkit.core._quantity import Quantity

__all__ = ["KubeletKitError", "KubeletPaths", "Quantity", "Rejection", "StrPath", "UsageError"]
