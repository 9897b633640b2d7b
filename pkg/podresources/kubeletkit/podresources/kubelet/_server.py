"""Serves v1 and v1alpha1 on one socket, behind one rate limit."""

import time
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from functools import partial
from typing import Self

import grpc

from kubeletkit.core import KubeletPaths
from kubeletkit.internal.metrics import Counter
from kubeletkit.internal.model import Json, name, namespace
from kubeletkit.internal.releases import is_on
from kubeletkit.internal.rpc import Context, serve
from kubeletkit.podresources.kubelet import _replies
from kubeletkit.podresources.kubelet._source import Source
from kubeletkit.proto.podresources.v1 import api_pb2 as v1
from kubeletkit.proto.podresources.v1 import api_pb2_grpc as v1_grpc
from kubeletkit.proto.podresources.v1alpha1 import api_pb2 as v1alpha1
from kubeletkit.proto.podresources.v1alpha1 import api_pb2_grpc as v1alpha1_grpc

CALLS_PER_SECOND = 100
BURST = 10

_COUNTERS = {
    "requests_total": "Calls to the pod resources API that its rate limit let through.",
    "requests_list": "Calls of List.",
    "requests_get": "Calls of Get.",
    "requests_get_allocatable": "Calls of GetAllocatableResources.",
    "errors_get": "Calls of Get that failed.",
}


class PodResourcesServer:
    """Answers on `paths.pod_resources_socket` while it is entered.

    A gate that `gates` leaves out is on. `clock` drives the rate limit. With
    `get_hides_finished`, `Get` finds only active pods, as newer kubelets' does.
    """

    def __init__(
        self,
        paths: KubeletPaths,
        source: Source,
        *,
        gates: Mapping[str, bool],
        get_hides_finished: bool = False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._socket = paths.pod_resources_socket
        limit = _RateLimit(clock)
        counts = {
            key: Counter(f"kubelet_pod_resources_endpoint_{key}", help, "server_api_version")
            for key, help in _COUNTERS.items()
        }
        self.metrics = tuple(counts.values())

        def count(api: str, *keys: str) -> None:
            for key in keys:
                counts[key].add(api)

        self._v1 = _V1(source, limit, partial(count, "v1"), gates, get_hides_finished)
        self._v1alpha1 = _V1alpha1(source, limit, partial(count, "v1alpha1"))
        self._stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        # The folder's mode is this API's only access control.
        self._socket.parent.mkdir(mode=0o750, parents=True, exist_ok=True)
        # Without a grace, gRPC hangs up with an error, which every client then logs.
        await self._stack.enter_async_context(serve(self._socket, self._add_services, grace=1))
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    def _add_services(self, server: grpc.aio.Server) -> None:
        v1_grpc.add_PodResourcesListerServicer_to_server(self._v1, server)
        v1alpha1_grpc.add_PodResourcesListerServicer_to_server(self._v1alpha1, server)


class _RateLimit:
    """A token bucket that refuses and does not queue."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._tokens = float(BURST)
        self._counted = clock()

    async def check(self, context: Context) -> None:
        now = self._clock()
        self._tokens = min(BURST, self._tokens + (now - self._counted) * CALLS_PER_SECOND)
        self._counted = now
        if self._tokens < 1:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "rejected by rate limit")
        self._tokens -= 1


class _V1(v1_grpc.PodResourcesListerServicer):
    def __init__(
        self,
        source: Source,
        limit: _RateLimit,
        count: Callable[..., None],
        gates: Mapping[str, bool],
        get_hides_finished: bool,
    ) -> None:
        self._source = source
        self._get_hides_finished = get_hides_finished
        self._limit = limit
        self._count = count
        self._gates = gates

    async def List(
        self, request: v1.ListPodResourcesRequest, context: Context
    ) -> v1.ListPodResourcesResponse:
        await self._limit.check(context)
        self._count("requests_total", "requests_list")
        only_active = is_on("KubeletPodResourcesListUseActivePods", self._gates)
        pods = self._source.active_pods() if only_active else self._source.pods()
        return v1.ListPodResourcesResponse(pod_resources=map(self._describe, pods))

    async def Get(
        self, request: v1.GetPodResourcesRequest, context: Context
    ) -> v1.GetPodResourcesResponse:
        await self._limit.check(context)
        self._count("requests_total", "requests_get")
        if not is_on("KubeletPodResourcesGet", self._gates):
            self._count("errors_get")
            await context.abort(grpc.StatusCode.UNKNOWN, "PodResources API Get method disabled")
        for pod in self._source.active_pods() if self._get_hides_finished else self._source.pods():
            if (name(pod), namespace(pod)) == (request.pod_name, request.pod_namespace):
                return v1.GetPodResourcesResponse(pod_resources=self._describe(pod))
        self._count("errors_get")
        missing = f"pod {request.pod_name} in namespace {request.pod_namespace} not found"
        return await context.abort(grpc.StatusCode.UNKNOWN, missing)

    async def GetAllocatableResources(
        self, request: v1.AllocatableResourcesRequest, context: Context
    ) -> v1.AllocatableResourcesResponse:
        await self._limit.check(context)
        self._count("requests_total", "requests_get_allocatable")
        if not is_on("KubeletPodResourcesGetAllocatable", self._gates):
            await context.abort(
                grpc.StatusCode.UNKNOWN, "Pod Resources API GetAllocatableResources disabled"
            )
        return _replies.allocatable(self._source)

    def _describe(self, pod: Json) -> v1.PodResources:
        with_claims = is_on("KubeletPodResourcesDynamicResources", self._gates)
        return _replies.pod_resources(self._source, pod, with_claims=with_claims)


class _V1alpha1(v1alpha1_grpc.PodResourcesListerServicer):
    def __init__(self, source: Source, limit: _RateLimit, count: Callable[..., None]) -> None:
        self._count = count
        self._source = source
        self._limit = limit

    async def List(
        self, request: v1alpha1.ListPodResourcesRequest, context: Context
    ) -> v1alpha1.ListPodResourcesResponse:
        await self._limit.check(context)
        self._count("requests_total")
        pods = (_replies.pod_resources_v1alpha1(self._source, pod) for pod in self._source.pods())
        return v1alpha1.ListPodResourcesResponse(pod_resources=pods)
