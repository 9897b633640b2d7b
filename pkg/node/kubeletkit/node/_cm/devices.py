"""Devices as resources of the container manager: those of plugins, and those of DRA claims."""

from dataclasses import dataclass, replace

from kubeletkit.deviceplugin.kubelet import DeviceManager
from kubeletkit.dra.kubelet import ClaimManager
from kubeletkit.internal.model import Json, uid
from kubeletkit.internal.model.hints import Hint
from kubeletkit.internal.releases import Release, has
from kubeletkit.node._cm.resource_manager import ResourceManager
from kubeletkit.runtime import RunContainerOptions


class Devices(DeviceManager, ResourceManager):
    def follow(self, release: Release) -> None:
        self._skips_bare_nodes = has("DeviceHintsSkipBareNodes", release)

    async def assign(self, pod: Json, container: Json, hint: Hint, *, running: bool) -> None:
        await self.allocate(pod, container, hint.numa, running=running)

    async def add_run_options(
        self, pod: Json, container: Json, options: RunContainerOptions
    ) -> RunContainerOptions:
        given = await self.run_options(pod, container)
        return replace(
            options,
            edits=options.edits + given.edits,
            cdi_devices=(*options.cdi_devices, *given.cdi_devices),
            annotations={**options.annotations, **given.annotations},
        )

    def resource_health(self, pod: Json, container: Json) -> list[Json]:
        return self.health(uid(pod), container["name"])


@dataclass
class Claims(ResourceManager):
    """The scheduler allocates claims, so they have no part in admission."""

    manager: ClaimManager

    def __post_init__(self) -> None:
        self.metrics = self.manager.metrics

    async def add_run_options(
        self, pod: Json, container: Json, options: RunContainerOptions
    ) -> RunContainerOptions:
        names = self.manager.cdi_devices(pod, container)
        return replace(options, cdi_devices=(*options.cdi_devices, *names))

    def resource_health(self, pod: Json, container: Json) -> list[Json]:
        return self.manager.health(pod, container)
