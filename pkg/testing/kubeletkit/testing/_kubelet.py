"""The built-in node's device manager, with no cluster around it."""

import asyncio
import contextlib
import itertools
import os
import tempfile
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Self, TypeVar

from kubeletkit.core import KubeletKitError, KubeletPaths, UsageError
from kubeletkit.deviceplugin import DeviceNode, DevicePlugin, Mount
from kubeletkit.deviceplugin.kubelet import DeviceManager
from kubeletkit.deviceplugin.protocol import PLUGIN_TYPE
from kubeletkit.internal.blocking import Blocking, blocking
from kubeletkit.internal.model import Json, uid
from kubeletkit.internal.rpc.watcher import PluginWatcher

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
    """Speaks real gRPC on sockets in a temporary folder, for the length of an `async with`.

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
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        for serving in self._plugins.values():
            self._stack.push_async_callback(serving.aclose)
        await self._stack.aclose()

    async def start(
        self, plugin: DevicePlugin, *, registration: Literal["direct", "watcher"] = "direct"
    ) -> None:
        """Serve `plugin` until `stop` or the kubelet's end. Returns once its list has arrived."""
        if id(plugin) in self._plugins:
            raise UsageError("this plugin is running already; for a rollout, make a second one")
        seen = self._lists.copy()
        serving = contextlib.AsyncExitStack()
        await self._answered(
            serving.enter_async_context(plugin.serve(paths=self.paths, registration=registration))
        )
        self._plugins[id(plugin)] = serving
        await self._listed_again([plugin.resource], seen)

    async def stop(self, plugin: DevicePlugin) -> None:
        """Stop a plugin as SIGTERM would. The kubelet notices a moment later: see `wait_for`."""
        if id(plugin) not in self._plugins:
            raise UsageError("this plugin is not running")
        await self._plugins.pop(id(plugin)).aclose()

    async def wait_for(
        self,
        resource: str,
        *,
        capacity: int | None = None,
        healthy: int | Iterable[str] | None = None,
    ) -> None:
        """Wait until the resource is known, with `capacity` devices if that is given.

        `healthy` is how many of them are allocatable, or exactly which.
        """
        if isinstance(healthy, str):
            healthy = [healthy]
        wanted = healthy if healthy is None or isinstance(healthy, int) else sorted(set(healthy))

        def difference() -> str | None:
            counts = self._manager.capacity().get(resource)
            if counts is None:
                return f"no plugin has listed {resource}"
            ids = sorted(d.id for d in self._manager.allocatable() if d.resource == resource)
            if capacity in (None, counts.capacity) and wanted in (None, len(ids), ids):
                return None
            return f"{resource} has capacity {counts.capacity}, and the healthy devices {ids}"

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
        """Restart the kubelet and wait for its plugins. Containers keep their devices."""
        connected = list(filter(self._manager.connected, self._manager.capacity()))
        await self._life.aclose()
        seen = self._lists.copy()
        await self._boot()
        await self._listed_again(connected, seen)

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
