"""The container manager: admits pods, says what their containers get, and takes it back.

Each kind of resource has a `ResourceManager`. At admission the topology manager has them allocate
on agreed NUMA nodes, the pod must fit beside the active ones, and the resizer records its size.
Before each start they add to the container's `RunContainerOptions`. Claims are prepared and
unprepared apart from all that, because their drivers may take any time to answer.
"""

import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from kubeletkit.core import KubeletPaths, Quantity, Rejection, UsageError
from kubeletkit.deviceplugin.kubelet import DeviceRecord
from kubeletkit.dra.kubelet import PLUGIN_TYPE, ClaimManager
from kubeletkit.internal.cgroups.limits import Limits
from kubeletkit.internal.kube import Events
from kubeletkit.internal.model import (
    Json,
    Resources,
    Shortage,
    all_containers,
    app_containers,
    ephemeral_containers,
    extended,
    has_pod_level,
    pod_limits,
    pod_requests,
    quantities,
    shortage,
    total,
    uid,
)
from kubeletkit.internal.releases import Release, has
from kubeletkit.internal.rpc.watcher import PluginWatcher
from kubeletkit.internal.tasks import Signal
from kubeletkit.machine.hardware import Machine
from kubeletkit.machine.memory_manager import Block
from kubeletkit.machine.topology_manager import TopologyManager
from kubeletkit.node._cm.cpus import Cpus
from kubeletkit.node._cm.devices import Claims, Devices
from kubeletkit.node._cm.memory import HugePages, Memory
from kubeletkit.node._cm.resource_manager import ResourceManager
from kubeletkit.node._sysctls import admit_sysctls
from kubeletkit.node.config import KubeletConfig
from kubeletkit.podresources.kubelet import PodResourcesServer
from kubeletkit.resize.kubelet import Resizer
from kubeletkit.runtime import RunContainerOptions, Runtime


