"""The DevicePlugin gRPC service, in terms of an author's hooks."""

import asyncio
import contextlib
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import grpc

from kubeletkit.core import UsageError
from kubeletkit.deviceplugin import _wire
from kubeletkit.deviceplugin._feed import Feed
from kubeletkit.deviceplugin._values import Device
from kubeletkit.internal.hooks import HookError, clip, error_text
from kubeletkit.internal.hooks.runner import HookRunner
from kubeletkit.internal.rpc import MAX_MESSAGE, Context
from kubeletkit.internal.tasks import Signal
from kubeletkit.proto.deviceplugin.v1beta1 import api_pb2, api_pb2_grpc

_log = logging.getLogger(__package__)

T = TypeVar("T")

_DRAIN_TIMEOUT = 5.0
# The kubelet sets no deadline for GetPreferredAllocation, and admits no pod while it waits.
_PREFER_TIMEOUT = 5.0


@dataclass(frozen=True)
class Hooks:
    """One plugin, reduced to the hooks that its author wrote."""

    resource: str
    devices: Callable[[], Any]
    allocate: Callable[..., Any] | None
    prefer: Callable[..., Any] | None
    pre_start: Callable[..., Any] | None
    lifespan: Callable[[], Any] | None


class _BadRequestError(Exception):
    """The kubelet asked for a device that cannot be given."""


