"""Pinned memory and huge pages, through the whole node."""

from dataclasses import replace
from unittest import mock

import pytest

from kubeletkit.core import KubeletKitError
from kubeletkit.machine import file, hardware
from kubeletkit.node._volumes.plugins import huge_page_size
from kubeletkit.podresources import AsyncClient

from .harness import condition, container, until

MI, GI, PAGES = 2**20, 2**30, "hugepages-2Mi"
NODES = [hardware.NumaNode(GI, {2 * MI: count, GI: 0}, (10, 10)) for count in (0, 4)]
MACHINE = hardware.assemble(NODES, sockets=2, cores=2, threads=1)
STATIC = {
    "memoryManagerPolicy": "Static",
    "reservedMemory": [{"numaNode": 0, "limits": {"memory": "100Mi"}}],
}
VOLUME = {"volumes": [{"name": "v", "emptyDir": {"medium": "HugePages"}}]}


@pytest.fixture
def node(stopped_node, monkeypatch):
    monkeypatch.setattr(hardware, "discover", lambda: replace(MACHINE, simulated=False))
    monkeypatch.setattr(file, "load", lambda _: MACHINE)
    made = stopped_node.runtime.create_tmpfs
    stopped_node.runtime.create_hugetlbfs = mock.AsyncMock(side_effect=made)
    return stopped_node


def with_pages(amount, name="main", resource=PAGES):
    amounts = {"cpu": "100m", "memory": "64Mi", resource: amount}
    return container(name, resources={"requests": amounts, "limits": amounts})


async def test_on_a_real_machine_a_container_is_confined_and_limited(node):
    await node.start(simulated=False, **STATIC)
    await node.run("p", with_pages("4Mi"), **VOLUME)
    await node.run("other")
    given = [node.runtime.configs[name, "main"].options for name in ("p", "other")]
    assert [options.mems for options in given] == [{1}, None]
    assert [options.hugepages for options in given] == [{2 * MI: 4 * MI, GI: 0}, {2 * MI: 0, GI: 0}]
    node.runtime.create_hugetlbfs.assert_awaited_once_with(mock.ANY, 2 * MI)


async def test_on_a_simulated_machine_they_are_only_accounted_and_the_pod_is_told(node):
    await node.start(**STATIC)
    await node.run("p", with_pages("4Mi"), **VOLUME)
    options = node.runtime.configs["p", "main"].options
    assert (options.mems, options.hugepages) == (None, {})
    node.runtime.create_hugetlbfs.assert_not_awaited()
    assert "accounted" in await node.event("p", "SimulatedHugePages")
    blocks = {(b.type, b.size, *b.numa_nodes) for b in (await node.held("p")).memory}
    assert blocks == {("memory", 64 * MI, 1), (PAGES, 4 * MI, 1)}
    async with AsyncClient(node.paths) as client:
        pools = {(b.type, b.size, *b.numa_nodes) for b in (await client.allocatable()).memory}
    assert pools == {("memory", 924 * MI, 0), ("memory", 1016 * MI, 1), (PAGES, 8 * MI, 1)}


async def test_huge_pages_must_fit_under_any_policy(node):
    await node.start()
    await node.allocatable(PAGES, "8Mi")
    await node.allocatable("memory", "1940Mi")
    await node.run("p", with_pages("6Mi"))
    assert (await node.rejected("q", with_pages("4Mi")))["reason"] == f"OutOf{PAGES}"


async def test_an_init_containers_memory_is_free_once_the_next_container_starts(node):
    await node.start(**STATIC)
    node.create("p", container(cpu="100m"), initContainers=[with_pages("8Mi", "init")])
    await node.running("p", "init")
    large = container(cpu="100m", memory="960Mi")
    assert "[memorymanager]" in (await node.rejected("early", large))["message"]
    node.runtime.exit("p", "init", 0)
    await node.running("p", "main")
    await node.run("late", large)


async def test_pinned_memory_cannot_be_resized_but_cpu_can(node):
    await node.start(**STATIC)
    await node.run("p", container(cpu="100m"))
    node.change("p", container(cpu="100m", memory="128Mi"))
    pending = await until(lambda: condition(node.status("p"), "PodResizePending"))
    assert pending["reason"] == "Infeasible"
    assert pending["message"].endswith('alongside Memory Manager policy "Static"')
    node.change("p", container(cpu="200m"))
    await until(lambda: node.runtime.limits["p", "main"].cpu_quota == 20_000)


def test_a_volumes_page_size_must_be_one_that_the_pod_asks_for():
    both = {"spec": {"containers": [with_pages("2Mi"), with_pages("1Gi", "b", "hugepages-1Gi")]}}
    assert huge_page_size(both, "HugePages-1Gi") == GI
    with pytest.raises(KubeletKitError, match="container requests multiple huge page sizes"):
        huge_page_size(both, "HugePages")
    with pytest.raises(KubeletKitError, match="there is no resource request for huge pages"):
        huge_page_size(both, "HugePages-64Ki")
