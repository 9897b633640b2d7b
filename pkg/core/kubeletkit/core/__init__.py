"""What every kubeletkit package shares: quantities, errors and the kubelet's paths."""

from kubeletkit.core._errors import KubeletKitError, UsageError
from kubeletkit.core._model._quantity import Quantity
from kubeletkit.core._paths import KubeletPaths

__all__ = ["KubeletKitError", "KubeletPaths", "Quantity", "UsageError"]
