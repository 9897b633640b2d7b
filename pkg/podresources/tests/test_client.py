import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from grpc import StatusCode

from kubeletkit.core import KubeletKitError, KubeletPaths, UsageError
from kubeletkit.internal.rpc import channel
from kubeletkit.podresources import (
    Assignment,
    AsyncClient,
    Claim,
    ClaimDevice,
    Client,
    Container,
    Device,
    Memory,
    Pod,
    PodNotFound,
    Resources,
    Unavailable,
    Unsupported,
    _connection,
)
from kubeletkit.proto.podresources.v1 import api_pb2 as v1
from kubeletkit.proto.podresources.v1alpha1 import api_pb2 as v1alpha1

from .fakes import ALLOCATABLE, GET, GPU, LIST, OLD_LIST, RATE_LIMITED, ScriptedKubelet, entry, pod


class _Threaded:
    """The blocking client behind the async one's interface, so that each test covers both."""

    def __init__(self, *args, **options):
        self._client = Client(*args, **options)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        self._client.close()

    def __getattr__(self, name):
        return lambda *args, **kw: asyncio.to_thread(getattr(self._client, name), *args, **kw)


@pytest.fixture(params=[AsyncClient, _Threaded], ids=["async", "blocking"])
def connect(request):
    return request.param


@pytest.fixture
async def client(connect, kubelet):
    async with connect(kubelet.paths, timeout=60) as connected:
        yield connected


def claim(name, *devices):
    return v1.DynamicResource(claim_name=name, claim_namespace="default", claim_resources=devices)


def claimed(device, *cdi, share=None):
    names = [{"name": name} for name in cdi]
    return v1.ClaimResource(
        driver_name="d.io", pool_name="p", device_name=device, cdi_devices=names, share_id=share
    )


async def test_entries_are_grouped_into_one_device_for_each_id(kubelet, client):
    kubelet.lists(
        pod(
            "a",
            entry("wide", numa=[1]),
            entry("zero", numa=[0]),
            entry("wide", numa=[0]),
            entry("x", "y", "x"),
            entry("x", numa=[], resource="example.com/nic"),
        )
    )
    [listed] = await client.list()
    assert listed.containers[0].devices == (
        Device(GPU, "wide", (0, 1)),
        Device(GPU, "x", ()),
        Device(GPU, "y", ()),
        Device(GPU, "zero", (0,)),
        Device("example.com/nic", "x", ()),
    )


async def test_pods_come_by_namespace_and_name(kubelet, client):
    kubelet.lists(pod("a", namespace="z"), pod("c", cpu_ids=[5, 0]), pod("b"))
    assert await client.list() == (
        Pod("b", "default", (Container("main"),)),
        Pod("c", "default", (Container("main", cpus=frozenset({0, 5})),)),
        Pod("a", "z", (Container("main"),)),
    )


async def test_repeats_in_a_claim_go_and_its_shares_stay(kubelet, client):
    twice = claimed("gpu0", "d.io/gpu=0", "d.io/gpu=0")
    shares = claimed("nic", share="s1"), claimed("nic", share="s2")
    kubelet.lists(
        pod("a", dynamic_resources=[claim("c", twice, twice, *shares), claim("c", twice)])
    )
    [listed] = await client.list()
    devices = (
        ClaimDevice("d.io", "p", "gpu0", None, ("d.io/gpu=0",)),
        ClaimDevice("d.io", "p", "nic", "s1"),
        ClaimDevice("d.io", "p", "nic", "s2"),
    )
    assert listed.containers[0].claims == (Claim("c", "default", devices),)


async def test_free_is_allocatable_less_what_is_listed(kubelet, client):
    kubelet.replies[ALLOCATABLE] = v1.AllocatableResourcesResponse(
        devices=[entry("0", numa=[0]), entry("1", numa=[1]), entry("0", resource="e.io/nic")],
        cpu_ids=[1, 2, 3],
    )
    # The topology that a container reports is the one it was given, and may be out of date.
    kubelet.lists(pod("a", entry("0"), entry("unhealthy"), cpu_ids=[2]))
    assert await client.free() == Resources(
        (Device("e.io/nic", "0"), Device(GPU, "1", (1,))), frozenset({1, 3})
    )


def test_pod_level_resources_are_not_counted_twice():
    inner = Container("c", cpus=frozenset({1}), memory=(Memory("memory", 10, (0,)),))
    whole = Pod("a", "x", (inner,), frozenset({1, 2}), (Memory("memory", 30, (0,)),))
    node = Resources(cpus=frozenset({1, 2, 3}), memory=(Memory("memory", 100, (0,)),))
    assert node.without([whole]) == Resources((), frozenset({3}), (Memory("memory", 70, (0,)),))


