"""How the plugin answers for a container."""

import time

from kubeletkit.check._common import check_path, quote_some, resolve_cdi
from kubeletkit.check.deviceplugin._fixture import Fixture, allocate, stub
from kubeletkit.check.deviceplugin._kubelet import Attempt
from kubeletkit.check.runner import CallFailure, Failure, Skip, advice, answer, requirement
from kubeletkit.proto.deviceplugin.v1beta1 import api_pb2

_SAMPLE = 8
_QUICK = 1.0
_UNKNOWN = "kubeletkit-no-such-device"


@requirement(
    "allocate",
    "allocates one device, and several",
    then="fails the pod for good, with UnexpectedAdmissionError",
    fix="answer with one container response for each container request",
)
async def allocates(fixture: Fixture) -> str | None:
    plugins, note = await fixture.with_healthy_devices()
    for plugin in plugins:
        await allocate(plugin, plugin.healthy[:1])
        # Avoid the first device if possible: allocating one twice is `allocate-again`'s test.
        if len(several := plugin.healthy[:3][-2:]) > 1:
            await allocate(plugin, several)
    return note


@requirement(
    "allocate-again",
    "allocates the same device again",
    then="never says that a device is free, and just allocates it again: that pod would fail",
    fix="do not track which devices are in use; the kubelet does",
)
async def allocate_again(fixture: Fixture) -> str | None:
    plugins, note = await fixture.with_healthy_devices()
    for plugin in plugins:
        for _ in range(2):
            await allocate(plugin, plugin.healthy[:1])
    return note


@advice(
    "same-reply",
    "gives the same reply for the same device",
    then="replays the first reply at every restart of the container, even after a reboot",
    fix="derive the reply from the device IDs alone",
)
async def same_reply(fixture: Fixture) -> str | None:
    plugins, note = await fixture.with_healthy_devices()
    for plugin in plugins:
        first, second = [_facts(await allocate(plugin, plugin.healthy[:1])) for _ in range(2)]
        if first != second:
            raise Failure(f"{plugin.resource}: two replies differ in {quote_some(first ^ second)}")
    return note


@advice(
    "allocate-quickly",
    f"allocates within {_QUICK:g} s",
    then="waits with no deadline, and admits no other pod on the node meanwhile",
    fix="move slow work to start-up or to PreStartContainer",
)
async def allocate_quickly(fixture: Fixture) -> str | None:
    plugins, note = await fixture.with_healthy_devices()
    for plugin in plugins:
        # A busy machine can slow any one call.
        if (seconds := await _timed(plugin)) > _QUICK and await _timed(plugin) > _QUICK:
            raise Failure(f"{plugin.resource}: Allocate took {seconds:.1f} s")
    return note


@requirement(
    "unknown-id",
    "refuses an ID that it never offered",
    then="can ask for another instance's IDs during a rollout; the pod would start with no device",
    fix="return an error from Allocate for an unknown ID, and keep running",
)
async def unknown_id(fixture: Fixture) -> str | None:
    plugins, note = await fixture.with_healthy_devices()
    for plugin in plugins:
        await _refuses(plugin, _UNKNOWN)
    return note


@advice(
    "unhealthy-id",
    "refuses an unhealthy device",
    then="can ask for a device just before it hears of the failure; the pod would start with it",
    fix="return an error from Allocate for a device that is not healthy",
)
async def unhealthy_id(fixture: Fixture) -> None:
    failed = [(p, ids) for p in await fixture.serving() if (ids := p.ids.difference(p.healthy))]
    if not failed:
        raise Skip("no unhealthy devices")
    for plugin, ids in failed:
        await _refuses(plugin, min(ids))


@requirement(
    "paths",
    "mounts files and devices that exist",
    then="admits the pod, and the runtime then fails to create its container",
    fix="give absolute paths; a device's host path must be a device file, with permissions of rwm",
)
async def paths(fixture: Fixture) -> str | None:
    replies, note = await sample(fixture)
    if not any(reply.mounts or reply.devices for _, reply in replies):
        raise Skip("it returns no mounts or device files")
    for resource, reply in replies:
        for mount in reply.mounts:
            await _check_paths(fixture, resource, mount)
        for device in reply.devices:
            await _check_paths(fixture, resource, device)
            if not device.permissions or device.permissions.strip("rwm"):
                raise Failure(
                    f"{resource}: {device.host_path} has the permissions {device.permissions!r}"
                )
    return note


@requirement(
    "cdi-names",
    "returns CDI names that resolve",
    then="admits the pod, and the runtime then fails: unresolvable CDI devices",
    fix="write a valid CDI file to /var/run/cdi ($CDI_ROOT) before returning its names",
)
async def cdi_names(fixture: Fixture) -> str | None:
    replies, note = await sample(fixture)
    if not (names := cdi_devices(replies)):
        raise Skip("it returns no CDI names")
    resolve_cdi(fixture.host, names)
    return note


