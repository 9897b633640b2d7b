"""The device manager: hands the devices that plugins offer to containers."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self

from kubeletkit.core import KubeletKitError, KubeletPaths, Quantity, Rejection
from kubeletkit.deviceplugin.kubelet._choice import choose, device_hints
from kubeletkit.deviceplugin.kubelet._endpoints import Endpoint
from kubeletkit.deviceplugin.kubelet._inventory import Counts, DeviceRecord, Inventory
from kubeletkit.deviceplugin.kubelet._options import RunOptions, merge
from kubeletkit.deviceplugin.kubelet._pod_devices import Grant, PodDevices
from kubeletkit.deviceplugin.kubelet.connections import Connections, check_resource_name
from kubeletkit.deviceplugin.protocol import HEALTHY, UNHEALTHY, VERSION
from kubeletkit.internal.metrics import Family, Histogram
from kubeletkit.internal.model import Json, limits, pod_limits, uid
from kubeletkit.internal.model.extended import unclaimed, unclaimed_pod
from kubeletkit.internal.model.hints import Hint
from kubeletkit.internal.store import CorruptCheckpoint
from kubeletkit.proto.deviceplugin.v1beta1 import api_pb2

_log = logging.getLogger(__name__)


class DeviceManager:
    """Serves kubelet.sock while entered, and is the plugin watcher's "DevicePlugin" handler.

    `on_capacity` is called when `capacity()` has changed, `on_health` with the UID of a pod
    whose `health()` has, and `on_list` with the resource of every list that arrives. A resource
    is forgotten `grace` seconds after its last plugin left.
    """

    def __init__(
        self,
        paths: KubeletPaths,
        *,
        on_capacity: Callable[[], None] = lambda: None,
        on_health: Callable[[str], None] = lambda pod_uid: None,
        on_list: Callable[[str], None] = lambda resource: None,
        grace: float = 300.0,
    ) -> None:
        self.had_checkpoint = False
        self._paths = paths
        self._on_capacity = on_capacity
        self._on_health = on_health
        self._on_list = on_list
        self._grace = grace
        self._connections = Connections(paths, on_list=self._listed, on_gone=self._gone)
        self._pods = PodDevices(paths.device_plugins / "kubelet_internal_checkpoint")
        self._inventories: dict[str, Inventory] = {}
        self._departed: dict[str, Endpoint] = {}
        self._forgotten: set[str] = set()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._turn = asyncio.Lock()
        self._allocating: str | None = None
        self._skips_bare_nodes = False
        self._stack = contextlib.AsyncExitStack()
        self._allocations = Histogram(
            "kubelet_device_plugin_alloc_duration_seconds",
            "How long plugins took to answer Allocate.",
            "resource_name",
        )
        self.metrics: Sequence[Family] = self._connections.registrations, self._allocations

    async def __aenter__(self) -> Self:
        self._paths.device_plugins.mkdir(mode=0o750, parents=True, exist_ok=True)
        self._restore()
        await self._stack.enter_async_context(self._connections.listen())
        for resource in self._inventories:
            self._forget_later(resource)
        return self

    async def __aexit__(self, *_: object) -> None:
        for timer in self._timers.values():
            timer.cancel()
        await self._stack.aclose()

    # The plugin watcher's handler.

    def validate(self, name: str, endpoint: str, versions: Sequence[str]) -> None:
        """Raises `KubeletKitError` for a bad resource name, or a plugin without our API version."""
        if VERSION not in versions:
            raise KubeletKitError(
                f"manager version, {VERSION}, is not among plugin supported versions "
                f"[{' '.join(versions)}]"
            )
        try:
            check_resource_name(name)
        except KubeletKitError as error:
            raise KubeletKitError(f"invalid name of device plugin socket: {error}") from None

    async def register(self, name: str, endpoint: str, versions: Sequence[str]) -> None:
        """Connects to the plugin of the resource `name`, and follows its list of devices."""
        await self._connections.connect(name, Path(endpoint))

    async def deregister(self, name: str, endpoint: str) -> None:
        """Drops a plugin whose socket is gone."""
        await self._connections.disconnect(name, Path(endpoint))

    # What the node reports.

    def capacity(self) -> dict[str, Counts]:
        """The counts of every resource seen. A forgotten one stays, at zero."""
        counts = {resource: inventory.counts for resource, inventory in self._inventories.items()}
        return dict.fromkeys(self._forgotten, Counts(0, 0)) | counts

    def connected(self, resource: str) -> bool:
        """Whether a plugin serves `resource` at the moment."""
        return self._connections.endpoints.active(resource) is not None

    def allocatable(self) -> list[DeviceRecord]:
        """The healthy devices, those in use included."""
        return [
            DeviceRecord(resource, id_, device.place)
            for resource, inventory in self._inventories.items()
            for id_, device in inventory.listed.items()
            if id_ in inventory.healthy
        ]

    def assigned(self, pod_uid: str, container_name: str) -> list[DeviceRecord]:
        """A container's devices, with the topology that they had when it got them."""
        return [
            DeviceRecord(resource, id_, place or None)
            for resource, grant in self._pods.of_container(pod_uid, container_name).items()
            for id_, place in grant.devices.items()
        ]

    def health(self, pod_uid: str, container_name: str) -> list[Json]:
        """An app container's `allocatedResourcesStatus`."""
        statuses: list[Json] = []
        for resource, grant in sorted(self._pods.of_container(pod_uid, container_name).items()):
            inventory = self._inventories.get(resource) or Inventory()
            devices = [
                {
                    "resourceID": id_,
                    "health": HEALTHY if inventory.shows_healthy(id_) else UNHEALTHY,
                }
                for id_ in sorted(grant.devices)
            ]
            statuses.append({"name": resource, "resources": devices})
        return statuses

    # Admission.

    def hints(
        self, pod: Json, container: Json, numa_nodes: Collection[int]
    ) -> dict[str, list[Hint] | None]:
        """Where each of the container's resources could come from. None is "no opinion"."""
        grants = self._pods.of_container(uid(pod), container["name"])
        return {
            resource: self._hints(
                resource,
                count,
                numa_nodes,
                held=grants[resource].devices if resource in grants else (),
                reusable=self._pods.reusable(pod, resource),
            )
            for resource, count in self._wanted(limits(unclaimed(pod, container))).items()
        }

    def pod_hints(self, pod: Json, numa_nodes: Collection[int]) -> dict[str, list[Hint] | None]:
        """Like `hints`, for the most that the pod needs at one time."""
        grants = self._pods.of_pod(uid(pod))
        return {
            resource: self._hints(
                resource,
                count,
                numa_nodes,
                held={id_ for g in grants if g.resource == resource for id_ in g.devices},
            )
            for resource, count in self._wanted(pod_limits(unclaimed_pod(pod))).items()
        }

    async def allocate(
        self,
        pod: Json,
        container: Json,
        affinity: frozenset[int] | None = None,
        *,
        running: bool = False,
    ) -> None:
        """Give a container its devices. Call it for init containers first, in order.

        A container that was found `running` after a restart keeps what it has, plugin or no
        plugin. Raises Rejection; `release` then frees what the pod's other containers got.
        """
        try:
            for resource, count in self._wanted(limits(unclaimed(pod, container))).items():
                if self._needs_devices(uid(pod), container["name"], resource, count, running):
                    await self._grant(pod, container["name"], resource, count, affinity)
        except KubeletKitError as error:
            raise Rejection.unexpected(error) from error

    async def run_options(self, pod: Json, container: Json) -> RunOptions:
        """Call this before every start of a container. Raising fails that one start."""
        name = container["name"]
        for resource, count in self._wanted(limits(unclaimed(pod, container))).items():
            if resource not in self._pods.of_container(uid(pod), name):
                await self._grant(pod, name, resource, count, None)
        grants = self._pods.of_container(uid(pod), name).values()
        for grant in grants:
            await self._pre_start(grant)
        return merge([grant.reply for grant in grants])

    def release(self, pod_uid: str) -> None:
        """Free the devices of a pod that is gone, finished or rejected. Plugins are not told."""
        if self._free(pod_uid):
            self._save_if_possible()

    def retain(self, pod_uids: Iterable[str]) -> None:
        """Release every pod but these."""
        gone = self._pods.pods().difference(pod_uids)
        for pod_uid in gone:
            self._free(pod_uid)
        if gone:
            self._save_if_possible()

    def _wanted(self, asked: Mapping[str, Quantity]) -> dict[str, int]:
        return {
            resource: amount.value
            for resource, amount in asked.items()
            if amount and (resource in self._inventories or self._pods.holders(resource))
        }

    def _hints(
        self,
        resource: str,
        count: int,
        numa_nodes: Collection[int],
        *,
        held: Collection[str],
        reusable: Collection[str] = (),
    ) -> list[Hint] | None:
        inventory = self._inventories.get(resource)
        if inventory is None or not inventory.has_topology:
            return None
        if held:
            available = Counter(map(inventory.place, held if len(held) == count else ()))
            reusable = ()
        else:
            available = Counter({place: len(ids) for place, ids in inventory.free.items()})
        if self._skips_bare_nodes:
            equipped = {node for place in inventory.sizes for node in place or ()}
            numa_nodes = [node for node in numa_nodes if node in equipped] or numa_nodes
        return device_hints(
            count,
            numa_nodes,
            everything=inventory.sizes,
            available=available,
            reusable=[inventory.place(id_) for id_ in reusable],
        )

    def _needs_devices(
        self, pod_uid: str, container: str, resource: str, count: int, running: bool
    ) -> bool:
        grant = self._pods.of_container(pod_uid, container).get(resource)
        if grant and len(grant.devices) != count:
            raise KubeletKitError(
                f'pod "{pod_uid}" container "{container}" changed request for resource '
                f'"{resource}" from {len(grant.devices)} to {count}'
            )
        if running:
            return False
        if grant and not self._usable(resource).healthy.issuperset(grant.devices):
            raise KubeletKitError(
                "previously allocated devices are no longer healthy; "
                f"cannot allocate unhealthy devices {resource}"
            )
        return grant is None

    def _usable(self, resource: str) -> Inventory:
        inventory = self._inventories.get(resource)
        if inventory is None:
            raise KubeletKitError(f"cannot allocate unregistered device {resource}")
        if not inventory.healthy:
            raise KubeletKitError(
                f"no healthy devices present; cannot allocate unhealthy devices {resource}"
            )
        return inventory

    def _endpoint(self, resource: str) -> Endpoint:
        endpoint = self._connections.endpoints.active(resource)
        if endpoint is None:
            raise KubeletKitError(f"unknown Device Plugin {resource}")
        return endpoint

    async def _grant(
        self, pod: Json, container: str, resource: str, count: int, affinity: frozenset[int] | None
    ) -> None:
        # Devices stay free until the plugin has answered, so only one choice is made at a time.
        async with self._turn:
            self._allocating = uid(pod)
            inventory = self._usable(resource)
            reusable = self._pods.reusable(pod, resource)
            needed, available = count - len(reusable), sum(map(len, inventory.free.values()))
            if available < needed:
                raise KubeletKitError(
                    f"requested number of devices unavailable for {resource}. "
                    f"Requested: {needed}, Available: {available}"
                )
            choice = choose(count, reusable, inventory.free, affinity)
            ids = choice.settle(await self._endpoint(resource).preference(choice))
            if len(ids) < count:
                raise KubeletKitError(f"the devices of {resource} went away during allocation")
            endpoint = self._endpoint(resource)
            with self._allocations.timing(lambda error: (resource,)):
                reply = await endpoint.allocate(ids)
            if self._allocating is None:
                raise KubeletKitError("the pod ended during allocation")
            devices = {id_: inventory.place(id_) for id_ in ids}
            self._pods.add(uid(pod), Grant(container, resource, devices, reply))
            # A newer list may have come in meanwhile.
            self._inventories.get(resource, inventory).take(ids)
            self._save()

    async def _pre_start(self, grant: Grant) -> None:
        resource = grant.resource
        # After a restart, whether a plugin wants PreStartContainer is unknown until it registers.
        if endpoint := self._connections.endpoints.active(resource) or self._departed.get(resource):
            await endpoint.pre_start(grant.devices)
        elif resource not in self._inventories:
            raise KubeletKitError(
                f"endpoint not found in cache for a registered resource: {resource}"
            )

    def _free(self, pod_uid: str) -> bool:
        if self._allocating == pod_uid:
            self._allocating = None
        grants = self._pods.remove(pod_uid)
        for grant in grants:
            if inventory := self._inventories.get(grant.resource):
                inventory.give_back(grant.devices)
        return bool(grants)

    # News from plugins.

    def _listed(self, resource: str, devices: Sequence[api_pb2.Device]) -> None:
        holders = self._pods.holders(resource)
        before = self._inventories.get(resource)
        now = self._inventories[resource] = Inventory(devices, holders)
        if before is None:
            self._save_if_possible()
        if before is None or before.counts != now.counts:
            self._on_capacity()
        shown = before or Inventory()
        for pod_uid in {
            holder
            for id_, holder in holders.items()
            if shown.shows_healthy(id_) != now.shows_healthy(id_)
        }:
            self._on_health(pod_uid)
        self._on_list(resource)

    def _gone(self, last: Endpoint) -> None:
        resource = last.resource
        if inventory := self._inventories.get(resource):
            self._departed[resource] = last
            inventory.withdraw()
            self._forget_later(resource)
            self._on_capacity()

    def _forget_later(self, resource: str) -> None:
        if timer := self._timers.get(resource):
            timer.cancel()
        loop = asyncio.get_running_loop()
        self._timers[resource] = loop.call_later(self._grace, self._forget, resource)

    def _forget(self, resource: str) -> None:
        del self._timers[resource]
        self._departed.pop(resource, None)
        if not self.connected(resource):
            del self._inventories[resource]
            self._forgotten.add(resource)
            self._save_if_possible()
            self._on_capacity()

    # The checkpoint.

    def _restore(self) -> None:
        try:
            resources = self._pods.load()
        except CorruptCheckpoint as error:
            kept = self._pods.checkpoint.set_aside()
            _log.error("%s; it is kept as %s, and no device counts as in use", error, kept)
            return
        self.had_checkpoint = resources is not None
        self._inventories = {resource: Inventory() for resource in resources or ()}

    def _save(self) -> None:
        try:
            self._pods.save(self._inventories)
        except OSError as error:
            raise KubeletKitError(
                f"failed to write checkpoint file {self._pods.checkpoint.path}: {error.strerror}"
            ) from error

    def _save_if_possible(self) -> None:
        """For changes that a restart would work out again."""
        try:
            self._save()
        except KubeletKitError as error:
            _log.error("%s", error)
