"""What the plugin says about its devices."""

from collections import Counter

import grpc

from kubeletkit.check._common import check_numa_nodes, quote_some
from kubeletkit.check.deviceplugin._fixture import Fixture, stub
from kubeletkit.check.runner import Blocked, Failure, Skip, advice, answer, requirement
from kubeletkit.deviceplugin.protocol import HEALTHY, UNHEALTHY
from kubeletkit.proto.deviceplugin.v1beta1 import api_pb2

_MAX_ID = 63


@requirement(
    "first-list",
    "sends its devices as soon as the stream opens",
    then="shows no capacity until a list arrives",
    fix="begin every ListAndWatch with the whole list, even an empty one",
)
async def first_list(fixture: Fixture) -> str:
    accepted = await fixture.accepted()
    try:
        await fixture.listed()
    except Blocked:
        if all(attempt.too_large for attempt in accepted):
            raise Skip("the list was too large to read") from None
    for attempt in accepted:
        if attempt.devices is None and not attempt.too_large:
            raise Failure(f"{attempt.resource} sent no list: {attempt.ended}")
    return ", ".join(f"{a.resource}: {len(a.healthy)} of {len(a.ids)} healthy" for a in accepted)


@requirement(
    "list-size",
    "keeps its list within 4 MiB",
    then="accepts the registration and then drops the stream, so allocatable is 0",
    fix="offer fewer devices or shorter IDs; count memory in larger units",
)
async def list_size(fixture: Fixture) -> None:
    try:
        await fixture.listed()
    finally:
        for attempt in fixture.kubelet.attempts:
            if attempt.too_large:
                raise Failure(f"{attempt.resource}: {attempt.ended}")


@requirement(
    "stream-stays-open",
    "keeps the stream open",
    then="takes any end of the stream for the plugin's death, and never dials again",
    fix="do not return from ListAndWatch until the kubelet cancels it or the plugin stops",
)
async def stream_stays_open(fixture: Fixture) -> None:
    for attempt in await fixture.listed():
        if attempt.ended:
            raise Failure(f"{attempt.resource}: {attempt.ended}")


@requirement(
    "device-ids",
    "gives each device an ID of its own",
    then="keeps IDs in a set, so the node has fewer devices than were listed",
    fix="make every ID distinct and not empty; add a suffix to each share of a shared device",
)
async def device_ids(fixture: Fixture) -> None:
    for resource, devices in await _devices(fixture):
        counts = Counter(device.ID for device in devices)
        if "" in counts:
            raise Failure(f"{resource} has a device with no ID")
        if repeated := [id_ for id_, count in counts.items() if count > 1]:
            raise Failure(f"{resource} lists {quote_some(repeated)} more than once")


@advice(
    "id-length",
    f"keeps IDs within {_MAX_ID} characters",
    then="accepts them today, though the API sets this limit",
    fix="shorten or hash them",
)
async def id_length(fixture: Fixture) -> None:
    for resource, devices in await _devices(fixture):
        if long := [device.ID for device in devices if len(device.ID) > _MAX_ID]:
            raise Failure(f"{resource} lists {quote_some(long)}")


@requirement(
    "health-values",
    "spells health as the API does",
    then=f'counts anything but the exact text "{HEALTHY}" as unhealthy',
    fix=f'set every device\'s health to "{HEALTHY}" or "{UNHEALTHY}"',
)
async def health_values(fixture: Fixture) -> None:
    for resource, devices in await _devices(fixture):
        if odd := {device.health for device in devices} - {HEALTHY, UNHEALTHY}:
            raise Failure(f"{resource} reports the health {quote_some(odd)}")


@advice(
    "topology",
    "names real NUMA nodes, or no topology",
    then="cannot align the device, and under a strict topology policy rejects its pods",
    fix="take the node from sysfs, and leave the topology unset where that says -1",
)
async def topology(fixture: Fixture) -> None:
    for resource, devices in await _devices(fixture):
        for device in devices:
            if device.HasField("topology"):
                nodes = [node.ID for node in device.topology.nodes]
                check_numa_nodes(fixture.host, f"{resource}: {quote_some([device.ID])}", nodes)


@advice(
    "second-stream",
    "serves two streams at once",
    then="gets no list if it reconnects before the plugin has seen its old stream end",
    fix="keep the current list, and send it to every stream that opens",
)
async def second_stream(fixture: Fixture) -> None:
    for plugin in await fixture.serving():
        stream = stub(plugin).ListAndWatch(api_pb2.Empty(), timeout=2 + fixture.start_up)
        try:
            reply = await answer(f"a second ListAndWatch for {plugin.resource}", stream.read())
        finally:
            stream.cancel()
        if reply is grpc.aio.EOF:
            raise Failure(f"{plugin.resource} ended a second stream without a list")


async def _devices(fixture: Fixture) -> list[tuple[str, list[api_pb2.Device]]]:
    found = [(a.resource, list(a.devices)) for a in await fixture.listed() if a.devices]
    if not found:
        raise Skip("no devices")
    return found
