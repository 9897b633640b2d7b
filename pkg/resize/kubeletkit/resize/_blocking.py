"""`AsyncClient` for scripts."""

import asyncio
import functools
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from kubeletkit.core import StrPath, UsageError
from kubeletkit.resize._client import AsyncClient

P = ParamSpec("P")
T = TypeVar("T")


def _blocking(
    method: Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Client", P], T]:
    def call(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        if self._loop is None:
            raise UsageError("the client is not open: use it in a `with` block")
        work = method(self._client, *args, **kwargs)
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, the work would otherwise go on.

    functools.update_wrapper(call, method)
    return call


class Client:
    """`AsyncClient` with methods that block, as a context manager.

    The work runs on a thread of its own, so any thread may call it, even one with an event loop.
    """

    def __init__(
        self, api: object = None, *, kubeconfig: StrPath | None = None, context: str | None = None
    ) -> None:
        self._client = AsyncClient(api, kubeconfig=kubeconfig, context=context)
        self._loop: asyncio.AbstractEventLoop | None = None

    def __enter__(self) -> Self:
        self._loop, self._closing = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._serve, args=[self._loop], daemon=True)
        self._thread.start()
        try:
            self._open()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        loop, self._loop = self._loop, None
        if loop is not None:
            loop.call_soon_threadsafe(self._closing.set)
            self._thread.join()

    def _serve(self, loop: asyncio.AbstractEventLoop) -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(self._closing.wait())
            runner.run(self._client.__aexit__())

    _open = _blocking(AsyncClient.__aenter__)
    get = _blocking(AsyncClient.get)
    plan = _blocking(AsyncClient.plan)
    apply = _blocking(AsyncClient.apply)
    wait = _blocking(AsyncClient.wait)
    views = _blocking(AsyncClient.views)
    allocated_pods = _blocking(AsyncClient.allocated_pods)
    allocated_pod = _blocking(AsyncClient.allocated_pod)
