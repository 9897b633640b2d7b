"""A kubelet that accepts and refuses plugins as a real one does, and records what it saw."""

import asyncio
import contextlib
import enum
import functools
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from kubeletkit.check.host import Host
from kubeletkit.check.runner import Failure, answer
from kubeletkit.core import KubeletKitError
from kubeletkit.deviceplugin.protocol import HEALTHY, PLUGIN_TYPE, VERSION, resource_name_problem
from kubeletkit.internal.rpc import Context, channel, describe, serve, socket_id
from kubeletkit.internal.rpc.watcher import PluginWatcher
from kubeletkit.internal.tasks import Tasks
from kubeletkit.proto.deviceplugin.v1beta1 import api_pb2, api_pb2_grpc

_DIAL_TIMEOUT = 10.0
_MAX_ATTEMPTS = 5000


class Step(enum.Enum):
    """The steps of a registration, in order."""

    READY = enum.auto()
    """A kubelet that is not ready refuses here, which shows whether the plugin tries again."""
    VERSION = enum.auto()
    NAME = enum.auto()
    ENDPOINT = enum.auto()
    DIAL = enum.auto()
    OPTIONS = enum.auto()
    DUPLICATE = enum.auto()
    DONE = enum.auto()


@dataclass(eq=False)
class Attempt:
    """One registration. `step` is how far it got, and `refusal` why it got no further."""

    resource: str
    path: Path
    request: api_pb2.RegisterRequest | None
    """None for a plugin that the watcher found."""
    made_at: float = field(default_factory=time.monotonic)
    step: Step = Step.READY
    refusal: str = ""
    options: api_pb2.DevicePluginOptions = field(default_factory=api_pb2.DevicePluginOptions)
    stub: "api_pb2_grpc.DevicePluginAsyncStub" = field(init=False)
    stream: "asyncio.Task[None] | None" = None
    devices: Sequence[api_pb2.Device] | None = None
    listed_at: float = 0.0
    ended: str = ""
    too_large: bool = False

    @property
    def connected(self) -> bool:
        return self.step is Step.DONE and not self.ended

    @property
    def serving(self) -> bool:
        return self.connected and self.devices is not None

    @property
    def ids(self) -> set[str]:
        return {device.ID for device in self.devices or ()}

    @property
    def healthy(self) -> list[str]:
        return list(dict.fromkeys(d.ID for d in self.devices or () if d.health == HEALTHY))


