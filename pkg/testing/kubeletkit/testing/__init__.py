"""Test a device plugin or a DRA driver against an in-process kubelet or a local cluster.

For the fixtures `kubelet`, `async_kubelet` and `local_cluster`, put this in conftest.py:

    pytest_plugins = ["kubeletkit.testing"]

<!-- PYTEST_DONT_REWRITE keeps pytest from warning when this module was imported before that. -->
"""

from kubeletkit.testing._claims import AllocatedClaim, Request
from kubeletkit.testing._kubelet import AsyncKubelet, Container, Kubelet

__all__ = ["AllocatedClaim", "AsyncKubelet", "Container", "Kubelet", "Request"]

# Not an entry point: pytest would load that for everyone who has kubeletkit installed.
pytest_plugins = ["kubeletkit.testing._fixtures"]
