"""This package's error."""

from kubeletkit.core import KubeletKitError


class ClusterError(KubeletKitError):
    """A local cluster could not be started, found, changed or stopped."""
