"""Merges the replies of several resources into what one container is started with."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from kubeletkit.internal.cdi import ContainerEdits, DeviceNode, Mount
from kubeletkit.proto.deviceplugin.v1beta1 import api_pb2

_log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class RunOptions:
    """What device plugins add to a container."""

    env: Mapping[str, str]
    mounts: tuple[Mount, ...]
    devices: tuple[DeviceNode, ...]
    annotations: Mapping[str, str]
    cdi_devices: tuple[str, ...]

    @property
    def edits(self) -> ContainerEdits:
        """The variables, mounts and device nodes, in the form that a runtime applies."""
        return ContainerEdits(env=self.env, device_nodes=self.devices, mounts=self.mounts)


def merge(replies: Sequence[api_pb2.ContainerAllocateResponse]) -> RunOptions:
    """Where two replies set the same thing, the first wins. Raises for an unusable path."""
    mounts = _first("mount", ((m.container_path, m) for r in replies for m in r.mounts))
    devices = _first("device", ((d.container_path, d) for r in replies for d in r.devices))
    return RunOptions(
        env=_first("variable", (item for r in replies for item in sorted(r.envs.items()))),
        mounts=tuple(
            Mount(m.host_path, m.container_path, options=("rbind", "ro" if m.read_only else "rw"))
            for m in mounts.values()
        ),
        devices=tuple(
            DeviceNode(d.container_path, host_path=d.host_path, permissions=d.permissions or "rwm")
            for d in devices.values()
        ),
        annotations=_first("annotation", (item for r in replies for item in r.annotations.items())),
        cdi_devices=tuple(dict.fromkeys(d.name for r in replies for d in r.cdi_devices)),
    )


def _first(what: str, items: Iterable[tuple[str, T]]) -> dict[str, T]:
    kept: dict[str, T] = {}
    for key, value in items:
        if kept.setdefault(key, value) != value:
            _log.warning("device plugins disagree about the %s %r; the first is kept", what, key)
    return kept
