"""An author's values as protocol messages."""

import itertools
from collections.abc import Collection, Iterable

from kubeletkit.core import UsageError
from kubeletkit.deviceplugin._values import Allocation, Device
from kubeletkit.deviceplugin.protocol import HEALTHY, UNHEALTHY
from kubeletkit.internal.rpc import MAX_MESSAGE
from kubeletkit.proto.deviceplugin.v1beta1 import api_pb2

_MAX_DEVICES = MAX_MESSAGE // len(UNHEALTHY)  # No list that can be sent is longer.
_TOO_LONG = "the device list is over the kubelet's limit of 4 MiB: offer fewer or shorter IDs"


def index(devices: object) -> dict[str, Device]:
    """The devices by ID. Raises UsageError for anything but distinct devices."""
    if not isinstance(devices, Iterable):
        raise UsageError(f"devices() must give a whole list at a time, got {devices!r}")
    by_id: dict[str, Device] = {}
    size = 0
    for device in devices:
        if not isinstance(device, Device):
            raise UsageError(f"devices() must give a list of Device, which {device!r} is not")
        if device.id in by_id:
            raise UsageError(f"the device ID {device.id!r} is in the list twice")
        by_id[device.id] = device
        # A low estimate, which stops an endless list early.
        size += len(device.id) + len(UNHEALTHY)
        if size > MAX_MESSAGE:
            raise UsageError(_TOO_LONG)
    return by_id


def listing(devices: Collection[Device]) -> api_pb2.ListAndWatchResponse:
    """Raises UsageError if a kubelet would drop the list, now or once all devices have failed."""
    message = api_pb2.ListAndWatchResponse()
    for device in devices:
        try:
            entry = message.devices.add(ID=device.id, health=UNHEALTHY)
            for node in device.numa_nodes:
                entry.topology.nodes.add(ID=node)
        except ValueError as error:
            raise UsageError(f"the device {device.id!r} cannot be sent: {error}") from None
    if message.ByteSize() > MAX_MESSAGE:
        raise UsageError(_TOO_LONG)
    for device, entry in zip(devices, message.devices, strict=True):
        if device.healthy:
            entry.health = HEALTHY
    return message


def ranking(devices: object) -> list[str]:
    """The IDs in what `prefer` returned."""
    if not isinstance(devices, Iterable):
        raise UsageError(f"prefer() must return a list of Device, got {devices!r}")
    ids = []
    for device in itertools.islice(devices, _MAX_DEVICES):
        if not isinstance(device, Device):
            raise UsageError(f"prefer() must return a list of Device, which {device!r} is not")
        ids.append(device.id)
    return ids


def container_response(allocation: object) -> api_pb2.ContainerAllocateResponse:
    reply = api_pb2.ContainerAllocateResponse()
    if allocation is None:
        return reply
    if not isinstance(allocation, Allocation):
        raise UsageError(f"allocate() must return an Allocation, got {allocation!r}")
    for key, value in allocation.env.items():
        reply.envs[key] = value
    for key, value in allocation.annotations.items():
        reply.annotations[key] = value
    for mount in allocation.mounts:
        reply.mounts.add(
            host_path=str(mount.host_path),
            container_path=str(mount.container_path),
            read_only=mount.read_only,
        )
    for node in allocation.device_nodes:
        reply.devices.add(
            host_path=str(node.host_path),
            container_path=str(node.container_path),
            permissions=node.permissions,
        )
    for name in allocation.cdi_devices:
        reply.cdi_devices.add(name=name)
    return reply
