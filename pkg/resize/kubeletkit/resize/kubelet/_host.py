"""What resizing needs from the node around it."""

from collections.abc import Iterable, Mapping
from typing import Protocol

from kubeletkit.core import Quantity
from kubeletkit.internal.cgroups.limits import Limits
from kubeletkit.internal.model import Json


class Host(Protocol):
    """The node, as `Resizer` sees it."""

    @property
    def allocatable(self) -> Mapping[str, Quantity]:
        """The CPU and memory that pods may request in all."""

    @property
    def static_cpu_policy(self) -> bool:
        """Whether Guaranteed pods are pinned to CPUs, which rules out resizing their CPU."""

    def active_pods(self) -> Iterable[Json]:
        """Returns the admitted pods that have not finished, as the API server last gave them."""

    def wake(self, uid: str, /) -> None:
        """Asks for the pod to be synced soon, as its allocation or conditions have changed."""

    def event(self, pod: Json, type: str, reason: str, message: str, /) -> None:
        """Records an event about the pod, without waiting."""

    async def set_pod_limits(self, pod: Json, limits: Limits, /) -> None:
        """Writes the pod's cgroup. May repeat. `KubeletKitError` or `OSError` fails the pass."""

    async def set_container_limits(self, pod: Json, name: str, limits: Limits, /) -> None:
        """Writes a running container's cgroup, on the same terms."""

    def memory_usage(self, pod: Json, name: str | None, /) -> int | None:
        """Returns the bytes that a container uses, or the whole pod for None.

        None means unknown, and holds back any lower limit. A node that enforces no limits
        returns 0.
        """
