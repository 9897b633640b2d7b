"""Edits a CreateContainer request of the container runtime interface."""

from collections.abc import Callable, MutableSequence, Sequence

from kubeletkit.internal.cdi import CdiError, ContainerEdits, Mount
from kubeletkit.proto.cri.v1 import api_pb2 as pb

_CDI_ANNOTATION = "cdi.k8s.io/"


def edit(
    raw: bytes,
    binds_of: Callable[[str], Sequence[str]],
    resolve: Callable[[Sequence[str]], ContainerEdits],
) -> bytes:
    """Adds the image's read-only binds, and replaces CDI devices by their edits.

    Raises `CdiError` for a device that is unknown, or that needs what this interface cannot say.
    """
    request = pb.CreateContainerRequest.FromString(raw)
    config = request.config
    names = [device.name for device in config.cdi_devices]
    for key in sorted(config.annotations):
        if key.startswith(_CDI_ANNOTATION):
            names += config.annotations.pop(key).split(",")
    del config.cdi_devices[:]  # A containerd that knows CDI must not apply them again.
    _apply(config, resolve(names))
    taken = {mount.container_path for mount in config.mounts}
    for path in binds_of(config.image.image) or binds_of(config.image.user_specified_image):
        if path not in taken:
            config.mounts.add(container_path=path, host_path=path, readonly=True)
    return request.SerializeToString()


def _apply(config: pb.ContainerConfig, edits: ContainerEdits) -> None:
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


def _drop(
    entries: MutableSequence[pb.Device] | MutableSequence[pb.Mount], container_path: str
) -> None:
    for index in reversed(range(len(entries))):
        if entries[index].container_path == container_path:
            del entries[index]