@requirement(
    "preferred-allocation",
    "prefers a valid set of devices",
    then="fails the pod on an error, and otherwise overrules the preference in silence",
    fix="return allocation_size distinct IDs from those available, the required ones among them",
)
async def preferred_allocation(fixture: Fixture) -> str | None:
    plugins, note = await fixture.with_healthy_devices()
    plugins = [plugin for plugin in plugins if plugin.options.get_preferred_allocation_available]
    if not plugins:
        raise Skip("it does not offer GetPreferredAllocation")
    for plugin in plugins:
        ids = plugin.healthy
        await _prefers(plugin, ids, [], 1)
        if len(ids) > 1:
            await _prefers(plugin, ids[1:], [], 1)
            await _prefers(plugin, ids, ids[-1:], 2)
    return note


@requirement(
    "pre-start",
    "answers PreStartContainer at every start",
    then="fails the container's start: device plugin PreStartContainer rpc failed",
    fix="implement it so that it can be repeated, or do not set pre_start_required",
)
async def pre_start(fixture: Fixture) -> str | None:
    plugins, note = await fixture.with_healthy_devices()
    plugins = [plugin for plugin in plugins if plugin.options.pre_start_required]
    if not plugins:
        raise Skip("it does not ask for PreStartContainer")
    for plugin in plugins:
        await allocate(plugin, ids := plugin.healthy[:1])
        request = api_pb2.PreStartContainerRequest(devices_ids=ids)
        for which in ("first", "second"):
            call = stub(plugin).PreStartContainer(request, timeout=30)
            await answer(f"the {which} PreStartContainer for {plugin.resource}", call)
    return note


Replies = list[tuple[str, api_pb2.ContainerAllocateResponse]]


async def sample(fixture: Fixture) -> tuple[Replies, str | None]:
    """The replies for a few devices of each resource, from all over its list."""
    plugins, note = await fixture.with_healthy_devices()
    return [
        (plugin.resource, await allocate(plugin, [id_]))
        for plugin in plugins
        for id_ in plugin.healthy[:: -(len(plugin.healthy) // -_SAMPLE)]
    ], note


def cdi_devices(replies: Replies) -> list[str]:
    names = [device.name for _, reply in replies for device in reply.cdi_devices]
    for _, reply in replies:
        for key, value in reply.annotations.items():
            if key.startswith("cdi.k8s.io/"):
                names += value.split(",")
    return names


def _facts(reply: api_pb2.ContainerAllocateResponse) -> set[str]:
    """A reply's content, whatever its order."""
    return {
        *(f"{key}={value}" for key, value in (*reply.envs.items(), *reply.annotations.items())),
        *(f"{m.host_path}:{m.container_path}:{m.read_only}" for m in reply.mounts),
        *(f"{d.host_path}:{d.container_path}:{d.permissions}" for d in reply.devices),
        *(device.name for device in reply.cdi_devices),
    }


async def _timed(plugin: Attempt) -> float:
    began = time.monotonic()
    await allocate(plugin, plugin.healthy[:1])
    return time.monotonic() - began


async def _refuses(plugin: Attempt, id_: str) -> None:
    try:
        await allocate(plugin, [id_])
    except CallFailure:
        # Dying is also an error to the caller, so see that it still answers.
        call = stub(plugin).GetDevicePluginOptions(api_pb2.Empty())
        await answer(f"the next call after Allocate({id_!r})", call)
    else:
        raise Failure(f"Allocate({id_!r}) for {plugin.resource} succeeded")


async def _check_paths(
    fixture: Fixture, resource: str, entry: api_pb2.Mount | api_pb2.DeviceSpec
) -> None:
    for path in (entry.host_path, entry.container_path):
        if not path.startswith("/"):
            raise Failure(f"{resource}: the path {path!r} is not absolute")
    await check_path(
        fixture.host, entry.host_path, resource, device=isinstance(entry, api_pb2.DeviceSpec)
    )


async def _prefers(plugin: Attempt, available: list[str], required: list[str], size: int) -> None:
    request = api_pb2.PreferredAllocationRequest()
    request.container_requests.add(
        available_deviceIDs=available, must_include_deviceIDs=required, allocation_size=size
    )
    what = f"GetPreferredAllocation for {plugin.resource}"
    replies = (await answer(what, stub(plugin).GetPreferredAllocation(request))).container_responses
    chosen = list(replies[0].deviceIDs) if replies else []
    distinct = set(chosen)
    if not (len(chosen) == len(distinct) == size and set(required) <= distinct <= set(available)):
        including = f", including {quote_some(required)}" if required else ""
        raise Failure(
            f"{what}, asked for {size} of {quote_some(available)}{including}, "
            f"chose {quote_some(chosen) or 'nothing'}"
        )
