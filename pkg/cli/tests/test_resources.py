import asyncio
import contextlib
import json
import signal
import sys
from asyncio.subprocess import PIPE
from types import SimpleNamespace

import pytest
import yaml

from kubeletkit.cli import main
from kubeletkit.core import KubeletPaths
from kubeletkit.podresources import Claim, ClaimDevice, Device
from kubeletkit.podresources.kubelet import PodResourcesServer
from kubeletkit.podresources.numa import note_simulated_cpus

GPUS = [Device("e.io/gpu", "g0", (0,)), Device("e.io/gpu", "g1\x1b[2J", (1,))]
KVM = Device("e.io/kvm", "k0", None)
CLAIM = Claim("fast", "ml", (ClaimDevice("d.io", "pool", "nic0"),))
POD = {"metadata": {"name": "train", "namespace": "ml"}, "spec": {"containers": [{"name": "main"}]}}


@pytest.fixture
async def pods(short_tmp):
    active = [POD]
    source = SimpleNamespace(
        active_pods=lambda: active,
        devices=lambda *_: GPUS[1:],
        cpus=lambda *_: {1, 2, 3},
        claims=lambda *_: [CLAIM],
        allocatable_devices=lambda: [*GPUS, KVM],
        allocatable_cpus=lambda: {0, 1, 2, 3},
    )
    note_simulated_cpus(short_tmp, {0: {0, 1}, 1: {2, 3}})
    async with PodResourcesServer(KubeletPaths(short_tmp), source, gates={}):
        yield active


@pytest.fixture
def started(short_tmp):
    @contextlib.asynccontextmanager
    async def start(*arguments, python=()):
        command = "-m", "kubeletkit.cli", "resources", *arguments, "--kubelet-root", short_tmp
        process = await asyncio.create_subprocess_exec(
            sys.executable, *python, *command, stdout=PIPE, stderr=PIPE
        )
        try:
            yield process
        finally:
            if process.returncode is None:
                process.kill()
            await process.communicate()

    return start


@pytest.fixture
def resources(started):
    async def run(*arguments, status=0, **options):
        async with started(*arguments, **options) as process:
            out, err = await process.communicate()
        assert process.returncode == status, err
        return SimpleNamespace(out=out.decode(), err=err.decode())

    return run


def cells(text):
    return [line.split() for line in text.splitlines()]


async def test_list_has_a_row_for_each_resource_and_numa_node(pods, resources):
    assert cells((await resources("list")).out) == cells(
        r"""NAMESPACE POD CONTAINER RESOURCE NUMA ASSIGNED
        ml train main cpu        0 1
        ml train main cpu        1 2-3
        ml train main e.io/gpu   1 g1\x1b[2J
        ml train main claim:fast - d.io/pool/nic0"""
    )


async def test_free_also_shows_what_is_used_up(pods, resources):
    assert cells((await resources("free")).out) == cells(
        """NUMA RESOURCE FREE ALLOCATABLE FREE-IDS
        - e.io/kvm 1 1 k0
        0 cpu      1 2 0
        0 e.io/gpu 1 1 g0
        1 cpu      0 2 -
        1 e.io/gpu 0 1 -"""
    )


async def test_json_and_yaml_say_the_same(pods, resources):
    listed = json.loads((await resources("list", "-o", "json")).out)
    assert listed == yaml.safe_load((await resources("list", "-o", "yaml")).out)
    [container] = listed["pods"][0]["containers"]
    assert container["cpus"] == [1, 2, 3]
    assert container["devices"] == [{"resource": "e.io/gpu", "id": GPUS[1].id, "numaNodes": [1]}]
    assert json.loads((await resources("free", "-o", "json")).out)["cpus"] == [0]


async def test_an_empty_table_is_a_sentence_on_stderr(pods, resources):
    result = await resources("list", "-n", "other")
    assert result.out == ""
    assert "No pod holds" in result.err


async def test_list_loads_nothing_heavy(pods, resources):
    imports = (await resources("list", python=["-X", "importtime"])).err
    loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "grpc" in loaded
    assert loaded.isdisjoint({"yaml", "rich", "aiohttp", "kubernetes", "prometheus_client"})


async def test_watch_prints_a_line_an_event_as_it_happens(pods, started):
    async with started("watch", "-o", "json", "--interval", "0.1") as process:
        first = [json.loads(await process.stdout.readline()) for _ in range(3)]
        pods.clear()
        then = [json.loads(await process.stdout.readline()) for _ in range(3)]
    assert [event["type"] for event in first + then] == ["assigned"] * 3 + ["released"] * 3
    assert [event["kind"] for event in then] == ["claim", "cpu", "device"]
    assert (then[1]["pod"], then[1]["ids"]) == ("train", ["1", "2", "3"])


async def test_watch_has_a_table_too(pods, started):
    async with started("watch") as process:
        lines = [(await process.stdout.readline()).decode().split()[1:] for _ in range(3)]
    assert lines[0] == ["EVENT", "NAMESPACE", "POD", "CONTAINER", "RESOURCE", "IDS"]
    assert lines[2] == ["assigned", "ml", "train", "main", "cpu", "1-3"]


async def test_export_says_where_it_serves_and_stops_cleanly(pods, started):
    async with started("export", "--listen", "0") as process:
        assert b"serving http://127.0.0.1:" in await process.stderr.readline()
        process.send_signal(signal.SIGTERM)
        assert await process.wait() == 0


@pytest.mark.parametrize("command", [["list"], ["watch"], ["export", "--listen", "0"]])
async def test_a_missing_socket_is_one_sentence(resources, short_tmp, command):
    [sentence] = (await resources(*command, status=1)).err.splitlines()
    assert f"{short_tmp}/pod-resources/kubelet.sock does not exist" in sentence


def test_a_machine_without_a_kubelet_is_told_how_to_read_a_cluster(short_tmp, capsys):
    with pytest.raises(SystemExit):
        main(["resources", "list", "--kubelet-root", str(short_tmp / "none")])
    assert "for a cluster, give --context" in capsys.readouterr().err


async def test_a_wrong_interval_is_a_wrong_call(resources):
    assert "interval must be" in (await resources("watch", "--interval", "0", status=2)).err


async def test_cpus_carry_their_numa_nodes_in_json(pods, resources):
    [pod] = json.loads((await resources("list", "-o", "json")).out)["pods"]
    assert pod["containers"][0]["cpuNumaNodes"] == {"1": 0, "2": 1, "3": 1}
    assert json.loads((await resources("free", "-o", "json")).out)["cpuNumaNodes"] == {"0": 0}


async def test_a_node_with_only_dra_devices_is_not_called_empty(short_tmp, resources):
    source = SimpleNamespace(active_pods=list, allocatable_devices=list, allocatable_cpus=list)
    async with PodResourcesServer(KubeletPaths(short_tmp), source, gates={}):
        assert "DRA devices are free: add --node" in (await resources("free")).err


async def test_map_draws_what_the_socket_knows(pods, resources):
    result = await resources("map")
    assert all(text in result.out for text in ("NUMA 1", "A nic0", "1 held", "A ml/train", "· k0"))
