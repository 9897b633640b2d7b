"""What the container manager asks of each kind of resource."""

from collections.abc import Collection

from kubeletkit.internal.model import Json
from kubeletkit.machine.topology_manager import HintProvider
from kubeletkit.runtime import RunContainerOptions


class ResourceManager(HintProvider):
    """Override the hooks that apply, and list it in `ContainerManager`. The rest do nothing."""

    def retain(self, pod_uids: Collection[str], /) -> None:
        """Release every other pod. Called once, before the first admission."""

    async def add_run_options(
        self, pod: Json, container: Json, options: RunContainerOptions
    ) -> RunContainerOptions:
        """Add what `container` gets. Called before each start, which `KubeletKitError` fails."""
        return options

    def resource_health(self, pod: Json, container: Json) -> list[Json]:
        """The entries for an app container's `allocatedResourcesStatus`."""
        return []
