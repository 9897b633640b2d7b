"""The client for code without an event loop."""

from collections.abc import Awaitable, Generator
from pathlib import Path
from typing import Self, TypeVar, cast

from kubeletkit.podresources._assignments import Assignment, Event
from kubeletkit.podresources._client import Api, AsyncClient, Where
from kubeletkit.podresources._transport import BlockingTransport, Transport
from kubeletkit.podresources._values import Pod, Resources

T = TypeVar("T")


class _NeverSuspending(AsyncClient):
    def _transport(self, socket: Path) -> Transport:
        return BlockingTransport(socket)


class Client:
    """AsyncClient's calls, blocking. It starts no event loop, and threads may share it."""

    def __init__(self, paths: Where = None, *, timeout: float = 10.0) -> None:
        self._client = _NeverSuspending(paths, timeout=timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        _finish(self._client.close())

    def list(self, *, api: Api | None = None) -> tuple[Pod, ...]:
        """The active pods by namespace and name, those that hold nothing included."""
        return _finish(self._client.list(api=api))

    def get(self, name: str, namespace: str = "default") -> Pod:
        """One pod, even a finished one, or raises PodNotFound."""
        return _finish(self._client.get(name, namespace))

    def allocatable(self) -> Resources:
        """What could be handed out, in use or not."""
        return _finish(self._client.allocatable())

    def free(self) -> Resources:
        """What is allocatable, less what is listed."""
        return _finish(self._client.free())

    def holders(self, resource: str, id: str | int) -> tuple[Assignment, ...]:
        """Who holds a device, a CPU (`"cpu", 3`) or a DRA device (driver, `pool/device`)."""
        return _finish(self._client.holders(resource, id))

    def watch(self, interval: float = 1.0) -> Generator[Event, None, None]:
        """Yields an `assigned` event for all that is held now, and then each change, for ever."""
        events = self._client.watch(interval)
        try:
            while True:
                yield _finish(anext(events))
        finally:
            _finish(events.aclose())


def _finish(call: Awaitable[T]) -> T:
    try:
        next(call.__await__())
    except StopIteration as done:
        return cast(T, done.value)
    raise AssertionError("the blocking transport suspended")