class Kubelet(api_pb2_grpc.RegistrationServicer):
    """It can be started and stopped many times. `attempts` is kept across restarts."""

    def __init__(self, host: Host) -> None:
        self.attempts: list[Attempt] = []
        self.watcher_failure = ""
        self._refuse_first = False
        self._refused: set[str] = set()
        self._removed: set[Path] = set()
        self._host = host
        self._running = contextlib.AsyncExitStack()
        self._tasks: Tasks | None = None

    async def start(self, *, refuse_first: bool = False) -> None:
        """With `refuse_first`, each resource's first Register call fails."""
        self._refuse_first, self._refused = refuse_first, set()
        paths = self._host.paths
        self._removed = self._host.remove_sockets(paths.device_plugins)
        self._tasks = await self._running.enter_async_context(Tasks())
        add = functools.partial(api_pb2_grpc.add_RegistrationServicer_to_server, self)
        await self._running.enter_async_context(serve(paths.kubelet_socket, add, grace=0.05))
        watcher = PluginWatcher(paths, {PLUGIN_TYPE: self}, on_failure=self._watcher_failed)
        await self._running.enter_async_context(watcher)

    async def stop(self) -> None:
        self._tasks = None
        await self._running.aclose()

    def took_socket_of(self, attempt: Attempt) -> bool:
        """Whether it names a socket that this kubelet removed at its start, and is still gone."""
        return attempt.path in self._removed and not socket_id(attempt.path)

    async def disconnect(self, attempt: Attempt) -> None:
        if attempt.stream:
            attempt.stream.cancel()
            await asyncio.wait([attempt.stream])

    async def Register(self, request: api_pb2.RegisterRequest, context: Context) -> api_pb2.Empty:
        path = Path(os.path.normpath(f"{self._host.paths.device_plugins}/{request.endpoint}"))
        try:
            await self._admit(Attempt(request.resource_name, path, request), [request.version])
        except KubeletKitError as error:
            await context.abort(grpc.StatusCode.UNKNOWN, str(error)[:1000])
        return api_pb2.Empty()

    def validate(self, name: str, endpoint: str, versions: Sequence[str]) -> None:
        """Left to `register`, which keeps the record."""

    async def register(self, name: str, endpoint: str, versions: Sequence[str]) -> None:
        await self._admit(Attempt(name, self._host.outside(endpoint), None), versions)

    async def deregister(self, name: str, endpoint: str) -> None:
        for attempt in list(self.attempts):
            if (attempt.resource, attempt.path) == (name, self._host.outside(endpoint)):
                await self.disconnect(attempt)

    def _watcher_failed(self, path: Path, cause: str) -> None:
        self.watcher_failure = f"{path.name}: {cause}"
        self._host.changed.set()

    async def _admit(self, attempt: Attempt, versions: Sequence[str]) -> None:
        if len(self.attempts) >= _MAX_ATTEMPTS:
            raise KubeletKitError("too many registrations")
        self.attempts.append(attempt)
        self._host.changed.set()
        try:
            self._validate(attempt, versions)
            await self._connect(attempt)
        except (KubeletKitError, Failure) as error:
            attempt.refusal = str(error)
            raise KubeletKitError(attempt.refusal) from None
        finally:
            if attempt.step is not Step.DONE and not attempt.refusal:
                attempt.refusal = "the plugin hung up before its socket had answered"
            self._host.changed.set()

    def _validate(self, attempt: Attempt, versions: Sequence[str]) -> None:
        if self._refuse_first and attempt.request and attempt.resource not in self._refused:
            self._refused.add(attempt.resource)
            raise KubeletKitError("the kubelet is not ready; try again")
        attempt.step = Step.VERSION
        if VERSION not in versions:
            raise KubeletKitError(f"it offers the versions {list(versions)}, and not {VERSION}")
        attempt.step = Step.NAME
        if problem := resource_name_problem(attempt.resource):
            raise KubeletKitError(f"the resource name is invalid: {problem}")
        attempt.step = Step.ENDPOINT
        if attempt.request is None:
            if not attempt.path.is_absolute():
                raise KubeletKitError(f"the endpoint {str(attempt.path)!r} is not a full path")
        elif attempt.request.endpoint[:1] in ("", "/"):
            raise KubeletKitError(f"the endpoint {attempt.request.endpoint!r} is not a file name")
        # Only folders made for this run are dialled, whatever the program names.
        if not attempt.path.resolve().is_relative_to(self._host.paths.root):
            raise KubeletKitError(f"the endpoint {attempt.path} is outside the kubelet's root")

    async def _connect(self, attempt: Attempt) -> None:
        seconds = min(_DIAL_TIMEOUT, self._host.settings.timeout / 2)
        async with contextlib.AsyncExitStack() as stack:
            attempt.step = Step.DIAL
            connection = await stack.enter_async_context(channel(attempt.path))
            try:
                await asyncio.wait_for(connection.channel_ready(), seconds)
            except TimeoutError:
                raise KubeletKitError(
                    f"nothing spoke gRPC on {attempt.path.name} within {seconds:g} s"
                ) from None
            attempt.step = Step.OPTIONS
            attempt.stub = api_pb2_grpc.DevicePluginStub(connection)
            call = attempt.stub.GetDevicePluginOptions(api_pb2.Empty(), timeout=seconds)
            attempt.options = await answer("GetDevicePluginOptions", call)
            attempt.step = Step.DUPLICATE
            key = (attempt.resource, attempt.path)
            if any(
                other.connected and (other.resource, other.path) == key for other in self.attempts
            ):
                raise KubeletKitError(f"device plugin already connected: {attempt.path.name}")
            if self._tasks is None:
                raise KubeletKitError("the kubelet is stopping")
            attempt.step = Step.DONE
            attempt.stream = self._tasks.spawn(self._follow(attempt, stack.pop_all()))
        await asyncio.sleep(0)  # A task cancelled before its first step would never clean up.

    async def _follow(self, attempt: Attempt, connection: contextlib.AsyncExitStack) -> None:
        ending = "the kubelet disconnected"
        async with connection:
            try:
                async for reply in attempt.stub.ListAndWatch(api_pb2.Empty()):
                    if reply is None:
                        ending = "ListAndWatch sent something that is not a device list"
                        return
                    attempt.devices, attempt.listed_at = reply.devices, time.monotonic()
                    self._host.changed.set()
                ending = "ListAndWatch returned"
            except grpc.aio.AioRpcError as error:
                attempt.too_large = "larger than max" in (error.details() or "")
                ending = f"ListAndWatch failed: {describe(error)}"
            finally:
                attempt.ended = ending
                self._host.changed.set()
