"""What each pod holds: the one place where the four subsystems and the CPU manager meet."""

import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from kubeletkit.core import KubeletKitError, Quantity, Rejection, UsageError
from kubeletkit.deviceplugin.kubelet import DeviceManager, DeviceRecord
from kubeletkit.dra.kubelet import ClaimManager, ClaimRecord
from kubeletkit.internal.cgroups import Limits
from kubeletkit.internal.kube import Events
from kubeletkit.internal.model import (
    Json,
    Resources,
    Shortage,
    all_containers,
    app_containers,
    pod_limits,
    pod_requests,
    quantities,
    shortage,
    total,
    uid,
)
from kubeletkit.machine import CpuManager, TopologyManager
from kubeletkit.node.config import KubeletConfig
from kubeletkit.resize.kubelet import Resizer
from kubeletkit.runtime import Extras, Runtime

log = logging.getLogger(__name__)


@dataclass(eq=False, kw_only=True)
class Books:
    """Admits pods, tells the runtime what they were given, and takes it back."""

    root: Path
    config: KubeletConfig
    allocatable: Resources
    advertised: Callable[[], Awaitable[Resources]]
    """The extended resources on the Node, whoever wrote them there."""
    devices: DeviceManager
    claims: ClaimManager
    cpus: CpuManager
    pin_cpus: bool
    topology: TopologyManager
    runtime: Runtime
    events: Events
    wake: Callable[[str], None]
    active: dict[str, Json] = field(default_factory=dict)
    """By UID, the pods that were admitted and have not ended, as the API server last gave them."""

    def __post_init__(self) -> None:
        self.resizer = Resizer(self.root, _ResizeHost(self))
        self._pinned: dict[tuple[str, str], frozenset[int]] = {}

    async def admit(self, pod: Json, running: Collection[str]) -> None:
        """Give `pod` all that it asks for, or raise `Rejection`. Admit one pod at a time.

        `running` names its containers that outlived a restart of the node. After a rejection,
        `release` the pod once those have stopped. After an `ApiError`, try again.
        """
        sized = self.resizer.allocated(pod)
        foreign = {key for key in pod_requests(sized) if "/" in key} - set(self.devices.capacity())
        advertised = await self.advertised() if foreign else {}
        await self.topology.admit(sized, running)
        if short := self._shortage(sized, advertised, adopted=bool(running)):
            raise Rejection(short.reason, short.message)
        try:
            self.resizer.admit(pod)
        except OSError as error:
            raise Rejection.unexpected(f"could not save the allocation: {error}") from error
        self.active[uid(pod)] = pod
        self._pin()

    def update(self, pod: Json) -> None:
        """Take note of a newer version of a pod, which may ask for a resize."""
        if uid(pod) in self.active:
            try:
                pod_requests(pod), pod_limits(pod)
            except UsageError as error:  # an amount so large that only the API server takes it
                self.events.emit(pod, "Warning", "ResizeInfeasible", str(error))
                return
            self.active[uid(pod)] = pod
            self.resizer.review(pod)

    def release(self, pod_uid: str) -> None:
        """Free all but the pod's claims, which only their drivers can. May repeat."""
        self.active.pop(pod_uid, None)
        self.devices.release(pod_uid)
        self.cpus.release(pod_uid)
        self.resizer.release(pod_uid)
        self._pin()

    def retain(self, pod_uids: Collection[str]) -> None:
        """Before the first admission: release the pods that ended while the node was down."""
        self.devices.retain(pod_uids)
        self.cpus.retain(pod_uids)
        self.resizer.retain(pod_uids)

    def pod_limits(self, pod: Json) -> Limits:
        return self.enforced(pod, None, self.resizer.pod_limits(pod))

    async def extras(self, pod: Json, container: Json) -> Extras:
        """What to start `container` with. Call it right before each start: plugins are told."""
        name = container["name"]
        options = await self.devices.run_options(pod, container)
        return Extras(
            edits=options.edits,
            cdi_devices=(*options.cdi_devices, *self.claims.cdi_devices(pod, container)),
            annotations=options.annotations,
            limits=self.enforced(pod, name, self.resizer.starting(pod, name)),
            cpus=self.cpus.cpuset(uid(pod), name) if self.pin_cpus else None,
        )

    def started(self, pod: Json, name: str) -> None:
        """The shared pool may have changed while the container was starting."""
        self._pinned.pop((uid(pod), name), None)
        self._pin()

    def container_status(self, pod: Json, container: Json, running: bool) -> Json:
        """The fields of a container's status that are about its resources."""
        status = self.resizer.container_status(pod, container, running)
        if self.config.feature_gates["ResourceHealthStatus"] and container in app_containers(pod):
            health = self.devices.health(uid(pod), container["name"])
            if health := health + self.claims.health(pod, container):
                status["allocatedResourcesStatus"] = health
        return status

    def enforced(self, pod: Json, name: str | None, limits: Limits) -> Limits:
        """The limits of a container, or of the pod for None. Exclusive CPUs need no quota."""
        names = [name] if name else [container["name"] for container in all_containers(pod)]
        exclusive = any(self.cpus.exclusive(uid(pod), each) for each in names)
        if exclusive and self.config.feature_gates["DisableCPUQuotaWithExclusiveCPUs"]:
            return replace(limits, cpu_quota=None)
        return limits

    def _shortage(self, pod: Json, advertised: Resources, *, adopted: bool) -> Shortage | None:
        """The fit check, for a pod that has been given its devices."""
        healthy = {key: counts.allocatable for key, counts in self.devices.capacity().items()}
        wanted = {k: n for k, n in pod_requests(pod).items() if not (adopted and k in healthy)}
        wanted["pods"] = Quantity(1)
        used = total(pod_requests(self.resizer.allocated(other)) for other in self.active.values())
        used["pods"] = Quantity(len(self.active))
        room = self.allocatable | advertised | quantities(healthy)
        if shortage(wanted, used, room) is None:
            return None
        # A device that is in use counts as allocatable, even if it has turned unhealthy since.
        in_use = {
            (device.resource, device.id)
            for holder in (pod, *self.active.values())
            for container in all_containers(holder)
            for device in self.devices.assigned(uid(holder), container["name"])
        }
        held = Counter(resource for resource, _ in in_use)
        return shortage(wanted, used, room | quantities(held | Counter(healthy)))

    def _pin(self) -> None:
        """Move the containers whose CPU set has changed, as the shared pool shrinks and grows."""
        if not self.pin_cpus:
            return
        before, self._pinned = self._pinned, {}
        for pod_uid, pod in self.active.items():
            for name in (container["name"] for container in all_containers(pod)):
                cpus = self.cpus.cpuset(pod_uid, name)
                try:
                    if cpus and cpus != before.get((pod_uid, name)):
                        self.runtime.set_cpus(pod_uid, name, cpus)
                except (KubeletKitError, OSError) as error:
                    log.warning("cannot set the CPUs of %s in pod %s: %s", name, pod_uid, error)
                else:
                    self._pinned[pod_uid, name] = cpus or frozenset()