def test_a_block_over_two_numa_nodes_fills_them_in_order():
    def memory(size, *nodes, kind="memory"):
        return Memory(kind, size, nodes)

    node = Resources(memory=(memory(8, 0, kind="hugepages-1Gi"), memory(100, 0), memory(100, 1)))
    left = node.without([Pod("a", "x", (Container("c", memory=(memory(130, 0, 1),)),))])
    assert [block.size for block in left.memory] == [8, 0, 70]


async def test_holders_finds_devices_cpus_and_shared_claims(kubelet, client):
    shared = [claim("c", claimed("gpu0"))]
    kubelet.lists(
        pod("a", entry("0"), entry("1"), cpu_ids=[0], dynamic_resources=shared),
        pod("b", dynamic_resources=shared),
    )
    assert await client.holders(GPU, "1") == (
        Assignment("default", "a", "main", "device", GPU, ("1",)),
    )
    assert [(held.pod, held.kind) for held in await client.holders("cpu", 0)] == [("a", "cpu")]
    assert [held.pod for held in await client.holders("d.io", "p/gpu0")] == ["a", "b"]
    assert await client.holders(GPU, "2") == ()


async def test_an_unknown_pod_has_its_own_error(kubelet, client):
    kubelet.replies[GET] = StatusCode.UNKNOWN, "pod disabled in namespace default not found"
    with pytest.raises(PodNotFound, match="pod disabled in namespace default not found"):
        await client.get("disabled")


async def test_get_is_answered_from_the_list_when_its_gate_is_off(kubelet, client):
    kubelet.replies[GET] = StatusCode.UNKNOWN, "PodResources API Get method disabled"
    kubelet.lists(pod("a", namespace="other"), pod("a", cpu_ids=[3]))
    assert (await client.get("a")).containers[0].cpus == {3}
    with pytest.raises(PodNotFound):
        await client.get("b")


async def test_a_disabled_call_names_its_gate(kubelet, client):
    text = "Pod Resources API GetAllocatableResources disabled"
    kubelet.replies[ALLOCATABLE] = StatusCode.UNKNOWN, text
    with pytest.raises(Unsupported, match=f"{text}.* KubeletPodResourcesGetAllocatable$"):
        await client.allocatable()


async def test_a_kubelet_with_only_v1alpha1_is_understood(kubelet, client):
    devices = [{"resource_name": GPU, "device_ids": ["0"]}]
    old = {"name": "a", "namespace": "x", "containers": [{"name": "c", "devices": devices}]}
    kubelet.replies = {OLD_LIST: v1alpha1.ListPodResourcesResponse(pod_resources=[old])}
    expected = Pod("a", "x", (Container("c", (Device(GPU, "0"),)),))
    assert await client.list() == (expected,)
    assert await client.get("a", "x") == expected
    with pytest.raises(Unsupported, match="does not have GetAllocatableResources"):
        await client.allocatable()


async def test_the_rate_limit_is_waited_out(kubelet, client):
    kubelet.lists(pod("a"))
    kubelet.replies[LIST] = [RATE_LIMITED, RATE_LIMITED, kubelet.replies[LIST]]
    assert [listed.name for listed in await client.list()] == ["a"]


async def test_a_rate_limit_that_lasts_is_explained_and_not_hammered(kubelet, connect):
    kubelet.replies[LIST] = RATE_LIMITED
    async with connect(kubelet.paths, timeout=2) as client:
        with pytest.raises(Unavailable, match="share 100 calls a second"):
            await client.list()
    assert kubelet.calls[LIST] < 15


async def test_a_reply_of_20_megabytes_is_read(kubelet, client):
    kubelet.lists(*(pod(f"p{n}", *(entry(f"{i:0>1000}") for i in range(200))) for n in range(100)))
    assert kubelet.replies[LIST].ByteSize() > 20e6
    assert sum(len(listed.containers[0].devices) for listed in await client.list()) == 20_000


async def test_a_reply_past_the_limit_is_not_taken_for_the_rate_limit(
    kubelet, connect, monkeypatch
):
    monkeypatch.setattr(_connection, "MAX_REPLY", 100)
    kubelet.lists(pod("a" * 200))
    async with connect(kubelet.paths) as client:
        with pytest.raises(KubeletKitError, match="larger than max"):
            await client.list()
    assert kubelet.calls[LIST] == 1


