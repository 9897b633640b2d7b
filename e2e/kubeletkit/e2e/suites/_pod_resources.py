"""What the pod resources scenarios share. They judge the raw replies, not our client's reading."""

from collections.abc import Awaitable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import grpc

from kubeletkit.core import KubeletKitError
from kubeletkit.e2e.harness import Case, container, eventually, phase, pod, python_pod, together
from kubeletkit.e2e.harness.api import url
from kubeletkit.e2e.programs import widget_plugin
from kubeletkit.internal.model import Json, name, namespace
from kubeletkit.internal.rpc import channel, describe
from kubeletkit.proto.podresources.v1 import api_pb2 as v1
from kubeletkit.proto.podresources.v1 import api_pb2_grpc as v1_grpc
from kubeletkit.proto.podresources.v1alpha1 import api_pb2 as v1alpha1
from kubeletkit.proto.podresources.v1alpha1 import api_pb2_grpc as v1alpha1_grpc

T = TypeVar("T")
Entry = tuple[str, list[str], list[int] | None]
"""One `devices` entry: resource, IDs, and NUMA nodes or None for an unset topology."""

MACHINE = "2x4x2"
RESERVED = 1
STATIC: Mapping[str, Any] = {
    "cpuManagerPolicy": "static",
    "reservedSystemCPUs": str(RESERVED),
    "cpuManagerReconcilePeriod": "1s",
}
NONE: Mapping[str, Any] = {"cpuManagerPolicy": "none"}

_PLUGIN = "plugin"
_DEADLINE = 10.0


@dataclass(frozen=True)
class Offer:
    """`devices` has each ID's NUMA node, or None for no topology."""

    resource: str
    devices: Mapping[str, int | None]


# Two well-known plugins report their topology so.
SRIOV = Offer(
    "e2e.example.com/sriov",
    {"0000:3b:02.0": 0, "0000:3b:02.1": 0, "0000:af:02.0": 1, "0000:af:02.1": 1},
)
KUBEVIRT = Offer("e2e.example.com/kvm", {f"kvm{n}": None for n in range(4)})


@dataclass(frozen=True)
class Ask:
    """A pod of one container. With CPUs it is Guaranteed."""

    name: str
    cpus: int = 0
    devices: int = 0
    container: str = "cnt-00"


@dataclass(frozen=True)
class Held:
    cpus: frozenset[int]
    devices: frozenset[str]


class Api:
    """One connection for a whole case, kubelet restarts included. A failed call is our error."""

    def __init__(self, connection: grpc.aio.Channel) -> None:
        self._v1 = v1_grpc.PodResourcesListerStub(connection)
        self._v1alpha1 = v1alpha1_grpc.PodResourcesListerStub(connection)

    @classmethod
    async def open(cls, case: Case) -> Self:
        socket = case.node.paths.pod_resources_socket
        return cls(await case.enter(channel(socket, max_message=16 * 2**20)))

    async def list(self) -> v1.ListPodResourcesResponse:
        return await _reply(self._v1.List(v1.ListPodResourcesRequest(), timeout=_DEADLINE))

    async def list_v1alpha1(self) -> v1alpha1.ListPodResourcesResponse:
        request = v1alpha1.ListPodResourcesRequest()
        return await _reply(self._v1alpha1.List(request, timeout=_DEADLINE))

    async def get(self, namespace: str, name: str) -> v1.PodResources:
        request = v1.GetPodResourcesRequest(pod_name=name, pod_namespace=namespace)
        return (await _reply(self._v1.Get(request, timeout=_DEADLINE))).pod_resources

    async def allocatable(self) -> v1.AllocatableResourcesResponse:
        request = v1.AllocatableResourcesRequest()
        return await _reply(self._v1.GetAllocatableResources(request, timeout=_DEADLINE))


async def _reply(call: Awaitable[T]) -> T:
    try:
        return await call
    except grpc.aio.AioRpcError as error:
        raise KubeletKitError(describe(error)) from error


async def refused(call: Awaitable[object], text: str) -> None:
    try:
        outcome = await call
    except KubeletKitError as error:
        outcome = str(error)
    assert outcome == f"rpc error: code = Unknown desc = {text}"


