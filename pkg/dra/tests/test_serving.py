"""A driver as a process: registration, slices, health and probes, beside our kubelet side."""

import asyncio
import contextlib
import socket

import aiohttp
import pytest

from kubeletkit.core import UsageError
from kubeletkit.dra import CounterSet, Device, Driver

from .drivers import Widgets
from .fakes import DRIVER, NODE, container, free_address, pod, until


def devices(count, **fields):
    return [Device(f"w{n}", **fields) for n in range(count)]


async def offers(node, count):
    await until(lambda: node.api.offered() == [f"w{n}" for n in range(count)])


async def test_slices_follow_the_devices_and_belong_to_the_node(node):
    async with node.kubelet(), node.serve(driver := Widgets(devices(300))):
        await offers(node, 300)
        assert len(node.api.slices) == 3
        for count in (301, 100, 0):
            driver.lists.put_nowait(devices(count))
            await offers(node, count)
    (last,) = node.api.slices.values()
    assert last["metadata"]["ownerReferences"][0]["uid"] == "uid-node"
    assert (last["spec"]["driver"], last["spec"]["pool"]["name"]) == (DRIVER, NODE)


async def test_slices_come_back_after_a_deletion_an_edit_and_a_kubelet_restart(node):
    async with node.serve(Widgets()):
        async with node.kubelet():
            await offers(node, 3)
            node.api.remove_slices()
            await offers(node, 3)
            ((name, found),) = node.api.slices.items()
            node.api.put_slice(name, **found["spec"] | {"devices": []})
            await offers(node, 3)
            before = node.api.slices[name]["metadata"]["uid"]
        async with node.kubelet():
            await node.connected()
            await offers(node, 3)
            assert node.api.slices[name]["metadata"]["uid"] != before


async def test_slices_of_an_earlier_driver_are_superseded_and_removed(node):
    pool = {"name": NODE, "generation": 7, "resourceSliceCount": 1}
    async with node.kubelet():
        node.api.put_slice("old", driver=DRIVER, nodeName=NODE, pool=pool, devices=[{"name": "x"}])
        async with node.serve(Widgets()):
            await offers(node, 3)
    assert [found["spec"]["pool"]["generation"] for found in node.api.slices.values()] == [8]


async def test_in_a_rolling_upgrade_the_new_instance_publishes_once_the_old_has_gone(node):
    node.api.claim()
    async with node.kubelet() as kubelet, contextlib.AsyncExitStack() as first:
        await first.enter_async_context(node.serve(old := Widgets()))
        await offers(node, 3)
        await kubelet.prepare(pod())
        async with node.serve(new := Widgets(devices(4))):
            await node.connected(2)
            await kubelet.unprepare("uid-p")
            assert len(node.api.offered()) == 3
            await first.aclose()
            await offers(node, 4)
            await kubelet.prepare(pod())
    assert (old.calls, new.calls) == ([("prepare", "c")], [("unprepare", "c"), ("prepare", "c")])
    assert node.api.writes == ["DELETE", "POST", "PUT"]
    assert node.sockets() == set()


async def test_dropped_fields_are_reported_and_not_written_again(node, caplog):
    node.api.gates.remove("DRAConsumableCapacity")
    first = devices(128, shared=True)
    async with node.kubelet(), node.serve(driver := Widgets([*first, Device("a")])):
        await until(node.api.offered)
        driver.lists.put_nowait([*first, Device("b")])
        await until(lambda: "b" in (node.api.offered() or ()))
    assert node.api.writes == ["DELETE", "POST", "POST", "PUT"]
    assert "turn on the feature gate DRAConsumableCapacity" in caplog.text


@pytest.mark.parametrize(("minor", "slices"), [("34", 1), ("34+", 1), ("35", 2)])
async def test_counters_are_laid_out_as_the_api_server_needs(node, minor, slices):
    node.api.minor = minor
    consumes = {CounterSet("card", {"memory": "8Gi"}): {"memory": "4Gi"}}
    async with node.kubelet(), node.serve(Widgets(devices(2, consumes=consumes))):
        await offers(node, 2)
    assert len(node.api.slices) == slices


