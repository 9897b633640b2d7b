import asyncio
import contextlib
import json
import urllib.request

import pytest
from grpc import StatusCode
from prometheus_client.parser import text_string_to_metric_families

from kubeletkit.core import KubeletPaths
from kubeletkit.podresources import Unavailable
from kubeletkit.podresources.exporter import export
from kubeletkit.podresources.numa import Cpu, note_simulated_topology
from kubeletkit.podresources.report import Report
from kubeletkit.proto.podresources.v1 import api_pb2 as v1

from .fakes import ALLOCATABLE, GPU, LIST, block, entry, pod

HOLDER = {"namespace": "default", "pod": "a", "container": "main"}


def _fetch(address, page="metrics"):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with contextlib.closing(direct.open(f"http://{address}/{page}")) as reply:
        return reply.read().decode()


async def scrape(address):
    families = text_string_to_metric_families(await asyncio.to_thread(_fetch, address))
    return {family.name.removeprefix("kubeletkit_"): family.samples for family in families}


def labels(metrics, name):
    return [sample.labels for sample in metrics[name]]


def state(metrics):
    return metrics["podresources_up"][0].value, metrics["podresources_stale"][0].value


async def test_devices_cpus_and_claims_are_mapped_to_pods_on_loopback(kubelet):
    odd = 'a"b\\\n} 7'
    claimed = {"driver_name": "d.io", "pool_name": "rack/1", "device_name": "gpu0"}
    claims = [{"claim_name": "c", "claim_resources": [claimed]}]
    wide = [entry(odd, numa=[0]), entry(odd, numa=[1])]
    kubelet.lists(pod("a", *wide, cpu_ids=[3], dynamic_resources=claims))
    kubelet.replies[ALLOCATABLE] = v1.AllocatableResourcesResponse(devices=wide, cpu_ids=[3, 0])
    async with export(kubelet.paths, "0", interval=3600, timeout=60) as address:
        assert address.startswith("127.0.0.1:")
        await scrape(address)
        metrics = await scrape(address)
    assert kubelet.calls[LIST] == 1
    assert labels(metrics, "device_assigned") == [HOLDER | {"resource": GPU, "device": odd}]
    assert labels(metrics, "cpu_assigned") == [HOLDER | {"cpu": "3"}]
    assert labels(metrics, "claim_assigned") == [
        HOLDER | {"claim": "c", "driver": "d.io", "pool": "rack/1", "device": "gpu0"}
    ]
    assert labels(metrics, "device_allocatable") == [
        {"resource": GPU, "device": odd, "numa": "0,1"}
    ]
    assert labels(metrics, "cpu_allocatable") == [{"cpu": "0"}, {"cpu": "3"}]
    assert state(metrics) == (1, 0)


async def test_an_outage_keeps_the_assignments_and_marks_them_stale(kubelet):
    kubelet.lists(pod("a", entry("0")))
    holding = kubelet.replies[LIST]
    async with export(kubelet.paths, "0", interval=0.1, timeout=60) as address:
        for reply, expected in [
            ((StatusCode.INTERNAL, "oops"), (0, 1)),
            (v1.ListPodResourcesResponse(), (1, 1)),
            (holding, (1, 0)),
        ]:
            kubelet.replies[LIST] = reply
            await asyncio.to_thread(kubelet.await_polls, 2)
            metrics = await scrape(address)
            assert state(metrics) == expected
            assert len(metrics["device_assigned"]) == 1


async def test_it_does_not_start_without_a_kubelet(short_tmp):
    with pytest.raises(Unavailable, match="does not exist"):
        async with export(KubeletPaths(short_tmp), "0", interval=1, timeout=60):
            pass


async def test_memory_is_in_bytes_and_each_cpu_has_its_place(kubelet):
    note_simulated_topology(kubelet.paths.root, [Cpu(3, 1, 0, 2, 0)])
    kubelet.lists(pod("a", memory=[block(2**30 + 1, 0, 1), block(2**21, 0, kind="hugepages-2Mi")]))
    kubelet.replies[ALLOCATABLE] = v1.AllocatableResourcesResponse(memory=[block(10**9, 1)])
    async with export(kubelet.paths, "0", interval=3600, timeout=60) as address:
        metrics = await scrape(address)
    assert [sample[1:3] for sample in metrics["memory_assigned_bytes"]] == [
        (HOLDER | {"type": "hugepages-2Mi", "numa": "0"}, 2**21),
        (HOLDER | {"type": "memory", "numa": "0,1"}, 2**30 + 1),
    ]
    assert metrics["memory_allocatable_bytes"][0][1:3] == ({"type": "memory", "numa": "1"}, 10**9)
    assert labels(metrics, "cpu_info") == [{"cpu": "3", "numa": "1", "socket": "0", "core": "2"}]


async def test_a_report_is_fresh_and_stale_only_when_the_kubelet_fails_or_restarts(kubelet):
    async def report(until):
        async with asyncio.timeout(60):
            while True:
                text = await asyncio.to_thread(_fetch, address, "holdings")
                if until(found := Report.from_json(json.loads(text))):
                    return found

    kubelet.lists(pod("a"))
    async with export(kubelet.paths, "0", interval=3600, timeout=60) as address:
        kubelet.lists(pod("a"), pod("b"))
        fresh = await report(lambda _: True)
        assert (len(fresh.pods), fresh.stale, fresh.allocatable) == (2, False, None)
        kubelet.replies[LIST] = StatusCode.INTERNAL, "oops"
        assert (await report(lambda found: found.stale)).pods[0].name == "a"
        kubelet.stop()
        kubelet.lists()
        kubelet.start()
        assert (await report(lambda found: not found.pods)).stale