async def test_a_reply_that_is_not_protobuf_is_our_error(kubelet, client):
    kubelet.replies[LIST] = b"\xff\xff\xff"
    with pytest.raises(KubeletKitError, match="cannot be read"):
        await client.list()


async def test_a_call_waits_for_a_restarting_kubelet(kubelet, client):
    await client.list()
    kubelet.stop()
    kubelet.lists(pod("a"))
    noticed = asyncio.Event()
    loop = asyncio.get_running_loop()

    explain = _connection.obstacle

    def obstacle(path):
        loop.call_soon_threadsafe(noticed.set)
        return explain(path)

    with mock.patch("kubeletkit.podresources._connection.obstacle", obstacle):
        call = asyncio.ensure_future(client.list())
        await noticed.wait()
        kubelet.start()
        assert [listed.name for listed in await call] == ["a"]


async def test_the_socket_moves_with_the_root_and_a_missing_one_is_named(connect, short_tmp):
    async with connect(short_tmp / "other 100%?", timeout=3600) as client:
        with pytest.raises(Unavailable, match=r"does not exist.*--root-dir") as caught:
            await client.list()
    assert f"{short_tmp}/other 100%?/pod-resources/kubelet.sock" in str(caught.value)


async def test_the_directory_can_be_set_apart_from_the_root(kubelet, connect, short_tmp):
    paths = KubeletPaths(short_tmp / "nowhere", pod_resources=kubelet.paths.pod_resources)
    async with connect(paths) as client:
        assert await client.list() == ()


async def test_a_client_that_came_too_early_works_once_the_kubelet_is_up(connect, short_tmp):
    late = ScriptedKubelet(short_tmp)
    async with connect(short_tmp, timeout=60) as client:
        with pytest.raises(Unavailable):
            await client.list()
        late.start()
        assert await client.list() == ()
    late.stop()


def test_each_obstacle_has_its_own_advice(short_tmp):
    (short_tmp / "file").touch()
    assert "is not a usable socket" in _connection.obstacle(short_tmp / "file")
    with socket.socket(socket.AF_UNIX) as left_behind:
        left_behind.bind(str(short_tmp / "stale"))
    assert "nothing listens" in _connection.obstacle(short_tmp / "stale")
    # Root passes every permission check, so the refusal has to be injected.
    with mock.patch.object(socket.socket, "connect", side_effect=PermissionError):
        assert "run as root" in _connection.obstacle(short_tmp / "stale")


async def test_a_kubelet_that_hangs_ends_in_a_timeout(connect, short_tmp):
    paths = KubeletPaths(short_tmp)
    paths.pod_resources.mkdir()
    with socket.socket(socket.AF_UNIX) as mute:
        mute.bind(str(paths.pod_resources_socket))
        mute.listen()
        async with connect(paths, timeout=0.2) as client:
            with pytest.raises(Unavailable, match=r"did not answer within 0\.2 s"):
                await client.list()


async def test_the_blocking_client_works_inside_a_running_loop(kubelet):
    with Client(kubelet.paths) as client:
        assert client.list() == ()


def test_threads_share_a_blocking_client_that_was_never_entered(kubelet):
    kubelet.lists(pod("a"))
    client = Client(kubelet.paths, timeout=60)
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: client.list()[0].name, range(64))) == {"a"}
    client.close()
    client.close()


async def test_the_blocking_client_does_not_disturb_a_user_of_grpc_aio(kubelet, caplog):
    async with channel(kubelet.paths.pod_resources_socket) as other:
        with Client(kubelet.paths, timeout=60) as client:
            for _ in range(50):
                calls = other.unary_unary(LIST)(b""), asyncio.to_thread(client.list)
                assert (await asyncio.gather(*calls))[1] == ()
    assert [record.message for record in caplog.records if record.name == "asyncio"] == []


def test_a_watch_may_outlive_its_client(kubelet):
    kubelet.lists(pod("a", entry("0")))
    with Client(kubelet.paths, timeout=60) as client:
        dropped, resumed = client.watch(), client.watch()
        assert next(dropped).pod == next(resumed).pod == "a"
    dropped.close()
    with pytest.raises(UsageError, match="closed"):
        next(resumed)


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), float("inf")])
def test_a_senseless_timeout_is_refused(short_tmp, timeout):
    with pytest.raises(UsageError, match="the timeout must be"):
        Client(short_tmp, timeout=timeout)
