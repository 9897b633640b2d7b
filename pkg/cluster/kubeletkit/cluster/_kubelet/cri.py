"""Edits a CreateContainer request of the container runtime interface.

Only the fields that are read or added are declared. Protobuf carries the others along unchanged.
"""

from collections.abc import Callable, Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from kubeletkit.internal.cdi import CdiError, ContainerEdits, Mount

_CDI_ANNOTATION = "cdi.k8s.io/"

# Each field is (number, type); a type in a list repeats. A map is a list of pairs on the wire.
_MESSAGES: dict[str, dict[str, tuple[int, str | list[str]]]] = {
    "Request": {"config": (2, "Config")},
    "Config": {
        "image": (2, "Image"),
        "envs": (6, ["Pair"]),
        "mounts": (7, ["Mount"]),
        "devices": (8, ["Device"]),
        "annotations": (10, ["Pair"]),
        "linux": (15, "Linux"),
        "cdi_devices": (17, ["CdiDevice"]),
    },
    "Image": {"image": (1, "string"), "user_specified_image": (18, "string")},
    "Pair": {"key": (1, "string"), "value": (2, "bytes")},
    "Mount": {"container_path": (1, "string"), "host_path": (2, "string"), "readonly": (3, "bool")},
    "Device": {
        "container_path": (1, "string"),
        "host_path": (2, "string"),
        "permissions": (3, "string"),
    },
    "Linux": {"security_context": (2, "Security")},
    "Security": {"supplemental_groups": (8, ["int64"])},
    "CdiDevice": {"name": (1, "string")},
}


def _request_class() -> Any:
    field_proto = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="cri.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, (number, kind) in fields.items():
            field = message.field.add(name=field_name, number=number)
            if isinstance(kind, list):
                field.label, kind = field_proto.LABEL_REPEATED, kind[0]
            if kind in _MESSAGES:
                field.type, field.type_name = field_proto.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = field_proto.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Request"))


Request = _request_class()


def edit(
    raw: bytes,
    binds_of: Callable[[str], Sequence[str]],
    resolve: Callable[[Sequence[str]], ContainerEdits],
) -> bytes:
    """Adds the image's read-only binds, and replaces CDI devices by their edits.

    Raises `CdiError` for a device that is unknown, or that needs what this interface cannot say.
    """
    request = Request.FromString(raw)
    config = request.config
    names = [device.name for device in config.cdi_devices]
    for index, annotation in reversed(list(enumerate(config.annotations))):
        if annotation.key.startswith(_CDI_ANNOTATION):
            names += annotation.value.decode(errors="replace").split(",")
            del config.annotations[index]
    del config.cdi_devices[:]  # A containerd that knows CDI must not apply them again.
    _apply(config, resolve(names))
    taken = {mount.container_path for mount in config.mounts}
    for path in binds_of(config.image.image) or binds_of(config.image.user_specified_image):
        if path not in taken:
            config.mounts.add(container_path=path, host_path=path, readonly=True)
    edited: bytes = request.SerializeToString()
    return edited


def _apply(config: Any, edits: ContainerEdits) -> None:
    if edits.hooks or not all(map(_is_bind, edits.mounts)):
        raise CdiError(
            "beside the real kubelet, a local cluster applies no CDI hooks and only bind mounts"
        )
    for name, value in edits.env.items():
        config.envs.add(key=name, value=value.encode())
    for node in edits.device_nodes:
        _drop(config.devices, node.path)
        config.devices.add(
            container_path=node.path,
            host_path=node.host_path or node.path,
            # The CRI cannot say "none", and every container has "m" for all devices anyway.
            permissions=node.access or "m",
        )
    for mount in edits.mounts:
        _drop(config.mounts, mount.container_path)
        config.mounts.add(
            container_path=mount.container_path,
            host_path=mount.host_path,
            readonly="ro" in mount.options,
        )
    if groups := [group for group in edits.additional_gids if group]:
        config.linux.security_context.supplemental_groups.extend(groups)


def _is_bind(mount: Mount) -> bool:
    return mount.type in (None, "bind") or not {"bind", "rbind"}.isdisjoint(mount.options)


def _drop(entries: Any, container_path: str) -> None:
    for index, entry in reversed(list(enumerate(entries))):
        if entry.container_path == container_path:
            del entries[index]
