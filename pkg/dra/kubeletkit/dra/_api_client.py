"""The `client` that the claim manager and the controller are given."""

import contextlib
import os
from typing import cast

from kubeletkit.core import UsageError
from kubeletkit.internal.kube import Client, connect


def opened(client: object) -> contextlib.AbstractAsyncContextManager[Client]:
    """Our client for a kubeconfig or an official client. One of ours is used, and left open."""
    if hasattr(client, "delete"):  # Ours, or a fake of it.
        return contextlib.nullcontext(cast(Client, client))
    if isinstance(client, str | os.PathLike):
        return connect(client)
    if hasattr(getattr(client, "api_client", client), "configuration"):
        return Client.like(client)
    raise UsageError(f"client must be a kubeconfig's path or an ApiClient, not {client!r}")
