"""The same kubelet, for tests that are not coroutines."""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Coroutine, Iterable
from typing import Any, Literal, Self, TypeVar

from kubeletkit.core import KubeletPaths
from kubeletkit.deviceplugin import DevicePlugin
from kubeletkit.testing._kubelet import AsyncKubelet, Container

T = TypeVar("T")


class Kubelet:
    """`AsyncKubelet` with blocking methods, for the length of a `with`.

    The kubelet and the plugins that it starts run on a thread of their own, so change a
    plugin's fake hardware through something thread-safe, such as a `queue.Queue`.
    """

    def __init__(self, *, timeout: float = 10.0) -> None:
        self._kubelet = AsyncKubelet(timeout=timeout)

    def __enter__(self) -> Self:
        started: concurrent.futures.Future[None] = concurrent.futures.Future()
        finished = asyncio.Event()

        async def idle() -> None:
            self._loop = asyncio.get_running_loop()
            started.set_result(None)
            await finished.wait()

        with contextlib.ExitStack() as stack:
            thread = threading.Thread(
                target=asyncio.run, args=[idle()], name="kubelet", daemon=True
            )
            thread.start()
            started.result()
            stack.callback(thread.join, self.timeout)
            stack.callback(self._loop.call_soon_threadsafe, finished.set)
            self._call(self._kubelet.__aenter__())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            self._call(self._kubelet.__aexit__())

    @property
    def paths(self) -> KubeletPaths:
        """Set `KUBELET_ROOT` to `paths.root` for a plugin in another process."""
        return self._kubelet.paths

    @property
    def timeout(self) -> float:
        """The seconds after which any wait raises TimeoutError."""
        return self._kubelet.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._kubelet.timeout = seconds

    def start(
        self, plugin: DevicePlugin, *, registration: Literal["direct", "watcher"] = "direct"
    ) -> None:
        """See `AsyncKubelet.start`."""
        self._call(self._kubelet.start(plugin, registration=registration))

    def stop(self, plugin: DevicePlugin) -> None:
        """See `AsyncKubelet.stop`."""
        self._call(self._kubelet.stop(plugin))

    def wait_for(
        self,
        resource: str,
        *,
        capacity: int | None = None,
        healthy: int | Iterable[str] | None = None,
    ) -> None:
        """See `AsyncKubelet.wait_for`."""
        self._call(self._kubelet.wait_for(resource, capacity=capacity, healthy=healthy))

    def allocate(
        self, resource: str, count: int = 1, *, numa_nodes: Iterable[int] | None = None
    ) -> Container:
        """See `AsyncKubelet.allocate`."""
        return self._call(self._kubelet.allocate(resource, count, numa_nodes=numa_nodes))

    def restart_container(self, container: Container) -> Container:
        """See `AsyncKubelet.restart_container`."""
        return self._call(self._kubelet.restart_container(container))

    def release(self, container: Container) -> None:
        """See `AsyncKubelet.release`."""
        self._call(self._kubelet.release(container))

    def restart(self) -> None:
        """See `AsyncKubelet.restart`."""
        self._call(self._kubelet.restart())

    def _call(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()
