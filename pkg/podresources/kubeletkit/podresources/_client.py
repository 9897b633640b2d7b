"""The client, async and blocking."""

import os
from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing
from typing import Literal, Self

from kubeletkit.core import KubeletPaths, UsageError
from kubeletkit.internal.blocking import Blocking, blocking
from kubeletkit.internal.rpc import check_socket_path
from kubeletkit.podresources import _assignments, _decode
from kubeletkit.podresources._assignments import Assignment, Event, Holdings
from kubeletkit.podresources._connection import Connection, PodNotFound, Unsupported
from kubeletkit.podresources._polling import check_seconds, poll
from kubeletkit.podresources._values import Pod, Resources
from kubeletkit.proto.podresources.v1 import api_pb2 as v1

Api = Literal["v1", "v1alpha1"]
Where = KubeletPaths | str | os.PathLike[str] | None


class AsyncClient:
    """Asks one kubelet. `paths` is its KubeletPaths or its root directory.

    It connects on first use. A call waits up to `timeout` seconds for the rate limit and, once
    the kubelet has answered before, for its restart. Then it raises Unavailable.
    """

    def __init__(self, paths: Where = None, *, timeout: float = 10.0) -> None:
        check_seconds("timeout", timeout, least=0.001)
        if not isinstance(paths, KubeletPaths):
            paths = KubeletPaths(paths)
        self.socket = paths.pod_resources_socket
        check_socket_path(self.socket)
        self._connection = Connection(self.socket, timeout)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Closes the connection, as leaving `async with` does."""
        self._connection.close()

    async def list(self, *, api: Api | None = None) -> tuple[Pod, ...]:
        """The active pods by namespace and name, those that hold nothing included.

        Unless `api` is given, this is v1, or v1alpha1 where that is all the kubelet has.
        v1alpha1 knows only the devices of app containers, and lists finished pods too.
        """
        if api is None:
            try:
                return await self.list(api="v1")
            except Unsupported:
                return await self.list(api="v1alpha1")
        # On the wire, v1alpha1's messages are v1's with fewer fields.
        reply = await self._connection.call(
            f"/{api}.PodResourcesLister/List",
            v1.ListPodResourcesRequest(),
            v1.ListPodResourcesResponse,
        )
        return _decode.pods(reply)

    async def get(self, name: str, namespace: str = "default") -> Pod:
        """One pod, or raises PodNotFound. From 1.36 a finished one is not found.

        Where the kubelet lacks `Get` or has its gate off, the answer comes from `list`.
        """
        request = v1.GetPodResourcesRequest(pod_name=name, pod_namespace=namespace)
        try:
            reply = await self._connection.call(
                "/v1.PodResourcesLister/Get", request, v1.GetPodResourcesResponse
            )
        except Unsupported:
            for pod in await self.list():
                if (pod.name, pod.namespace) == (name, namespace):
                    return pod
            raise PodNotFound(f"pod {name} in namespace {namespace} not found") from None
        return _decode.pod(reply.pod_resources)

    async def allocatable(self) -> Resources:
        """What could be handed out, in use or not. Raises Unsupported if the kubelet will not say.

        Unhealthy devices, and those of a plugin that is down, are left out.
        """
        reply = await self._connection.call(
            "/v1.PodResourcesLister/GetAllocatableResources",
            v1.AllocatableResourcesRequest(),
            v1.AllocatableResourcesResponse,
        )
        return _decode.resources(reply)

    async def free(self) -> Resources:
        """What is allocatable, less what is listed.

        The kubelet does not list ordinary init containers, so what only they hold looks free.
        """
        return (await self.allocatable()).without(await self.list())

    async def holders(self, resource: str, id: str | int) -> tuple[Assignment, ...]:
        """Who holds a plugin's device, a CPU (`"cpu", 3`) or a DRA device (driver, `pool/device`).

        Only a DRA device can have several holders.
        """
        return _assignments.assignments(
            held
            for held in _assignments.holdings(await self.list())
            if (held.kind == "claim" and held.id == f"{resource}/{id}")
            or (held.kind != "claim" and (held.resource, held.id) == (resource, str(id)))
        )

    async def watch(self, interval: float = 1.0) -> AsyncGenerator[Event, None]:
        """Yields an `assigned` event for all that is held now, and then each change, for ever.

        It polls every `interval` seconds, so it is late, and can miss a short-lived pod. Only the
        first poll can raise: later outages are logged, and never reported as releases.
        """
        before = Holdings()
        polls = poll(self.list, self.socket, interval)
        async with aclosing(polls):
            async for known, _ in polls:
                for event in _assignments.events(before.held, known.held):
                    yield event
                before = known


class Client(Blocking[AsyncClient]):
    """`AsyncClient` with methods that block. It needs no `with`, and threads may share it."""

    def __init__(self, paths: Where = None, *, timeout: float = 10.0) -> None:
        super().__init__(AsyncClient(paths, timeout=timeout), needs_with=False)

    def close(self) -> None:
        """Closes the connection, as leaving `with` does."""
        self.__exit__()

    def watch(self, interval: float = 1.0) -> Generator[Event, None, None]:
        """Yields an `assigned` event for all that is held now, and then each change, for ever."""
        changes = self._inner.watch(interval)  # Its loop closes it once it is dropped.
        while True:
            try:
                yield self._run(changes.__anext__)
            except StopAsyncIteration:
                raise UsageError("the client has been closed") from None

    list = blocking(AsyncClient.list)
    get = blocking(AsyncClient.get)
    allocatable = blocking(AsyncClient.allocatable)
    free = blocking(AsyncClient.free)
    holders = blocking(AsyncClient.holders)
