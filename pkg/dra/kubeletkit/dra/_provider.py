"""What a `Driver` and a `NetworkPool` have in common, and the two ways to start them."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import TypeAlias, TypedDict, TypeVar, Unpack

from kubeletkit.core import KubeletPaths, StrPath, UsageError
from kubeletkit.dra import _status
from kubeletkit.dra._claim import AllocatedDevice, Claim
from kubeletkit.dra._device import Device
from kubeletkit.dra._status import DeviceStatus
from kubeletkit.internal.tasks import service

T = TypeVar("T")
Result: TypeAlias = T | Awaitable[T]

# Leaves time to close down within a pod's default grace period of 30 s.
DRAIN_SECONDS = 20.0
# Where a provider that is being served keeps the receivers of `set_status`.
LISTENERS = "_kubeletkit_listeners"


class Options(TypedDict, total=False):
    """The keyword arguments of `run`. `serve` describes them."""

    paths: KubeletPaths | None
    node_name: str | None
    kubeconfig: StrPath | None
    status_address: str | int | None
    orphan_delay: float | None
    namespace: str | None


class Provider:
    """The base of `Driver` and `NetworkPool`."""

    def devices(
        self,
    ) -> AsyncIterator[Iterable[Device]] | Iterator[Iterable[Device]] | Result[Iterable[Device]]:
        """Yield the whole list of devices, and again at each change. Or just return it.

        A driver's runs once, however often the kubelet restarts, and a pool's each time that this
        copy gets the Lease. When it returns, the last list stands. When it raises, or lists a name
        twice, all devices turn unhealthy and it is started again, with back-off.
        """
        raise NotImplementedError

    def lifespan(
        self,
    ) -> (
        AsyncIterator[None]
        | Iterator[None]
        | AbstractAsyncContextManager[object]
        | AbstractContextManager[object]
    ):
        """Optional: set up, `yield` once, clean up.

        The first half runs before any other hook, and raising there stops the process. The second
        runs after every other hook has ended. Pods outlive the process, so leave what they use.
        """
        return contextlib.nullcontext()

    def set_status(
        self,
        device: AllocatedDevice | str,
        status: DeviceStatus,
        *,
        claim: Claim | str | None = None,
    ) -> None:
        """Update a device's status on the claims for which it is prepared, or attached, here.

        Call it from any thread or task. It returns at once, and the status is written in the
        background, with retries. One that changes nothing costs no request.

        Args:
            device: one of `claim.devices`, or its name.
            claim: a claim or its UID, to leave out the others that have the device.
        """
        if not (
            isinstance(device, AllocatedDevice | str)
            and isinstance(status, DeviceStatus)
            and isinstance(claim, Claim | str | None)
        ):
            raise UsageError(
                "set_status() takes an AllocatedDevice or its name, a DeviceStatus, "
                "and perhaps a Claim or its UID"
            )
        if not (listeners := vars(self).get(LISTENERS)):
            raise UsageError(f"set_status() works only while {type(self).__name__} is served")
        for listener in list(listeners):
            listener(
                device, claim.uid if isinstance(claim, Claim) else claim, _status.to_json(status)
            )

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
        namespace: str | None = None,
    ) -> AsyncIterator[None]:
        """Serve for the length of an `async with` block.

        Registering and publishing go on in the background, so neither the kubelet nor the API
        server need be there yet. On leaving, hooks that are running get 20 seconds to finish.
        Then an `async def` is cancelled. A plain `def` cannot be, so it is waited for.
        Raises `UsageError` for a bad name or option, and `HookError` if `lifespan` fails to set up.

        Args:
            paths: the kubelet's directories; by default from `$KUBELET_ROOT` and `$CDI_ROOT`.
            node_name: by default `$NODE_NAME`. A pool needs none.
            kubeconfig: by default what kubectl would use, or else the pod's service account.
            status_address: a port or "HOST:PORT" on which to serve /healthz and /metrics.
            orphan_delay: the seconds for which a prepared claim must be gone from the API, with no
                sign of a container, before it is unprepared with no kubelet asking. None is never.
            namespace: where a pool has its Lease and its records. It must be the same for all its
                copies. By default it is the pod's, or the kubeconfig's.
        """
        async with serve(
            self,
            paths=paths,
            node_name=node_name,
            kubeconfig=kubeconfig,
            status_address=status_address,
            orphan_delay=orphan_delay,
            namespace=namespace,
        ):
            yield


def run(*providers: Provider, **options: Unpack[Options]) -> None:
    """Like `Driver.run`, for several drivers and pools in one process."""
    service.run(serve(*providers, **options))


def serve(*providers: Provider, **options: Unpack[Options]) -> AbstractAsyncContextManager[None]:
    """Like `Driver.serve`, for several drivers and pools, with one client and one /healthz."""
    # Imported here, so that a unit test of a driver's hooks loads neither gRPC nor HTTP.
    from kubeletkit.dra._serving import serving

    return serving(providers, **options)


def overrides(provider: Provider, base: type, hook: str) -> bool:
    return getattr(getattr(provider, hook), "__func__", None) is not getattr(base, hook)
