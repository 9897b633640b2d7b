"""What the container manager asks of each kind of resource."""

from collections.abc import Collection, Iterable

from kubeletkit.internal.model import Json
from kubeletkit.internal.releases import Release
from kubeletkit.machine.topology_manager import HintProvider
from kubeletkit.runtime import RunContainerOptions, Runtime


class ResourceManager(HintProvider):
    """Override the hooks that apply, and list it in `ContainerManager`. The rest do nothing."""

    def follow(self, release: Release, /) -> None:
        """Behave as the kubelet of the cluster's release. Called once, before `retain`."""

    def retain(self, pod_uids: Collection[str], /) -> None:
        """Release every other pod. Called once, before the first admission."""

    async def add_run_options(
        self, pod: Json, container: Json, options: RunContainerOptions
    ) -> RunContainerOptions:
        """Add what `container` gets. Called before each start, which `KubeletKitError` fails."""
        return options

    def reconcile(
        self, runtime: Runtime, pods: Iterable[Json], started: tuple[str, str] | None
    ) -> None:
        """Bring the containers of the active `pods` up to date. Must not raise.

        Called after each admission, release and start; `started` is a pod's UID and a container.
        """

    def resource_health(self, pod: Json, container: Json) -> list[Json]:
        """The entries for an app container's `allocatedResourcesStatus`."""
        return []
