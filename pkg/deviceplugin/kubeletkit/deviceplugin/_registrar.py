"""Keeps one plugin registered, through kubelet restarts and rollouts.

Every attempt binds a socket with a new name, since a kubelet refuses a path that it believes
to be connected. A registration lasts until the kubelet's socket is replaced or ours is removed.

Before 1.37 a kubelet keeps one registration a resource, and drops it when *any* stream for that
resource ends. So when either of two instances stops, the other is left with nothing. Healing
means also registering again when our stream ends or a peer does. Three rules keep that stable:

- A peer's arrival is ignored, or two instances would displace each other for ever.
- A superseded stream is left open, since ending it would drop the newest registration.
- Registrations that keep ending at once are spaced out.
"""

import contextlib
import functools
import logging
import time
from dataclasses import dataclass, field

import grpc

from kubeletkit.core import KubeletKitError, KubeletPaths
from kubeletkit.deviceplugin._directory import PluginDirectory, connect_error
from kubeletkit.deviceplugin._servicer import Handlers, Servicer
from kubeletkit.deviceplugin.protocol import PLUGIN_TYPE, VERSION
from kubeletkit.internal.rpc import Listener, SocketId, channel, serve, socket_id
from kubeletkit.internal.rpc.files import Change, DirectoryWatch
from kubeletkit.internal.rpc.registration import Registration
from kubeletkit.internal.tasks import Backoff, Signal, Tasks
from kubeletkit.proto.deviceplugin.v1beta1 import api_pb2, api_pb2_grpc

_log = logging.getLogger(__package__)

_REGISTER_TIMEOUT = 15.0  # A kubelet may spend 10 s connecting to the plugin before it answers.
_STREAM_TIMEOUT = 5.0
_GOODBYE = 0.05
_STABLE_AFTER = 1.0
_MAX_SUPERSEDED = 8


@dataclass
class _Attempt:
    """One socket, and what the kubelet has made of it."""

    servicer: Servicer
    kubelet: SocketId | None
    listener: Listener = field(init=False)
    accepted_at: float | None = None
    server: contextlib.AsyncExitStack = field(default_factory=contextlib.AsyncExitStack)