@dataclass(frozen=True)
class PodResourcesSource:
    """The books, as the pod resources server reads them."""

    books: Books
    pods: Callable[[], Iterable[Json]]

    def active_pods(self) -> Iterable[Json]:
        return self.books.active.values()

    def devices(self, pod: Json, container: Json) -> Sequence[DeviceRecord]:
        return self.books.devices.assigned(uid(pod), container["name"])

    def cpus(self, pod: Json, container: Json) -> frozenset[int]:
        return self.books.cpus.exclusive(uid(pod), container["name"])

    def claims(self, pod: Json, container: Json) -> Sequence[ClaimRecord]:
        return self.books.claims.claims(pod, container)

    def allocatable_devices(self) -> Sequence[DeviceRecord]:
        return self.books.devices.allocatable()

    def allocatable_cpus(self) -> frozenset[int]:
        return self.books.cpus.allocatable()


class _ResizeHost:
    """The books and the runtime, as the resizer uses them."""

    def __init__(self, books: Books) -> None:
        self._books = books
        self.allocatable = {key: books.allocatable[key] for key in ("cpu", "memory")}
        self.static_cpu_policy = books.config.cpu_manager_policy == "static"
        self.wake = books.wake
        self.event = books.events.emit

    def active_pods(self) -> Iterable[Json]:
        return self._books.active.values()

    async def set_pod_limits(self, pod: Json, limits: Limits) -> None:
        await self._books.runtime.set_pod_limits(uid(pod), self._books.enforced(pod, None, limits))

    async def set_container_limits(self, pod: Json, name: str, limits: Limits) -> None:
        enforced = self._books.enforced(pod, name, limits)
        await self._books.runtime.set_container_limits(uid(pod), name, enforced)

    def memory_usage(self, pod: Json, name: str | None) -> int | None:
        runtime = self._books.runtime
        return runtime.memory_usage(uid(pod), name) if runtime.enforces_limits else 0
