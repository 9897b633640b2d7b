"""The class that authors extend, and the two ways to start it."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, TypeAlias, TypeVar, Unpack

from kubeletkit.core import UsageError
from kubeletkit.deviceplugin._servicer import Hooks
from kubeletkit.deviceplugin._serving import Options, serving
from kubeletkit.deviceplugin._values import Allocation, Device
from kubeletkit.internal.tasks import service

T = TypeVar("T")
_Result: TypeAlias = T | Awaitable[T]


class DevicePlugin:
    """Offers one resource to the kubelet. Set `resource`, and write `devices` and `allocate`.

    Each hook may be an `async def`, or a plain `def`, which runs in a thread and may block.
    A hook that runs long shows in the log and the metrics, and in /healthz once it holds up work.
    """

    resource: str
    """The name that pods ask for, such as "example.com/widget"."""

    def devices(
        self,
    ) -> AsyncIterator[Iterable[Device]] | Iterator[Iterable[Device]] | _Result[Iterable[Device]]:
        """Yield the whole list of devices, and again at each change. Or just return it.

        Runs once, however often the kubelet restarts. When it returns, the last list stands.
        When it raises, all devices turn unhealthy and it is started again, with back-off.
        A list with a repeated ID or of over 4 MiB is refused: the first stops the plugin from
        starting, and a later one is logged and leaves the previous list standing.
        """
        raise NotImplementedError

    def allocate(self, devices: Sequence[Device]) -> _Result[Allocation | None]:
        """Say what a container needs to use `devices`, which are all listed and healthy.

        Called when a pod is admitted, and not when a container restarts. It can be called again
        for the same devices, and nothing tells you when they are free. Be quick: the node admits
        no other pod meanwhile. Raising fails this one pod, for good.
        """
        return None

    def prefer(
        self, available: Sequence[Device], required: Sequence[Device], count: int
    ) -> _Result[Iterable[Device]]:
        """Optional: rank the devices of `available` that would suit one container, best first.

        The answer sent is `required`, then your choice, cut or topped up to `count`. The kubelet
        does not always ask, and may not follow the advice. Raising, or taking over 5 seconds, is
        logged and counts as no preference.
        """
        return ()

    def pre_start(self, devices: Sequence[Device]) -> _Result[None]:
        """Optional: get `devices` ready before each start and restart of their container.

        It has 30 seconds. Raising fails that start, and the kubelet tries again later.
        """
        return None

    def lifespan(
        self,
    ) -> (
        AsyncIterator[None]
        | Iterator[None]
        | AbstractAsyncContextManager[object]
        | AbstractContextManager[object]
    ):
        """Optional: set up, `yield` once, clean up.

        The first half runs before any other hook, and raising there stops the plugin. The second
        runs after the sockets are gone, and has 20 seconds. Pods outlive the plugin, so leave what
        they still use.
        """
        return contextlib.nullcontext()

    def run(self, **options: Unpack[Options]) -> None:
        """Serve this plugin as the whole process. See the function `run`."""
        run(self, **options)

    def serve(self, **options: Unpack[Options]) -> AbstractAsyncContextManager[None]:
        """Serve this plugin inside an event loop. See the function `serve`."""
        return serve(self, **options)


def run(*plugins: DevicePlugin, **options: Unpack[Options]) -> None:
    """Serve until SIGTERM or SIGINT, logging to stderr. The options are those of `serve`.

    A mistake such as a bad resource name ends the process with one sentence.
    """
    service.run(serve(*plugins, **options))


@contextlib.asynccontextmanager
async def serve(*plugins: DevicePlugin, **options: Unpack[Options]) -> AsyncIterator[None]:
    """Serve the plugins for the length of an `async with` block.

    The block starts once each plugin's `devices` has yielded or raised. Registration goes on in
    the background, so the kubelet need not be there yet. Raises `UsageError` for a bad resource
    name, first list or socket path, and `HookError` if a `lifespan` fails to set up.

    Args:
        paths: the kubelet's directories; by default below `$KUBELET_ROOT` or /var/lib/kubelet.
        registration: "direct" (the default) calls the kubelet's socket in `device-plugins`;
            "watcher" waits in `plugins_registry` for the kubelet to call.
        heal: whether to register again when the kubelet drops the plugin or another instance
            stops, which kubelets before 1.37 need to survive a rollout. On by default.
        status_address: a port or "HOST:PORT" on which to serve /healthz and /metrics.
    """
    async with serving([_hooks(plugin) for plugin in plugins], **options):
        yield


def _hooks(plugin: DevicePlugin) -> Hooks:
    if not isinstance(plugin, DevicePlugin):
        raise UsageError(f"expected an instance of a DevicePlugin subclass, got {plugin!r}")

    def written(name: str) -> Any:
        hook = getattr(plugin, name)
        return None if getattr(hook, "__func__", None) is getattr(DevicePlugin, name) else hook

    kind = type(plugin).__name__
    if not isinstance(getattr(plugin, "resource", None), str):
        raise UsageError(f'{kind} needs a resource name: set resource = "example.com/widget"')
    if not written("devices"):
        raise UsageError(f"{kind} needs a devices() method that yields its list of devices")
    return Hooks(
        resource=plugin.resource,
        devices=plugin.devices,
        allocate=written("allocate"),
        prefer=written("prefer"),
        pre_start=written("pre_start"),
        lifespan=written("lifespan"),
    )
