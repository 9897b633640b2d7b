"""The node's Lease, which tells the control plane that it is alive."""

import asyncio
import logging
from collections.abc import Callable

from kubeletkit.internal.kube import ApiError, Client, timestamp, url
from kubeletkit.internal.model import Json, name, uid
from kubeletkit.internal.tasks import Backoff

log = logging.getLogger(__name__)

_API = "coordination.k8s.io/v1"
_SECONDS = 40


async def renew_lease(client: Client, current_node: Callable[[], Json | None]) -> None:
    """Runs until cancelled. The Node owns the Lease, so there is none without it."""
    backoff = Backoff(most=_SECONDS / 4)
    while True:
        if not (node := current_node()):
            await backoff.sleep()
            continue
        path = url("leases", "kube-node-lease", name(node), api=_API)
        try:
            await client.patch(path, _lease(node), "apply", fieldManager="kubelet", force="true")
        except ApiError as error:
            log.warning("cannot renew the Lease: %s", error)
            await backoff.sleep(at_least=error.retry_after or 0)
        else:
            backoff.reset()
            await asyncio.sleep(_SECONDS / 4)


def _lease(node: Json) -> Json:
    owner = {"apiVersion": "v1", "kind": "Node", "name": name(node), "uid": uid(node)}
    spec = {"holderIdentity": name(node), "leaseDurationSeconds": _SECONDS}
    return {
        "apiVersion": _API,
        "kind": "Lease",
        "metadata": {"name": name(node), "ownerReferences": [owner]},
        "spec": spec | {"renewTime": timestamp(micro=True)},
    }