@dataclass(frozen=True)
class Checker:
    """A configured node, perhaps with a plugin, and the checks on what it reports."""

    case: Case
    api: Api
    offer: Offer | None

    @classmethod
    async def set_up(
        cls,
        case: Case,
        config: Mapping[str, Any] | None = None,
        offer: Offer | None = None,
        machine: str | None = MACHINE,
    ) -> Self:
        if config is not None:
            await case.node.reconfigure(config, machine=machine)
        if offer:
            ids = (id if at is None else f"{id}@{at}" for id, at in offer.devices.items())
            await case.start(python_pod(_PLUGIN, widget_plugin.__name__, offer.resource, *ids))
            await case.node.offers(offer.resource, len(offer.devices))
        return cls(case, await Api.open(case), offer)

    def manifest(self, ask: Ask, **spec: Any) -> Json:
        amounts: dict[str, str | int] = {"cpu": ask.cpus, "memory": "100Mi"} if ask.cpus else {}
        if self.offer and ask.devices:
            amounts[self.offer.resource] = ask.devices
        return pod(ask.name, container(ask.container, resources=amounts), restart="Never", **spec)

    async def start(self, *asks: Ask) -> None:
        await together(*(self.case.start(self.manifest(ask)) for ask in asks))

    async def delete(self, *asks: Ask) -> None:
        await self.case.delete(*(ask.name for ask in asks))

    async def lists_the_nodes_pods(self) -> None:
        """Every pod that the API server has on the node is listed, and no other."""

        async def look() -> None:
            selector = f"spec.nodeName={self.case.node.name}"
            bound = await self.case.client.list(url("pods"), fieldSelector=selector)
            listed = sorted((p.namespace, p.name) for p in (await self.api.list()).pod_resources)
            active = (p for p in bound if phase(p) not in ("Succeeded", "Failed"))
            assert listed == sorted((namespace(p), name(p)) for p in active)

        await eventually(look, "the list to have the node's pods")

    async def lists(self, *asks: Ask) -> dict[str, Held]:
        """The case's pods are exactly these, and each has what it asked for, all to itself."""

        async def look() -> dict[str, Held]:
            listed = {
                each.name: each
                for each in (await self.api.list()).pod_resources
                if each.namespace == self.case.namespace and each.name != _PLUGIN
            }
            assert sorted(listed) == sorted(ask.name for ask in asks)
            return {ask.name: self._held(ask, listed[ask.name]) for ask in asks}

        held = await eventually(look, f"the list to have {[ask.name for ask in asks]}")
        everything = [item for each in held.values() for item in (*each.cpus, *each.devices)]
        assert len(set(everything)) == len(everything), f"something has two owners: {held}"
        assert RESERVED not in everything
        for owner, each in held.items():
            if each.devices:
                given = (await self.case.env(owner))["WIDGETS"].split(",")
                assert set(given) == each.devices, f"{owner} was given {given}"
        return held

    async def allocatable_is(self, *, exclusive_cpus: bool) -> None:
        async def look() -> None:
            reply = await self.api.allocatable()
            online = range(self.case.node.capacity("cpu")) if exclusive_cpus else ()
            assert sorted(reply.cpu_ids) == [cpu for cpu in online if cpu != RESERVED]
            assert entries(reply.devices) == self._entries(self.offer.devices if self.offer else ())

        await eventually(look, "the allocatable resources")

    def _held(self, ask: Ask, listed: v1.PodResources) -> Held:
        assert [each.name for each in listed.containers] == [ask.container]
        [member] = listed.containers
        ids = frozenset(id for entry in member.devices for id in entry.device_ids)
        assert len(member.cpu_ids) == len(set(member.cpu_ids)) == ask.cpus
        assert len(ids) == (ask.devices if self.offer else 0)
        assert entries(member.devices) == self._entries(ids)
        return Held(frozenset(member.cpu_ids), ids)

    def _entries(self, ids: Iterable[str]) -> list[Entry]:
        if not self.offer:
            return []
        places = ((id, self.offer.devices[id]) for id in sorted(ids))
        return [(self.offer.resource, [id], None if at is None else [at]) for id, at in places]


def entries(devices: Iterable[v1.ContainerDevices]) -> list[Entry]:
    found = (
        (
            entry.resource_name,
            list(entry.device_ids),
            [node.ID for node in entry.topology.nodes] if entry.HasField("topology") else None,
        )
        for entry in devices
    )
    return sorted(found, key=lambda entry: (*entry[:2], entry[2] or []))
