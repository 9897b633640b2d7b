"""The class that authors extend, and the two ways to start it."""

import contextlib
import math
import os
from collections.abc import AsyncIterator, Awaitable, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Generic, TypeAlias, TypedDict, TypeVar, Unpack

from kubeletkit.core import KubeletPaths, StrPath, UsageError
from kubeletkit.dra._claim import AllocatedDevice, Claim, ConfigT
from kubeletkit.dra._config import config_reader
from kubeletkit.dra._device import Device
from kubeletkit.dra.names import check_subdomain
from kubeletkit.internal.cdi import ContainerEdits
from kubeletkit.internal.hooks.runner import HookRunner
from kubeletkit.internal.tasks import service
from kubeletkit.internal.tasks.status import serve_status

T = TypeVar("T")
_Result: TypeAlias = T | Awaitable[T]


class Options(TypedDict, total=False):
    """The keyword arguments of `Driver.run`. `Driver.serve` describes them."""

    paths: KubeletPaths | None
    node_name: str | None
    kubeconfig: StrPath | None
    status_address: str | int | None
    orphan_delay: float | None


class Driver(Generic[ConfigT]):
    """A DRA driver. Set `name`, and write `devices`, `prepare` and perhaps `unprepare`.

    Each hook may be an `async def`, or a plain `def`, which runs in a thread and may block.
    """

    name: str
    """What DeviceClasses select, such as "widgets.example.com"."""

    config: type | None = None
    """A dataclass for the opaque configuration, `dict` for plain JSON, or None to refuse any."""

    serialize: bool = True
    """Whether `prepare` and `unprepare` run for one claim at a time, across all instances.

    If false, only the calls for one and the same claim wait for each other.
    """

    def devices(
        self,
    ) -> AsyncIterator[Iterable[Device]] | Iterator[Iterable[Device]] | _Result[Iterable[Device]]:
        """Yield the whole list of devices, and again at each change. Or just return it.

        Runs once, however often the kubelet restarts. When it returns, the last list stands.
        When it raises, or lists a name twice, all devices turn unhealthy and it is started again,
        with back-off.
        """
        raise NotImplementedError

    def prepare(
        self, claim: Claim[ConfigT]
    ) -> _Result[
        Mapping[AllocatedDevice[ConfigT], ContainerEdits]
        | Mapping[AllocatedDevice[ConfigT] | Claim[ConfigT], ContainerEdits]
        | ContainerEdits
        | None
    ]:
        """Make `claim.devices` ready, and return what each of them adds to a container.

        Edits for the claim as a whole go under the key `claim`, or are returned alone. A container
        gets them once, whichever of the devices it uses.

        Called before the first pod that uses the claim starts on this node. By then the claim's
        UID is checked, its configuration is valid, and `devices` lists all its devices. No other
        claim holds them, or the counters that they need, unless they are shared or the access is
        administrative. It is not repeated for more pods or after a restart. It is repeated after a
        reboot, with `claim.state` as you left it.

        Raising fails this claim alone. The text goes to the pod's events, and the kubelet tries
        again later, as it does after 45 seconds without an answer. If a first call raises or the
        process dies in it, `unprepare` is called before the next.
        """
        return None

    def unprepare(self, claim: Claim[ConfigT]) -> _Result[None]:
        """Optional: undo `prepare`.

        Called after the claim's last pod on this node has stopped, perhaps in another process
        than `prepare`, and perhaps when the claim is gone from the API. It is also called after a
        `prepare` or an `unprepare` that got only halfway, so expect things to be missing. And it
        is called for a claim that the kubelet has forgotten: see `orphan_delay` of `serve`.

        Raising keeps the pod from being deleted, and the kubelet tries again later.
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

        The first half runs before any other hook, and raising there stops the driver. The second
        runs after the socket is gone and every `prepare` and `unprepare` has ended. Pods outlive
        the driver, so leave what they still use.
        """
        return contextlib.nullcontext()

    def run(self, **options: Unpack[Options]) -> None:
        """Serve until SIGTERM or SIGINT, logging to stderr. The options are those of `serve`.

        A mistake such as a bad name ends the process with one sentence.
        """
        service.run(self.serve(**options))

    @contextlib.asynccontextmanager
    async def serve(
        self,
        *,
        paths: KubeletPaths | None = None,
        node_name: str | None = None,
        kubeconfig: StrPath | None = None,
        status_address: str | int | None = None,
        orphan_delay: float | None = 300.0,
    ) -> AsyncIterator[None]:
        """Serve for the length of an `async with` block.

        Registering and publishing go on in the background, so neither the kubelet nor the API
        server need be there yet. On leaving, hooks that are running get 20 seconds to finish.
        Then an `async def` is cancelled. A plain `def` cannot be, so it is waited for.
        Raises `UsageError` for a bad name or option, and `HookError` if `lifespan` fails to set up.

        Args:
            paths: the kubelet's directories; by default from `$KUBELET_ROOT` and `$CDI_ROOT`.
            node_name: by default `$NODE_NAME`.
            kubeconfig: by default what kubectl would use, or else the pod's service account.
            status_address: a port or "HOST:PORT" on which to serve /healthz and /metrics.
            orphan_delay: the seconds for which a prepared claim must be gone from the API, with no
                sign of a container, before it is unprepared with no kubelet asking. None is never.
        """
        # Imported here, so that a unit test of a driver's hooks loads neither gRPC nor HTTP.
        from kubeletkit.dra._instance import Instance
        from kubeletkit.internal.kube import connect

        node = node_name or os.environ.get("NODE_NAME")
        _check(self)
        if not node:
            raise UsageError(
                "the node's name is unknown: set NODE_NAME (in a pod, from spec.nodeName) "
                "or pass node_name"
            )
        check_subdomain("the node name", node)
        if orphan_delay is not None and not (
            isinstance(orphan_delay, int | float)
            and not isinstance(orphan_delay, bool)
            and 0 <= orphan_delay < math.inf
        ):
            raise UsageError(f"orphan_delay must be seconds, or None, not {orphan_delay!r}")
        async with contextlib.AsyncExitStack() as stack:
            client = await stack.enter_async_context(connect(kubeconfig))
            runner = HookRunner(self.name)
            instance = Instance(self, self.devices, runner, paths or KubeletPaths(), client, node)
            if status_address is not None:
                status = serve_status(status_address, instance.problem, instance.metrics)
                await stack.enter_async_context(status)
            await stack.enter_async_context(runner.lifespan(self.lifespan))
            await stack.enter_async_context(instance.running(orphan_delay))
            yield


def _check(driver: Driver) -> None:
    kind = type(driver).__name__
    if not hasattr(driver, "name"):
        raise UsageError(f'{kind} needs a name: set name = "widgets.example.com"')
    check_subdomain("the driver name", driver.name, 63)
    if getattr(driver.devices, "__func__", None) is Driver.devices:
        raise UsageError(f"{kind} needs a devices() method that yields its list of devices")
    config_reader(driver.config)