class Handlers:
    """One plugin's answers, shared by all of its sockets."""

    def __init__(self, hooks: Hooks) -> None:
        self.hooks = hooks
        self.runner = HookRunner(hooks.resource)
        self.feed = Feed(hooks.devices, self.runner)
        self.options = api_pb2.DevicePluginOptions(
            pre_start_required=hooks.pre_start is not None,
            get_preferred_allocation_available=hooks.prefer is not None,
        )
        self.calls: Counter[str] = Counter()
        self.errors: Counter[str] = Counter()
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.preference_failures = 0
        self._in_flight = 0
        self._idle = Signal()

    async def answer(self, method: str, work: Awaitable[T], context: Context) -> T:
        """Await `work`. Whatever it raises fails this call and nothing else."""
        began = time.monotonic()
        self._in_flight += 1
        try:
            return await work
        except _BadRequestError as error:
            code, text = grpc.StatusCode.INVALID_ARGUMENT, clip(str(error))
            _log.warning("%s: %s refused: %s", self.hooks.resource, method, text)
        except HookError as error:  # The runner has logged it.
            code, text = grpc.StatusCode.UNKNOWN, str(error)
        except Exception as error:
            code, text = grpc.StatusCode.UNKNOWN, error_text(error)
            _log.error("%s: %s failed: %s", self.hooks.resource, method, text)
        finally:
            self.calls[method] += 1
            self.seconds[method] += time.monotonic() - began
            self._in_flight -= 1
            self._idle.set()
        self.errors[method] += 1
        return await context.abort(code, text)

    async def drain(self) -> None:
        """Let calls in flight finish, for a few seconds: a pod whose Allocate is cut off fails."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_TIMEOUT):
                while self._in_flight:
                    await self._idle.wait()

    async def allocate(self, request: api_pb2.AllocateRequest) -> api_pb2.AllocateResponse:
        reply = api_pb2.AllocateResponse()
        for container in request.container_requests:
            devices = self._find(container.devices_ids)
            for device in devices:
                if not device.healthy:
                    raise _BadRequestError(f"the device {device.id!r} is unhealthy")
            answer = api_pb2.ContainerAllocateResponse()
            if hook := self.hooks.allocate:
                subject, read = _subject(devices), _wire.container_response
                answer = await self.runner.call(
                    "allocate", hook, devices, subject=subject, read=read
                )
            reply.container_responses.append(answer)
        if (size := reply.ByteSize()) > MAX_MESSAGE:
            raise UsageError(
                f"allocate() returned {size} bytes, over the kubelet's limit of 4 MiB: "
                "put large values in a file, and mount it"
            )
        return reply

    async def prefer(
        self, request: api_pb2.PreferredAllocationRequest
    ) -> api_pb2.PreferredAllocationResponse:
        reply = api_pb2.PreferredAllocationResponse()
        for container in request.container_requests:
            # During a rollout the kubelet's list may be a peer's, with IDs that are not ours.
            known, count = self.feed.devices, container.allocation_size
            available = {id_: known[id_] for id_ in container.available_deviceIDs if id_ in known}
            required = [known[id_] for id_ in container.must_include_deviceIDs if id_ in known]
            ranked = await self._rank([*available.values()], required, count)
            choice = [id_ for id_ in ranked if id_ in available] + [*available]
            # The kubelet may not have heard yet that a device failed, and Allocate would refuse it.
            current = self.feed.devices
            choice.sort(key=lambda id_: not (id_ in current and current[id_].healthy))
            ids = dict.fromkeys([*container.must_include_deviceIDs, *choice])
            reply.container_responses.add(deviceIDs=list(ids)[:count])
        return reply

    async def _rank(self, available: list[Device], required: list[Device], count: int) -> list[str]:
        """The preferred IDs, or none if the hook fails, since an error would fail the pod."""
        if not (hook := self.hooks.prefer):
            return []
        try:
            async with asyncio.timeout(_PREFER_TIMEOUT):
                ranked: list[str] = await self.runner.call(
                    "prefer",
                    hook,
                    available,
                    required,
                    count,
                    subject=_subject(available),
                    patience=None,
                    read=_wire.ranking,
                )
                return ranked
        except TimeoutError:
            _log.error("%s: prefer() gave no answer in %g s", self.hooks.resource, _PREFER_TIMEOUT)
        except HookError:  # The runner has logged it.
            pass
        self.preference_failures += 1
        return []

    async def pre_start(
        self, request: api_pb2.PreStartContainerRequest
    ) -> api_pb2.PreStartContainerResponse:
        if hook := self.hooks.pre_start:
            devices = self._find(
                request.devices_ids, ": it has moved or was removed since it was allocated"
            )
            await self.runner.call("pre_start", hook, devices, subject=_subject(devices))
        return api_pb2.PreStartContainerResponse()

    def _find(self, ids: Iterable[str], why: str = "") -> list[Device]:
        try:
            return [self.feed.devices[id_] for id_ in ids]
        except KeyError as error:
            raise _BadRequestError(f"{self.hooks.resource} has no device {error}{why}") from None


def _subject(devices: Iterable[Device]) -> str:
    # Sorted, since a kubelet's retry lists the same devices in any order.
    return ", ".join(sorted(device.id for device in devices))


class Servicer(api_pb2_grpc.DevicePluginServicer):
    """The service on one socket. `on_change` is called when a stream opens or closes."""

    def __init__(self, handlers: Handlers, on_change: Callable[[], None]) -> None:
        self.streams: set[asyncio.Task[None]] = set()
        self.ever_streamed = False
        self._handlers = handlers
        self._on_change = on_change

    def end_streams(self) -> None:
        for stream in self.streams:
            stream.cancel()

    async def GetDevicePluginOptions(
        self, request: api_pb2.Empty, context: Context
    ) -> api_pb2.DevicePluginOptions:
        return self._handlers.options

    # Written to, not yielded from: gRPC leaves a cancelled generator to the garbage collector.
    async def ListAndWatch(self, request: api_pb2.Empty, context: Context) -> None:  # type: ignore[override]
        stream = asyncio.create_task(self._send_lists(context))
        self.streams.add(stream)
        self.ever_streamed = True
        self._on_change()
        try:
            await asyncio.gather(stream, return_exceptions=True)
        finally:
            self.streams.remove(stream)
            self._on_change()

    async def _send_lists(self, context: Context) -> None:
        message = None
        while True:
            message = await self._handlers.feed.after(message)
            await context.write(message)

    async def Allocate(
        self, request: api_pb2.AllocateRequest, context: Context
    ) -> api_pb2.AllocateResponse:
        return await self._handlers.answer("Allocate", self._handlers.allocate(request), context)

    async def GetPreferredAllocation(
        self, request: api_pb2.PreferredAllocationRequest, context: Context
    ) -> api_pb2.PreferredAllocationResponse:
        work = self._handlers.prefer(request)
        return await self._handlers.answer("GetPreferredAllocation", work, context)

    async def PreStartContainer(
        self, request: api_pb2.PreStartContainerRequest, context: Context
    ) -> api_pb2.PreStartContainerResponse:
        work = self._handlers.pre_start(request)
        return await self._handlers.answer("PreStartContainer", work, context)