class Registrar:
    """With `direct` it calls the kubelet's socket; otherwise the plugin watcher calls ours."""

    def __init__(
        self, handlers: Handlers, paths: KubeletPaths, *, direct: bool, heal: bool
    ) -> None:
        self.registrations = 0
        self._handlers = handlers
        self._resource = handlers.hooks.resource
        self._kubelet = paths.kubelet_socket
        self._direct = direct
        self._heal = heal
        folder = paths.device_plugins if direct else paths.plugins_registry
        self._directory = PluginDirectory(folder, self._resource)
        self._attempts: list[_Attempt] = []
        self._wake = Signal()
        self._peer_left = False
        self._obstacle = ""

    @property
    def problem(self) -> str | None:
        """Why no kubelet is reading the device list, or None if one is."""
        if any(attempt.servicer.streams for attempt in self._attempts):
            return None
        return self._obstacle or "no kubelet is connected"

    async def run(self) -> None:
        """Register once there is a list, and stay registered until cancelled."""
        # Wait for a list: registering with none would wipe out another instance's devices.
        await self._handlers.feed.after(None)
        with DirectoryWatch(self._directory.path, closes=self._heal) as watch:
            try:
                async with Tasks() as tasks:
                    tasks.spawn(self._notice(watch))
                    await self._keep_registered()
            finally:
                await self._close(self._attempts)
                self._directory.leave()

    async def _notice(self, watch: DirectoryWatch) -> None:
        async for change, path in watch:
            if change is Change.CLOSED and path == self._directory.peers_file:
                self._peer_left = True
            self._wake.set()

    async def _keep_registered(self) -> None:
        backoff = Backoff(0.005, 5.0)
        while True:
            kubelet = await self._await_kubelet()
            try:
                attempt = await self._register(kubelet)
            except KubeletKitError as error:
                self._blocked(str(error))
            else:
                began = time.monotonic()
                _log.info("%s: registering again: %s", self._resource, await self._hold(attempt))
                if self._peer_left or time.monotonic() - began > _STABLE_AFTER:
                    backoff.reset()
            # A new kubelet deserves an attempt at once, whatever the last one did.
            deadline = time.monotonic() + backoff.next()
            while self._kubelet_id() == kubelet and (left := deadline - time.monotonic()) > 0:
                await self._wake.wait(left)
            if self._kubelet_id() != kubelet:
                backoff.reset()

    def _kubelet_id(self) -> SocketId | None:
        return socket_id(self._kubelet) if self._direct else None

    async def _await_kubelet(self) -> SocketId | None:
        # No event marks the step from bind() to listen(), hence the short waits at first.
        backoff, seen = Backoff(0.002, 1.0), self._kubelet_id()
        while self._direct and (error := connect_error(self._kubelet)):
            if self._directory.path.is_dir():
                self._blocked(f"waiting for the kubelet at {self._kubelet}: {error.strerror}")
            else:
                self._blocked(
                    f"waiting for {self._directory.path}, which does not exist: mount it from the "
                    "node, or set KUBELET_ROOT"
                )
            await self._wake.wait(backoff.next())
            if (now := self._kubelet_id()) != seen:
                seen = now
                backoff.reset()
        return self._kubelet_id()

    async def _register(self, kubelet: SocketId | None) -> _Attempt:
        spent = [a for a in self._attempts if not a.servicer.streams]
        crowded = len(self._attempts) - len(spent) >= _MAX_SUPERSEDED
        await self._close(self._attempts if crowded else spent)
        self._directory.sweep()
        self._peer_left = False

        attempt = _Attempt(Servicer(self._handlers, self._wake.set), kubelet)
        add_services = functools.partial(self._add_services, attempt)
        attempt.listener = await attempt.server.enter_async_context(
            serve(self._directory.new_socket(), add_services, grace=_GOODBYE)
        )
        attempt.server.callback(attempt.servicer.end_streams)
        self._attempts.append(attempt)
        self._directory.join()
        if self._direct:
            await self._call_kubelet(attempt)
        else:
            _log.info("%s: waiting for a kubelet at %s", self._resource, attempt.listener.path)
        return attempt

    def _add_services(self, attempt: _Attempt, server: grpc.aio.Server) -> None:
        def on_status(error: str | None) -> None:
            if error:
                self._blocked(f"the kubelet refused the plugin: {error}")
            else:
                self._accepted(attempt)

        api_pb2_grpc.add_DevicePluginServicer_to_server(attempt.servicer, server)
        if not self._direct:
            Registration(PLUGIN_TYPE, self._resource, [VERSION], on_status=on_status).add_to(server)

    async def _call_kubelet(self, attempt: _Attempt) -> None:
        request = api_pb2.RegisterRequest(
            version=VERSION,
            endpoint=attempt.listener.path.name,
            resource_name=self._resource,
            options=self._handlers.options,
        )
        async with channel(self._kubelet) as connection:
            stub = api_pb2_grpc.RegistrationStub(connection)
            try:
                await stub.Register(request, timeout=_REGISTER_TIMEOUT)
            except grpc.aio.AioRpcError as error:
                raise KubeletKitError(f"cannot register: {error.details()}") from None
        self._accepted(attempt)

    def _accepted(self, attempt: _Attempt) -> None:
        _log.info("%s: registered at %s", self._resource, attempt.listener.path)
        attempt.accepted_at = time.monotonic()
        self.registrations += 1
        self._obstacle = ""
        self._wake.set()

    def _blocked(self, obstacle: str) -> None:
        if obstacle != self._obstacle:
            _log.warning("%s: %s", self._resource, obstacle)
        self._obstacle = obstacle

    async def _hold(self, attempt: _Attempt) -> str:
        """Wait until this registration can no longer be trusted, and say why."""
        servicer = attempt.servicer
        while True:
            if not attempt.listener.reachable:
                return "the plugin's socket was removed"
            if self._kubelet_id() != attempt.kubelet:
                return "the kubelet's socket was removed or replaced"
            if self._peer_left:
                return "another instance stopped"
            if self._heal and servicer.ever_streamed and not servicer.streams:
                return "the kubelet closed the stream"
            patience = None
            if attempt.accepted_at is not None and not servicer.ever_streamed:
                patience = attempt.accepted_at + _STREAM_TIMEOUT - time.monotonic()
                if patience <= 0:
                    return "the kubelet never asked for the device list"
            await self._wake.wait(patience)

    async def _close(self, attempts: list[_Attempt]) -> None:
        for attempt in list(attempts):
            self._attempts.remove(attempt)
            await attempt.server.aclose()
