"""The kubelet's side of the plugin watcher protocol."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol, Self

import grpc

from kubeletkit.core import KubeletKitError, KubeletPaths
from kubeletkit.internal.rpc import SocketId, channel, describe, socket_id
from kubeletkit.internal.rpc.files import Change, DirectoryWatch
from kubeletkit.internal.tasks import Backoff, Tasks
from kubeletkit.proto.pluginregistration.v1 import api_pb2, api_pb2_grpc

_log = logging.getLogger(__name__)

_MAX_DEPTH = 53  # No deeper socket has a path short enough to dial.
_INFO_TIMEOUT = 1.0
_NOTIFY_TIMEOUT = 5.0


class PluginHandler(Protocol):
    """Takes the plugins of one type. `endpoint` is the full path of the plugin's own socket."""

    def validate(self, name: str, endpoint: str, versions: Sequence[str]) -> None:
        """Raise KubeletKitError to refuse the plugin. It is told why, and tried again later."""

    async def register(self, name: str, endpoint: str, versions: Sequence[str]) -> None:
        """Start using a validated plugin. Raising KubeletKitError refuses it, as above."""

    async def deregister(self, name: str, endpoint: str) -> None:
        """Stop using a plugin whose socket went away. Not called when the watcher exits."""


class _Socket(NamedTuple):
    id: SocketId
    gone: asyncio.Event
    task: "asyncio.Task[None]"


def _log_failure(path: Path, cause: str) -> None:
    _log.warning("cannot register the plugin at %s: %s", path, cause)


class PluginWatcher:
    """Registers each socket under `plugins_registry` with the handler for its type.

    `on_failure` gets the socket and the cause of each failed attempt, and by default logs them.
    """

    def __init__(
        self,
        paths: KubeletPaths,
        handlers: Mapping[str, PluginHandler],
        *,
        on_failure: Callable[[Path, str], None] = _log_failure,
    ) -> None:
        self._on_failure = on_failure
        self._directory = paths.plugins_registry
        self._handlers = handlers
        self._sockets: dict[Path, _Socket] = {}

    async def __aenter__(self) -> Self:
        self._directory.mkdir(mode=0o755, parents=True, exist_ok=True)
        async with contextlib.AsyncExitStack() as stack:
            watch = stack.enter_context(DirectoryWatch(self._directory, depth=_MAX_DEPTH))
            self._tasks = await stack.enter_async_context(Tasks())
            self._tasks.spawn(self._follow(watch))
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def _follow(self, watch: DirectoryWatch) -> None:
        for path in watch.files():
            self._look_at(path)
        async for change, changed in watch:
            for path in {*self._sockets, *watch.files()} if change is Change.UNKNOWN else {changed}:
                self._look_at(path)

    def _look_at(self, path: Path) -> None:
        found = None if path.name.startswith(".") else socket_id(path)
        known = self._sockets.get(path)
        if known and known.id == found and not known.gone.is_set():
            return
        if known:
            known.gone.set()
        if found:
            gone = asyncio.Event()
            task = self._tasks.spawn(self._attend(path, gone, known))
            self._sockets[path] = _Socket(found, gone, task)

    async def _attend(self, path: Path, gone: asyncio.Event, earlier: _Socket | None) -> None:
        """See one socket through, from its first registration attempt to its removal."""
        if earlier:
            await asyncio.wait([earlier.task])
        backoff = Backoff(0.05, 30.0)
        while not gone.is_set():
            try:
                info = await self._register(path)
            except KubeletKitError as error:
                self._on_failure(path, str(error))
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(gone.wait(), backoff.next())
            else:
                await gone.wait()
                await self._handlers[info.type].deregister(info.name, info.endpoint)
        if self._sockets[path].gone is gone:
            del self._sockets[path]

    async def _register(self, path: Path) -> api_pb2.PluginInfo:
        async with channel(path) as connection:
            stub = api_pb2_grpc.RegistrationStub(connection)
            try:
                info = await stub.GetInfo(
                    api_pb2.InfoRequest(), timeout=_INFO_TIMEOUT, wait_for_ready=True
                )
            except grpc.aio.AioRpcError as error:
                raise KubeletKitError(f"failed to get plugin info: {describe(error)}") from None
            if info is None:  # gRPC's result for bytes that it cannot parse
                raise KubeletKitError("failed to get plugin info: the reply is not a PluginInfo")
            info.endpoint = info.endpoint or str(path)
            refusal = await self._offer(info, path)
            status = api_pb2.RegistrationStatus(plugin_registered=not refusal, error=refusal)
            try:
                await stub.NotifyRegistrationStatus(status, timeout=_NOTIFY_TIMEOUT)
            except grpc.aio.AioRpcError as error:
                if not refusal:
                    await self._handlers[info.type].deregister(info.name, info.endpoint)
                    refusal = f"failed to send registration status: {describe(error)}"
        if refusal:
            raise KubeletKitError(refusal)
        return info

    async def _offer(self, info: api_pb2.PluginInfo, path: Path) -> str:
        """Hand the plugin to its handler, and return the kubelet's words if it is refused."""
        handler = self._handlers.get(info.type)
        if handler is None:
            return (
                "RegisterPlugin error -- no handler registered for plugin type: "
                f"{info.type} at socket {path}"
            )
        versions = list(info.supported_versions)
        try:
            handler.validate(info.name, info.endpoint, versions)
        except KubeletKitError as error:
            return f"RegisterPlugin error -- plugin validation failed with err: {error}"
        try:
            await handler.register(info.name, info.endpoint, versions)
        except KubeletKitError as error:
            return f"RegisterPlugin error -- plugin registration failed with err: {error}"
        return ""
