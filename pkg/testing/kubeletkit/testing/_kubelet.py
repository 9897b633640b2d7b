"""The built-in node's device manager, and a stand-in for its DRA side, with no cluster."""

import asyncio
import contextlib
import itertools
import os
import tempfile
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypeVar

from kubeletkit.core import KubeletKitError, KubeletPaths, Quantity, UsageError
from kubeletkit.deviceplugin import DeviceNode, DevicePlugin, Mount
from kubeletkit.deviceplugin.kubelet import DeviceManager
from kubeletkit.deviceplugin.protocol import PLUGIN_TYPE
from kubeletkit.dra import Device, Driver, NetworkData, NetworkPool
from kubeletkit.internal.blocking import Blocking, blocking
from kubeletkit.internal.model import Json, uid
from kubeletkit.internal.rpc.watcher import PluginWatcher
from kubeletkit.testing._claims import AllocatedClaim, Request
from kubeletkit.testing._drivers import Drivers
from kubeletkit.testing._scheduler import barring_taints

T = TypeVar("T")


@dataclass(frozen=True)
class Container:
    """What a container was started with. `devices` holds the IDs, sorted."""

    devices: Sequence[str]
    env: Mapping[str, str]
    mounts: Sequence[Mount]
    device_nodes: Sequence[DeviceNode]
    annotations: Mapping[str, str]
    cdi_devices: Sequence[str]
    _pod: Json = field(repr=False, compare=False)