async def test_a_failing_device_or_hook_shows_in_the_pod_and_is_withdrawn_until_it_recovers(node):
    node.api.claim()
    async with node.kubelet() as kubelet, node.serve(driver := Widgets(devices(1))):
        await node.connected()
        await kubelet.prepare(pod())

        def shown():
            (resource,) = kubelet.health(pod(), container("c"))[0]["resources"]
            return resource["health"], resource.get("message")

        for listed, message in [
            (devices(1, healthy=False, message="hot"), "hot"),
            (OSError("bus error"), "devices() failed: OSError: bus error"),
            (devices(1) * 2, "devices() failed: UsageError: devices() lists w0 twice"),
        ]:
            driver.lists.put_nowait(listed)
            await until(lambda message=message: shown() == ("Unhealthy", message))
            await offers(node, 0)
            driver.lists.put_nowait(devices(1))
            await until(lambda: shown() == ("Healthy", None))
            await offers(node, 1)


async def test_a_removed_socket_is_replaced_and_a_dead_instances_is_cleared_away(node):
    node.paths.plugins_registry.mkdir()
    dead, foreign = (node.paths.plugins_registry / f"{n}-0123abcd-reg.sock" for n in (DRIVER, "x"))
    for path in (dead, foreign):
        with socket.socket(socket.AF_UNIX) as abandoned:
            abandoned.bind(str(path))
    async with node.kubelet(), node.serve(Widgets()):
        await node.connected()
        (ours,) = node.sockets() - {foreign}
        assert foreign.exists()
        ours.unlink()
        await node.connected(2)


async def test_the_longest_name_fits_in_a_socket_path_and_in_cdi(node):
    driver = Widgets()
    driver.name = "1" + "x" * 58 + ".com"
    node.api.claim(devices=[{"device": "w0", "driver": driver.name}])
    async with node.calling(driver) as call:
        assert (await call.prepare()).devices[0].cdi_device_ids


async def test_the_probe_fails_while_slices_are_refused_and_metrics_count_claims(node):
    address = free_address()
    node.api.claim()
    node.api.refusal = "forbidden"
    async with (
        node.kubelet(),
        node.calling(Widgets(), status_address=address) as call,
        aiohttp.ClientSession(f"http://{address}") as http,
    ):
        await until(lambda: node.api.writes.count("POST") > 1)
        async with http.get("/healthz") as response:
            assert (response.status, "forbidden" in await response.text()) == (503, True)
        await call.prepare("c", "missing")
        async with http.get("/metrics") as response:
            lines = (await response.text()).replace(f'driver="{DRIVER}"', "").splitlines()
    assert {
        'kubeletkit_dra_devices{,health="healthy"} 3.0',
        "kubeletkit_dra_claims{} 1.0",
        'kubeletkit_dra_operations_total{,operation="prepare",result="error"} 1.0',
    } <= set(lines)


async def test_stopping_waits_for_a_running_hook_and_then_ends_the_lifespan(node):
    class Slow(Widgets):
        async def lifespan(self):
            self.calls.append("up")
            yield
            self.calls.append(("down", node.sockets()))

        async def before(self, hook, claim):
            await stopping.wait()
            await asyncio.sleep(0)
            self.calls.append("done")

    stopping = asyncio.Event()
    node.api.claim()
    async with node.calling(driver := Slow()) as call:
        pending = asyncio.create_task(call.prepare())
        await until(lambda: driver.claims)
        pending.cancel()
        asyncio.get_running_loop().call_later(0.05, stopping.set)
    assert driver.calls == ["up", ("prepare", "c"), "done", ("down", set())]


@pytest.mark.parametrize(
    ("attributes", "complaint"),
    [
        ({"devices": list}, "Mine needs a name"),
        ({"name": "Example.com/x", "devices": list}, "must be a DNS subdomain"),
        ({"name": "../x", "devices": list}, "must be a DNS subdomain"),
        ({"name": DRIVER}, "Mine needs a devices"),
        ({"name": DRIVER, "devices": list, "config": int}, "must be a dataclass"),
    ],
)
async def test_a_malformed_driver_is_refused_before_it_starts(node, attributes, complaint):
    with pytest.raises(UsageError, match=complaint):
        await node.serve(type("Mine", (Driver,), attributes)()).__aenter__()


def test_a_missing_node_name_ends_the_process_with_a_sentence(tmp_path, monkeypatch, caplog):
    monkeypatch.delenv("NODE_NAME", raising=False)
    with pytest.raises(SystemExit, match="2"):
        Widgets().run(kubeconfig=tmp_path / "unused")
    assert "set NODE_NAME" in caplog.text
