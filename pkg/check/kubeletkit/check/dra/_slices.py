"""The ResourceSlices in which the driver offers its devices."""

from collections import Counter

from kubeletkit.check._common import check_numa_nodes, quote_some
from kubeletkit.check.dra._fixture import Fixture
from kubeletkit.check.host import NODE_NAME
from kubeletkit.check.runner import Failure, Skip, advice, requirement
from kubeletkit.internal.model import name

_NUMA = "resource.kubernetes.io/numaNode"


@requirement(
    "slices",
    "publishes complete pools of ResourceSlices",
    then="gets no pods for the devices, since the scheduler ignores an incomplete pool",
    fix="give a pool's slices the registered name, one generation, and their number as "
    "resourceSliceCount",
)
async def slices(fixture: Fixture) -> str:
    pools = await fixture.published()
    return f"devices: {len(fixture.devices())}, slices: {sum(len(pool.slices) for pool in pools)}"


@requirement(
    "unique-devices",
    "names each device once in its pool",
    then="gets no pods for the pool: the API server checks one slice, but the scheduler all",
    fix="put each device into exactly one slice, and delete the slices that you no longer need",
)
async def unique_devices(fixture: Fixture) -> None:
    for pool in await fixture.published():
        counts = Counter(device["name"] for device in pool.devices)
        if twice := [device for device, count in counts.items() if count > 1]:
            raise Failure(f"the pool {pool.name} has {quote_some(twice)} more than once")


@requirement(
    "slices-node",
    "publishes for its own node",
    then="never hears of those devices, and their pods go to a node that may not exist",
    fix="set spec.nodeName from NODE_NAME, not from the host name",
)
async def slices_node(fixture: Fixture) -> None:
    for found in (found for pool in await fixture.published() for found in pool.slices):
        if (node := found["spec"].get("nodeName")) not in (None, NODE_NAME):
            raise Failure(f"{name(found)} is for the node {node!r}, not {NODE_NAME!r}")


@advice(
    "slices-owner",
    "makes the Node the owner of its slices",
    then="cannot delete them once its node is removed, so they stay for ever",
    fix="add an owner reference with the Node's name and UID",
)
async def slices_owner(fixture: Fixture) -> None:
    for found in (found for pool in await fixture.published() for found in pool.slices):
        owners = [owner["uid"] for owner in found["metadata"].get("ownerReferences", ())]
        if found["spec"].get("nodeName") and fixture.api.node_uid not in owners:
            raise Failure(f"{name(found)} is not owned by the Node")


@advice(
    "numa-nodes",
    "names real NUMA nodes, or none",
    then="gets no pods that match it with another driver's device, or badly placed ones",
    fix=f"take {_NUMA} from sysfs, and leave it out where that says -1",
)
async def numa_nodes(fixture: Fixture) -> None:
    await fixture.published()
    local = fixture.devices(local=True).items()
    found = {key: d["attributes"][_NUMA] for key, d in local if _NUMA in d.get("attributes", ())}
    if not found:
        raise Skip(f"no device has the attribute {_NUMA}")
    for key, value in found.items():
        if "int" not in value and "ints" not in value:
            raise Failure(f"the {_NUMA} of {key} is not an integer")
        check_numa_nodes(fixture.host, key, value.get("ints") or [value["int"]])