class AsyncKubelet:
    """A node in a temporary folder, for the length of an `async with`.

    It speaks real gRPC to device plugins, and calls DRA drivers and network pools directly.
    Any wait that lasts over `timeout` seconds raises TimeoutError, saying what was there instead.
    """

    paths: KubeletPaths
    """Set `KUBELET_ROOT` to `paths.root` for a plugin in another process."""

    def __init__(self, *, timeout: float = 10.0) -> None:
        self.timeout: float = timeout
        self._lists: Counter[str] = Counter()
        self._changed = asyncio.Event()
        self._plugins: dict[int, contextlib.AsyncExitStack] = {}
        self._pods = itertools.count(1)
        self._life = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Self:
        async with contextlib.AsyncExitStack() as stack:
            # pytest's and Bazel's temporary folders have paths too long for a socket.
            parent = "/tmp" if os.access("/tmp", os.W_OK) else None
            root = stack.enter_context(tempfile.TemporaryDirectory(prefix="kk", dir=parent))
            self.paths = KubeletPaths(root, cdi=f"{root}/cdi")
            stack.push_async_callback(self._life.aclose)
            await self._boot()
            self._drivers = Drivers(self.paths, self._notify, lambda: self.timeout)
            stack.push_async_callback(self._drivers.close)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        for serving in self._plugins.values():
            self._stack.push_async_callback(serving.aclose)
        await self._stack.aclose()

    async def start(
        self,
        plugin: DevicePlugin | Driver | NetworkPool,
        *,
        registration: Literal["direct", "watcher"] = "direct",
    ) -> None:
        """Serve `plugin` until `stop` or the kubelet's end. Returns once its list has arrived.

        `registration` is for device plugins.
        """
        if isinstance(plugin, Driver | NetworkPool):
            await self._drivers.start(plugin)
            return
        if isinstance(plugin, type):
            raise UsageError(f"start takes an instance, such as {plugin.__name__}(), not a class")
        if id(plugin) in self._plugins:
            raise UsageError("this plugin is running already; for a rollout, make a second one")
        seen = self._lists.copy()
        serving = contextlib.AsyncExitStack()
        await self._answered(
            serving.enter_async_context(plugin.serve(paths=self.paths, registration=registration))
        )
        self._plugins[id(plugin)] = serving
        await self._listed_again([plugin.resource], seen)

    async def stop(self, plugin: DevicePlugin | Driver | NetworkPool) -> None:
        """Stop a plugin as SIGTERM would. The kubelet notices a moment later: see `wait_for`."""
        if isinstance(plugin, Driver | NetworkPool):
            await self._drivers.stop(plugin)
        elif id(plugin) in self._plugins:
            await self._plugins.pop(id(plugin)).aclose()
        else:
            raise UsageError("this plugin is not running")

    async def wait_for(
        self,
        resource: str,
        *,
        capacity: int | None = None,
        healthy: int | Iterable[str] | None = None,
    ) -> None:
        """Wait until the resource is known, with `capacity` devices if that is given.

        `healthy` is how many of them are allocatable, or exactly which. For a DRA driver, give its
        name: its allocatable devices are those that no taint keeps from claims.
        """
        if isinstance(healthy, str):
            healthy = [healthy]
        wanted = healthy if healthy is None or isinstance(healthy, int) else sorted(set(healthy))

        def difference() -> str | None:
            if self._drivers.knows(resource):
                devices = self._drivers.devices(resource)
                count = len(devices)
                ids = sorted(name for name, d in devices.items() if not barring_taints(d))
            elif counts := self._manager.capacity().get(resource):
                count = counts.capacity
                ids = sorted(d.id for d in self._manager.allocatable() if d.resource == resource)
            else:
                return f"no plugin has listed {resource}"
            if capacity in (None, count) and wanted in (None, len(ids), ids):
                return None
            return f"{resource} has capacity {count}, and the healthy devices {ids}"

        await self._until(difference)

    async def allocate(
        self, resource: str, count: int = 1, *, numa_nodes: Iterable[int] | None = None
    ) -> Container:
        """Admit a pod that asks for `count` devices, and start its one container.

        `numa_nodes` is where a topology manager would want them. If the pod is rejected or the
        start fails, this raises KubeletKitError with the kubelet's message, and holds nothing.
        """
        if count < 1:
            raise UsageError(f"the count must be at least 1, got {count}")
        if self._drivers.knows(resource):
            raise UsageError(f"{resource} is a DRA driver: name its devices to prepare")
        if not self._manager.capacity().get(resource):
            raise KubeletKitError(f"no plugin has listed {resource}")
        container = {"name": "main", "resources": {"limits": {resource: str(count)}}}
        pod = {"metadata": {"uid": f"pod-{next(self._pods)}"}, "spec": {"containers": [container]}}
        affinity = None if numa_nodes is None else frozenset(numa_nodes)
        try:
            await self._answered(self._manager.allocate(pod, container, affinity))
            return await self._run(pod)
        except BaseException:
            self._manager.release(uid(pod))
            raise

    async def restart_container(self, container: Container) -> Container:
        """Start it again, as after a crash: `pre_start` is called, and `allocate` is not."""
        return await self._run(container._pod)

    async def release(self, container: Container) -> None:
        """End the container's pod, so that its devices can be allocated again."""
        self._manager.release(uid(container._pod))

    async def restart(self) -> None:
        """Restart the kubelet and wait for its plugins. Containers keep their devices.

        Drivers are asked for their prepared claims again, which calls no hook.
        """
        connected = list(filter(self._manager.connected, self._manager.capacity()))
        await self._life.aclose()
        seen = self._lists.copy()
        await self._boot()
        await self._listed_again(connected, seen)
        await self._drivers.prepare_again()

    # DRA drivers and network pools. Each is given by the driver's name.

    async def devices(self, driver: str) -> Mapping[str, Device]:
        """What is published, by name, or for a network pool by `pool/name`.

        An unhealthy device has its taint, as on an API server with every feature gate on.
        """
        return self._drivers.devices(driver)

    async def prepare(
        self,
        driver: str,
        *devices: str | Request,
        config: Mapping[str, Any] | None = None,
        class_config: Mapping[str, Any] | None = None,
        capacity: Mapping[str, Quantity | str | int] | None = None,
        name: str | None = None,
    ) -> AllocatedClaim:
        """Allocate a claim these devices, attach those of network pools, and prepare it.

        What the scheduler would never allocate raises UsageError. If the configuration is bad or
        a hook fails, this raises KubeletKitError with the text of the pod's event. The claim is
        then unprepared and detached, and holds nothing.

        Args:
            devices: names, which together make the request "main", or `Request`s.
            config: the claim's opaque parameters, as in a manifest.
            class_config: those of its DeviceClass, which `config` overrides.
            capacity: the amounts that the request "main" asks of each device.
            name: the claim's. Its namespace is "default".
        """
        requests = _requests(devices, capacity)
        return await self._drivers.claim(driver, requests, config, class_config, name, prepare=True)

    async def unprepare(self, claim: AllocatedClaim) -> None:
        """End the claim's last pod: unprepare it, free its devices, and detach those of pools.

        If a hook fails, this raises KubeletKitError, and may be called again.
        """
        await self._drivers.release(claim)

    async def attach(
        self,
        driver: str,
        *devices: str | Request,
        config: Mapping[str, Any] | None = None,
        class_config: Mapping[str, Any] | None = None,
        capacity: Mapping[str, Quantity | str | int] | None = None,
        name: str | None = None,
    ) -> AllocatedClaim:
        """Like `prepare`, for a network pool alone: no node prepares the claim."""
        requests = _requests(devices, capacity)
        return await self._drivers.claim(
            driver, requests, config, class_config, name, prepare=False
        )

    async def detach(self, claim: AllocatedClaim) -> None:
        """Undo `attach`, as `unprepare` does `prepare`. A stopped pool detaches when it starts."""
        await self._drivers.release(claim)

    async def wait_for_status(
        self,
        claim: AllocatedClaim,
        device: str,
        *,
        conditions: Mapping[str, bool | None] | None = None,
        data: Mapping[str, Any] | None = None,
        network: NetworkData | None = None,
    ) -> None:
        """Wait for a `set_status` to show what is given, such as `conditions={"Ready": False}`."""

        def difference() -> str | None:
            if (status := claim.status.get(device)) is None:
                return f"{claim.name} has no status for {device}, only for {list(claim.status)}"
            shown = {each.type: each.status for each in status.conditions}
            agrees = data in (None, status.data) and network in (None, status.network)
            if agrees and (conditions or {}).items() <= shown.items():
                return None
            return f"{device} has {status}"

        await self._until(difference)

    async def fail_device(self, driver: str, device: str, message: str = "") -> None:
        """Have a device count as unhealthy, whatever the driver lists, until `mend_device`.

        To test how the driver finds faults, break its fake hardware instead, and `wait_for`.
        """
        self._drivers.set_fault(driver, device, message)

    async def mend_device(self, driver: str, device: str) -> None:
        """Undo `fail_device`."""
        self._drivers.set_fault(driver, device, None)

    async def restart_driver(self, successor: Driver | NetworkPool) -> None:
        """Stop the driver or pool of that name, and start `successor` on what it has stored.

        Claims stay prepared and attached, with no call of a hook.
        """
        await self._drivers.replace(successor)

    async def reboot(self, *successors: Driver) -> None:
        """Lose the CDI files, restart the kubelet and its drivers, and prepare each claim again.

        A driver starts again as the same object, unless one of `successors` has its name. Device
        plugins and network pools go on running.
        """
        await self._drivers.reboot(successors)
        await self.restart()

    async def _boot(self) -> None:
        self._manager = DeviceManager(self.paths, on_capacity=self._notify, on_list=self._listed)
        await self._life.enter_async_context(self._manager)
        await self._life.enter_async_context(
            PluginWatcher(self.paths, {PLUGIN_TYPE: self._manager})
        )

    async def _run(self, pod: Json) -> Container:
        options = await self._answered(self._manager.run_options(pod, pod["spec"]["containers"][0]))
        return Container(
            devices=sorted(record.id for record in self._manager.assigned(uid(pod), "main")),
            env=options.env,
            mounts=[
                Mount(m.host_path, m.container_path, read_only="ro" in m.options)
                for m in options.mounts
            ],
            device_nodes=[
                DeviceNode(d.host_path or d.path, container_path=d.path, permissions=d.permissions)
                for d in options.devices
            ],
            annotations=options.annotations,
            cdi_devices=list(options.cdi_devices),
            _pod=pod,
        )

    def _listed(self, resource: str) -> None:
        self._lists[resource] += 1
        self._notify()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _listed_again(self, resources: Sequence[str], seen: Counter[str]) -> None:
        def missing() -> str | None:
            late = [resource for resource in resources if self._lists[resource] == seen[resource]]
            return f"no list has arrived for {', '.join(late)}" if late else None

        await self._until(missing)

    async def _until(self, obstacle: Callable[[], str | None]) -> None:
        try:
            async with asyncio.timeout(self.timeout):
                while obstacle():
                    await self._changed.wait()
        except TimeoutError:
            raise TimeoutError(f"after {self.timeout:g} s, {obstacle()}") from None

    async def _answered(self, call: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout(self.timeout):
                return await call
        except TimeoutError:
            raise TimeoutError(f"after {self.timeout:g} s, the plugin has not answered") from None


def _requests(
    devices: Sequence[str | Request], capacity: Mapping[str, Quantity | str | int] | None
) -> list[Request]:
    requests = [each for each in devices if isinstance(each, Request)]
    names = [each for each in devices if not isinstance(each, Request)]
    if not names and (capacity or not requests):
        raise UsageError("name one or more devices; a Request has a capacity of its own")
    return [Request("main", names, capacity=capacity or {}), *requests] if names else requests


class Kubelet(Blocking[AsyncKubelet]):
    """`AsyncKubelet` with blocking methods, for the length of a `with`.

    The kubelet and the plugins that it starts run on a thread of their own, so change a
    plugin's fake hardware through something thread-safe, such as a `queue.Queue`.
    """

    def __init__(self, *, timeout: float = 10.0) -> None:
        super().__init__(AsyncKubelet(timeout=timeout))

    @property
    def paths(self) -> KubeletPaths:
        """Set `KUBELET_ROOT` to `paths.root` for a plugin in another process."""
        return self._inner.paths

    @property
    def timeout(self) -> float:
        """The seconds after which any wait raises TimeoutError."""
        return self._inner.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._inner.timeout = seconds

    def _join_timeout(self) -> float:
        return self.timeout

    start = blocking(AsyncKubelet.start)
    stop = blocking(AsyncKubelet.stop)
    wait_for = blocking(AsyncKubelet.wait_for)
    allocate = blocking(AsyncKubelet.allocate)
    restart_container = blocking(AsyncKubelet.restart_container)
    release = blocking(AsyncKubelet.release)
    restart = blocking(AsyncKubelet.restart)
    devices = blocking(AsyncKubelet.devices)
    prepare = blocking(AsyncKubelet.prepare)
    unprepare = blocking(AsyncKubelet.unprepare)
    attach = blocking(AsyncKubelet.attach)
    detach = blocking(AsyncKubelet.detach)
    wait_for_status = blocking(AsyncKubelet.wait_for_status)
    fail_device = blocking(AsyncKubelet.fail_device)
    mend_device = blocking(AsyncKubelet.mend_device)
    restart_driver = blocking(AsyncKubelet.restart_driver)
    reboot = blocking(AsyncKubelet.reboot)
