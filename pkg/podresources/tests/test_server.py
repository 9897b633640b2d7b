import contextlib
from types import SimpleNamespace

import grpc
import pytest

from kubeletkit.core import KubeletPaths
from kubeletkit.internal.rpc import channel
from kubeletkit.podresources import AsyncClient, Claim, ClaimDevice, Device, Memory
from kubeletkit.podresources.kubelet import PodResourcesServer
from kubeletkit.proto.podresources.v1 import api_pb2 as v1
from kubeletkit.proto.podresources.v1 import api_pb2_grpc as v1_grpc
from kubeletkit.proto.podresources.v1alpha1 import api_pb2 as v1alpha1
from kubeletkit.proto.podresources.v1alpha1 import api_pb2_grpc as v1alpha1_grpc

from .fakes import GPU, entry

RUNNING = {
    "metadata": {"name": "running", "namespace": "x"},
    "spec": {
        "initContainers": [{"name": "init"}, {"name": "sidecar", "restartPolicy": "Always"}],
        "containers": [{"name": "app"}],
    },
}
FINISHED = {"metadata": {"name": "finished", "namespace": "x"}, "spec": {"containers": []}}
DEVICES = [
    Device(GPU, "unset", None),
    Device(GPU, "empty", ()),
    Device(GPU, "zero", (0,)),
    Device(GPU, "wide", (0, 1)),
]
PLACED = [entry("zero", numa=[0]), entry("wide", numa=[0]), entry("wide", numa=[1])]
CLAIM = Claim(
    "c", "x", (ClaimDevice("d", "p", "a", None, ("d/k=a",)), ClaimDevice("d", "p", "b", "s"))
)
SOURCE = SimpleNamespace(
    pods=lambda: [RUNNING, FINISHED],
    active_pods=lambda: [RUNNING],
    devices=lambda pod, container: DEVICES,
    cpus=lambda pod, container: {2, 0},
    claims=lambda pod, container: [CLAIM],
    allocatable_devices=lambda: DEVICES,
    allocatable_cpus=lambda: {0, 2, 3},
)


@pytest.fixture
def serving(short_tmp):
    @contextlib.asynccontextmanager
    async def serve(clock=lambda: 0.0, hide=False, **gates):
        paths = KubeletPaths(short_tmp)
        async with (
            PodResourcesServer(paths, SOURCE, gates=gates, get_hides_finished=hide, clock=clock),
            channel(paths.pod_resources_socket) as connected,
        ):
            new = v1_grpc.PodResourcesListerStub(connected)
            old = v1alpha1_grpc.PodResourcesListerStub(connected)
            yield SimpleNamespace(
                list=lambda: new.List(v1.ListPodResourcesRequest()),
                old_list=lambda: old.List(v1alpha1.ListPodResourcesRequest()),
                get=lambda name, namespace="x": new.Get(
                    v1.GetPodResourcesRequest(pod_name=name, pod_namespace=namespace)
                ),
                allocatable=lambda: new.GetAllocatableResources(v1.AllocatableResourcesRequest()),
            )

    return serve


async def refusal(call):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await call
    return caught.value.code().name, caught.value.details()


async def test_list_has_the_sidecars_and_app_containers_of_active_pods(serving):
    async with serving() as api:
        [pod] = (await api.list()).pod_resources
    assert (pod.name, pod.namespace) == ("running", "x")
    assert [container.name for container in pod.containers] == ["sidecar", "app"]
    app = pod.containers[1]
    assert list(app.devices) == [entry("unset"), entry("empty"), *PLACED]
    assert list(app.cpu_ids) == [0, 2]
    whole, share = app.dynamic_resources[0].claim_resources
    assert [cdi.name for cdi in whole.cdi_devices] == ["d/k=a"]
    assert (whole.HasField("share_id"), share.share_id, list(share.cdi_devices)) == (False, "s", [])


async def test_allocatable_omits_a_device_whose_topology_is_empty(serving):
    async with serving() as api:
        reply = await api.allocatable()
    assert list(reply.devices) == [entry("unset"), *PLACED]
    assert list(reply.cpu_ids) == [0, 2, 3]


async def test_v1alpha1_has_finished_pods_but_no_sidecars(serving):
    async with serving() as api:
        running, finished = (await api.old_list()).pod_resources
    assert finished.name == "finished"
    [app] = running.containers
    ids = [list(devices.device_ids) for devices in app.devices]
    assert ids == [["unset"], ["empty"], ["zero"], ["wide"], ["wide"]]


async def test_get_can_hide_finished_pods(serving):
    async with serving(hide=True) as api:
        assert (await api.get("running")).pod_resources.name == "running"
        missing = "pod finished in namespace x not found"
        assert await refusal(api.get("finished")) == ("UNKNOWN", missing)


async def test_get_knows_finished_pods_and_words_its_error_as_the_kubelet_does(serving):
    async with serving() as api:
        assert (await api.get("finished")).pod_resources.name == "finished"
        assert await refusal(api.get("running", "y")) == (
            "UNKNOWN",
            "pod running in namespace y not found",
        )


async def test_each_gate_turns_off_its_part(serving):
    async with serving(
        KubeletPodResourcesGet=False,
        KubeletPodResourcesGetAllocatable=False,
        KubeletPodResourcesDynamicResources=False,
        KubeletPodResourcesListUseActivePods=False,
    ) as api:
        assert await refusal(api.get("running")) == (
            "UNKNOWN",
            "PodResources API Get method disabled",
        )
        assert await refusal(api.allocatable()) == (
            "UNKNOWN",
            "Pod Resources API GetAllocatableResources disabled",
        )
        running, finished = (await api.list()).pod_resources
    assert finished.name == "finished"
    assert not running.containers[1].dynamic_resources


async def test_all_calls_share_a_burst_of_10_and_100_a_second(serving):
    now = 0.0
    limited = "RESOURCE_EXHAUSTED", "rejected by rate limit"
    async with serving(clock=lambda: now) as api:
        now = 1000.0
        for _ in range(5):
            await api.list()
            await api.old_list()
        assert await refusal(api.allocatable()) == limited
        now += 0.025
        await api.list()
        await api.list()
        assert await refusal(api.get("running")) == limited


async def test_the_socket_is_closed_to_others_and_gone_afterwards(serving, short_tmp):
    async with serving():
        assert (short_tmp / "pod-resources").stat().st_mode & 0o007 == 0
    assert not list((short_tmp / "pod-resources").iterdir())


async def test_memory_is_served_if_the_source_has_any_and_empty_pools_are_left_out(short_tmp):
    held = Memory("hugepages-1Gi", 2**30, (0,)), Memory("memory", 5, (0, 1))
    pools = Memory("memory", 7, (0,)), Memory("hugepages-1Gi", 0, (1,))
    pinning = SimpleNamespace(
        **vars(SOURCE), memory=lambda pod, container: held, allocatable_memory=lambda: pools
    )
    for source, expected in [(pinning, (held, pools[:1])), (SOURCE, ((), ()))]:
        async with (
            PodResourcesServer(KubeletPaths(short_tmp), source, gates={}),
            AsyncClient(short_tmp) as client,
        ):
            container = (await client.get("running", "x")).containers[0]
            assert (container.memory, (await client.allocatable()).memory) == expected