class ContainerManager:
    """`advertised` gives the Node's extended resources, whoever wrote them there.

    `wake` is called with the UID of a pod that should be synced.
    """

    def __init__(
        self,
        *,
        paths: KubeletPaths,
        config: KubeletConfig,
        machine: Machine,
        allocatable: Resources,
        advertised: Callable[[], Awaitable[Resources]],
        claims: ClaimManager,
        runtime: Runtime,
        events: Events,
        wake: Callable[[str], None],
    ) -> None:
        self._paths = paths
        self._gates = config.feature_gates
        self._unsafe_sysctls = config.allowed_unsafe_sysctls
        self._node_allocatable = allocatable
        self._advertised = advertised
        self._runtime = runtime
        self._active: dict[str, Json] = {}  # by UID: admitted, and not yet released

        # With the three methods under "The resizer's host", this makes a `resize.kubelet.Host`.
        self.allocatable = {key: allocatable[key] for key in ("cpu", "memory")}
        self.static_cpu_policy = config.cpu_manager_policy == "static"
        self.active_pods = self._active.values
        self.wake = wake
        self.event = events.emit

        self.capacity_changed = Signal()
        self._devices = Devices(paths, on_capacity=self.capacity_changed.set, on_health=wake)
        self._claims = claims
        self._cpus = Cpus(machine, config, paths.root)
        self._memory = Memory(machine, config, paths.root)
        hugepages = HugePages(machine, self.event)
        self._managers: list[ResourceManager] = [
            self._devices,
            Claims(claims),
            self._cpus,
            self._memory,
            hugepages,
        ]
        self._topology = TopologyManager(machine, config, self._managers)
        self._resizer = resizer = Resizer(
            paths.root,
            self,
            pod_level=self._gates["InPlacePodLevelResourcesVerticalScaling"],
            static_memory_policy=config.memory_manager_policy == "Static",
        )

        # The calls that one part answers alone.
        self.device_capacity = self._devices.capacity
        self.pod_hugepages = hugepages.pod_limits
        self.prepare_claims = claims.prepare
        self.unprepare_claims = claims.unprepare
        self.retain_claims = claims.retain
        self.allocated = resizer.allocated
        self.allocated_pods = resizer.allocated_pods
        self.to_restart = resizer.to_restart
        self.actuate_resize = resizer.actuate
        self.retry_deferred_resizes = resizer.retry_deferred
        self.resize_conditions = resizer.conditions
        self.pod_status = resizer.pod_status
        self.metrics = [family for manager in self._managers for family in manager.metrics]
        self.metrics += [*self._topology.metrics, *resizer.metrics]

    def follow(self, release: Release) -> None:
        """Before the first admission: where kubelets differ, behave as that of `release`."""
        for manager in self._managers:
            manager.follow(release)

    @contextlib.asynccontextmanager
    async def serve_plugins(self) -> AsyncIterator[bool]:
        """Let plugins and drivers register. Yields whether the devices had a checkpoint."""
        async with (
            self._claims as claims,
            self._devices as devices,
            PluginWatcher(self._paths, {"DevicePlugin": devices, PLUGIN_TYPE: claims}),
        ):
            yield devices.had_checkpoint

    def serve_pod_resources(
        self, pods: Callable[[], Iterable[Json]], release: Release
    ) -> PodResourcesServer:
        source = _Holdings(
            pods, self.active_pods, self._devices, self._cpus, self._memory, self._claims
        )
        hides = has("GetHidesFinishedPods", release)
        return PodResourcesServer(self._paths, source, gates=self._gates, get_hides_finished=hides)

    async def admit(self, pod: Json, running: Collection[str]) -> None:
        """Give `pod` all that it asks for, or raise `Rejection`. Admit one pod at a time.

        `running` names its containers that outlived a restart of the node. After a rejection,
        `release` the pod once those have stopped. After an `ApiError`, try again.
        """
        admit_sysctls(pod, self._unsafe_sysctls)
        sized = self.allocated(pod)
        if has_pod_level(sized) and not self._gates["PodLevelResources"]:
            raise Rejection(
                "PodLevelResourcesNotSupported", "PodLevelResources feature gate is disabled"
            )
        if extended.claim_name(pod) and not (self._gates["DRAExtendedResource"] or running):
            raise Rejection.unexpected(
                f"the pod's extended resources come from ResourceClaim {extended.claim_name(pod)}, "
                "but the feature gate DRAExtendedResource is off on this node"
            )
        asked = {key for key, n in _charged(sized).items() if n and "/" in key}
        foreign = asked - set(self.device_capacity())
        advertised = await self._advertised() if foreign else {}
        await self._topology.admit(sized, running)
        if short := self._shortage(sized, advertised, adopted=bool(running)):
            raise Rejection(short.reason, short.message)
        try:
            self._resizer.admit(pod)
        except OSError as error:
            raise Rejection.unexpected(f"could not save the allocation: {error}") from error
        # A kubelet lets these pass too, since a scheduler extender may be what counts them.
        for resource in sorted(foreign - set(advertised)):
            message = (
                f"The pod gets no device for {resource}: this node does not list it, and the "
                "scheduler made no ResourceClaim for it, as it makes none for a pod with a nodeName"
            )
            self.event(pod, "Warning", "ExtendedResourceNotProvided", message)
        self._active[uid(pod)] = pod
        self._reconcile()

    def update(self, pod: Json) -> None:
        """Take note of a newer version of a pod, which may ask for a resize."""
        if uid(pod) in self._active:
            try:
                pod_requests(pod), pod_limits(pod)
            except UsageError as error:  # an amount so large that only the API server takes it
                self.event(pod, "Warning", "ResizeInfeasible", str(error))
                return
            self._active[uid(pod)] = pod
            self._resizer.review(pod)

    def reviewed(self, pod: Json) -> Json:
        """The version of `pod` that `admit` or `update` last took, while the pod is active."""
        return self._active.get(uid(pod), pod)

    def release(self, pod_uid: str) -> None:
        """Free all but the pod's claims, which only their drivers can. May repeat."""
        self._active.pop(pod_uid, None)
        for manager in self._managers:
            manager.release(pod_uid)
        self._resizer.release(pod_uid)
        self._reconcile()

    def retain(self, pod_uids: Collection[str]) -> None:
        """Before the first admission: release the pods that ended while the node was down."""
        for manager in self._managers:
            manager.retain(pod_uids)
        self._resizer.retain(pod_uids)

    def pod_limits(self, pod: Json) -> Limits:
        return self._enforced(pod, None, self._resizer.pod_limits(pod))

    async def run_options(self, pod: Json, container: Json) -> RunContainerOptions:
        """What to start `container` with. Call it right before each start: plugins are told."""
        name, options = container["name"], RunContainerOptions()
        for manager in self._managers:
            options = await manager.add_run_options(pod, container, options)
        if container in ephemeral_containers(pod):
            return options
        return replace(options, limits=self._enforced(pod, name, self._resizer.starting(pod, name)))

    def started(self, pod: Json, name: str) -> None:
        """Call it after each start, during which the shared pool of CPUs may have changed."""
        self._reconcile(started=(uid(pod), name))

    def container_status(self, pod: Json, container: Json, running: bool) -> Json:
        """The fields of a container's status that are about its resources."""
        status = self._resizer.container_status(pod, container, running)
        if self._gates["ResourceHealthStatus"] and container in app_containers(pod):
            health = [each for m in self._managers for each in m.resource_health(pod, container)]
            if health:
                status["allocatedResourcesStatus"] = health
        return status

    # The resizer's host.

    async def set_pod_limits(self, pod: Json, limits: Limits) -> None:
        await self._runtime.update_resources(uid(pod), None, self._enforced(pod, None, limits))

    async def set_container_limits(self, pod: Json, name: str, limits: Limits) -> None:
        await self._runtime.update_resources(uid(pod), name, self._enforced(pod, name, limits))

    def memory_usage(self, pod: Json, name: str | None) -> int | None:
        return self._runtime.memory_usage(uid(pod), name)

    def _reconcile(self, started: tuple[str, str] | None = None) -> None:
        for manager in self._managers:
            manager.reconcile(self._runtime, self._active.values(), started)

    def _enforced(self, pod: Json, name: str | None, limits: Limits) -> Limits:
        """The limits of a container, or of the pod for None. Exclusive CPUs need no quota."""
        names = [name] if name else [container["name"] for container in all_containers(pod)]
        exclusive = any(self._cpus.exclusive(uid(pod), each) for each in names)
        if exclusive and self._gates["DisableCPUQuotaWithExclusiveCPUs"]:
            return replace(limits, cpu_quota=None)
        return limits

    def _shortage(self, pod: Json, advertised: Resources, *, adopted: bool) -> Shortage | None:
        """The fit check, for a pod that has been given its devices."""
        healthy = {key: counts.allocatable for key, counts in self.device_capacity().items()}
        wanted = {k: n for k, n in _charged(pod).items() if not (adopted and k in healthy)}
        wanted["pods"] = Quantity(1)
        used = total(_charged(self.allocated(other)) for other in self._active.values())
        used["pods"] = Quantity(len(self._active))
        classes = {key: Quantity(0) for key in wanted if key.startswith(extended.CLASS_PREFIX)}
        room = classes | self._node_allocatable | advertised | quantities(healthy)
        if shortage(wanted, used, room) is None:
            return None
        # A device that is in use counts as allocatable, even if it has turned unhealthy since.
        in_use = {
            (device.resource, device.id)
            for holder in (pod, *self._active.values())
            for container in all_containers(holder)
            for device in self._devices.assigned(uid(holder), container["name"])
        }
        held = Counter(resource for resource, _ in in_use)
        return shortage(wanted, used, room | quantities(held | Counter(healthy)))


def _charged(pod: Json) -> Resources:
    return pod_requests(extended.unclaimed_pod(pod))


@dataclass
class _Holdings:
    """The pod resources server's `Source` and `MemorySource`."""

    pods: Callable[[], Iterable[Json]]
    active_pods: Callable[[], Iterable[Json]]
    _devices: Devices
    _cpus: Cpus
    _memory: Memory
    _claims: ClaimManager

    def __post_init__(self) -> None:
        self.claims = self._claims.claims
        self.allocatable_devices = self._devices.allocatable
        self.allocatable_cpus = self._cpus.allocatable
        self.allocatable_memory = self._memory.allocatable

    def devices(self, pod: Json, container: Json) -> Sequence[DeviceRecord]:
        return self._devices.assigned(uid(pod), container["name"])

    def cpus(self, pod: Json, container: Json) -> frozenset[int]:
        return self._cpus.exclusive(uid(pod), container["name"])

    def memory(self, pod: Json, container: Json) -> Sequence[Block]:
        return self._memory.blocks(uid(pod), container["name"])
