"""Whether the kubelet and the API server show the devices as they are.

Neither library tells an author when a list has arrived, so this looks where a test would look.
"""

import contextlib
from collections.abc import Mapping, Sequence, Set

from kubeletkit import podresources
from kubeletkit.core import Quantity
from kubeletkit.dra.protocol import RESOURCE_API
from kubeletkit.internal.kube import Client, url
from kubeletkit.internal.model import Json

Healthy = Mapping[str, Set[str]]
"""The names of the healthy devices, by resource or by driver."""


async def slices_of(api: Client, node: str, driver: str) -> Sequence[Json]:
    selector = f"spec.driver={driver},spec.nodeName={node}"
    return await api.list(url("resourceslices", api=RESOURCE_API), fieldSelector=selector)


def on_offer(slices: Sequence[Json]) -> set[str] | None:
    """The untainted devices. None while the pool is incomplete, when the scheduler ignores it."""
    pools = [each["spec"]["pool"] for each in slices]
    if not pools or any(p != pools[0] or p["resourceSliceCount"] != len(pools) for p in pools):
        return None
    devices = (device for each in slices for device in each["spec"].get("devices") or ())
    return {device["name"] for device in devices if not device.get("taints")}


async def drivers_shown(api: Client, node: str, healthy: Healthy) -> bool:
    for driver, names in healthy.items():
        if on_offer(await slices_of(api, node, driver)) != names:
            return False
    return True


async def plugins_shown(
    api: Client, kubelet: podresources.AsyncClient, node: str, healthy: Healthy
) -> bool:
    if not healthy:
        return True
    # Just after a restart, the Node still has what the last kubelet reported.
    with contextlib.suppress(podresources.Unsupported):
        known = {(device.resource, device.id) for device in (await kubelet.allocatable()).devices}
        wanted = {(resource, name) for resource, names in healthy.items() for name in names}
        if {pair for pair in known if pair[0] in healthy} != wanted:
            return False
    counts = (await api.get(url("nodes", name=node)))["status"].get("allocatable", {})
    return all(
        resource in counts and Quantity(counts[resource]) == Quantity(len(names))
        for resource, names in healthy.items()
    )
