"""A device's status on its claim, metadata files, and the devices of network pools on a node."""

import asyncio
import json
from pathlib import Path

import aiohttp
import pytest

from kubeletkit.core import UsageError
from kubeletkit.dra import (
    Condition,
    ContainerEdits,
    Device,
    DeviceStatus,
    Driver,
    NetworkData,
    _status,
    serve,
)
from kubeletkit.dra.embedded import Embedded, MemoryApi, published
from kubeletkit.internal.cdi.files import resolve
from kubeletkit.internal.kube import connect

from .drivers import Widgets
from .fakes import DRIVER, NODE, STATUS_GATE, Api, free_address, until
from .objects import failure

UP = DeviceStatus(conditions=[Condition("Ready")], network=NetworkData("eth1", ips=["10.0.0.1/8"]))
DOWN = DeviceStatus(conditions=[Condition("Ready", False, reason="LinkDown")])
REMOTE = {"device": "w0", "pool": "rack-1"}


class Nics(Widgets):
    async def prepare(self, claim):
        edits = await super().prepare(claim)
        return {device: (edits[device], UP) for device in claim.devices}


def ready(node, claim="c"):
    conditions = node.api.statuses(claim).get("w0", {}).get("conditions", ())
    return next((each["status"] for each in conditions if each["type"] == "Ready"), None)


async def test_a_status_is_shown_updated_and_removed_beside_another_drivers(node):
    theirs = {"driver": "other", "pool": NODE, "device": "x"}
    node.api.claim(devices=["w0", theirs])["status"]["devices"] = [theirs]
    async with node.calling(driver := Nics()) as call:
        await call.prepare()
        await until(lambda: ready(node) == "True")
        await asyncio.to_thread(driver.set_status, "w0", DOWN)
        await until(lambda: ready(node) == "False")
        network = {"interfaceName": "eth1", "ips": ["10.0.0.1/8"]}
        assert node.api.statuses()["w0"]["networkData"] == network
        await call.unprepare()
        assert driver.claims[-1].devices[0].status.conditions == DOWN.conditions
        await until(lambda: node.api.statuses() == {"x": theirs})


async def test_conditions_past_the_limit_do_not_hold_up_the_others(node, caplog):
    node.api.claim()
    async with node.calling(driver := Nics()) as call:
        await call.prepare()
        driver.set_status("w0", DeviceStatus(conditions=[Condition(f"C{n}") for n in range(8)]))
        driver.set_status("w0", DOWN)
        await until(lambda: ready(node) == "False")
        shown = [each["type"] for each in node.api.statuses()["w0"]["conditions"]]
        assert shown == ["Ready", *(f"C{n}" for n in range(7))]
    assert "leaves out C7" in caplog.text


def test_the_binding_conditions_always_have_room():
    result = {"driver": DRIVER, **REMOTE}
    claim = {"status": {"allocation": {"devices": {"results": [result]}}}}
    types = [*"abcdefgh", _status.ATTACHED, _status.ATTACH_FAILED]
    update = {"conditions": [{"type": each, "status": "True"} for each in types]}
    (entry,) = _status.entries(claim, {_status.key_of(result): update}, (), "now")
    assert [each["type"] for each in entry["conditions"]] == types[:6] + types[8:]


async def test_a_condition_keeps_its_time_and_a_repeat_costs_no_request(node):
    node.api.claim()
    async with node.calling(driver := Nics()) as call:
        await call.prepare()
        await until(lambda: ready(node))
        node.api.statuses()["w0"]["conditions"][0]["lastTransitionTime"] = "long ago"
    async with node.calling(driver := Nics(), orphan_delay=None):
        driver.set_status("w0", DeviceStatus(conditions=[Condition("Ready", reason="Again")]))
        await until(lambda: node.api.statuses()["w0"]["conditions"][0]["reason"] == "Again")
    assert node.api.statuses()["w0"]["conditions"][0]["lastTransitionTime"] == "long ago"
    node.api.requests.clear()
    async with node.calling(driver := Nics(), orphan_delay=None):
        driver.set_status("w0", DeviceStatus(network=UP.network))
        await until(lambda: node.api.requests)
    assert [method for method, _ in node.api.requests] == ["GET"]


async def test_an_update_goes_to_one_share_or_to_all(node):
    for name in "ab":
        node.api.claim(name, [{"device": "w0", "shareID": name}])
    async with node.calling(driver := Widgets()) as call:
        await call.prepare("a", "b")
        driver.set_status("w0", UP)
        driver.set_status("w0", DOWN, claim="uid-b")
        await until(lambda: (ready(node, "a"), ready(node, "b")) == ("True", "False"))
        driver.set_status(next(c for c in driver.claims if c.name == "a").devices[0], DOWN)
        await until(lambda: ready(node, "a") == "False")
    assert node.api.statuses("a")["w0"]["shareID"] == "a"


@pytest.mark.parametrize(
    ("status", "message"), [(403, "forbidden"), (422, 'requires resource="resourceclaims/driver"')]
)
async def test_a_refused_status_fails_no_prepare_and_is_written_after_a_restart(
    node, status, message
):
    async def refuse(request, handler):
        ours = request.path.endswith("/status") or "protobuf" in request.headers["Accept"]
        return failure(status, message) if ours else await handler(request)

    node.api.claim()
    allow, node.api.meddle = node.api.meddle, refuse
    async with (
        connect(node.kubeconfig) as client,
        Embedded(Nics(), node.paths, client, NODE).alone() as driver,
    ):
        assert await driver.preparer.prepare("ns", "c", "uid-c")
        assert message in await until(lambda: driver.statuses.workers.problem)
    node.api.meddle = allow
    async with node.calling(Widgets()):
        await until(lambda: ready(node) == "True")


async def test_a_dropped_status_is_reported_with_its_gate(node, caplog):
    node.api.gates.remove(STATUS_GATE)
    node.api.claim()
    async with node.calling(Nics()) as call:
        await call.prepare()
        await until(lambda: STATUS_GATE in caplog.text)


async def test_a_driver_without_statuses_makes_one_request_for_a_claim(node):
    node.api.claim()
    async with node.calling(Widgets(), orphan_delay=None) as call:
        await call.prepare()
        await call.unprepare()
    assert [method for method, _ in node.api.requests] == ["GET"]


def test_a_status_needs_a_running_driver():
    with pytest.raises(UsageError, match="only while Widgets is served"):
        Widgets().set_status("w0", UP)


@pytest.mark.parametrize(
    ("annotations", "folder"),
    [
        ({}, "resourceclaims/c"),
        ({"resource.kubernetes.io/pod-claim-name": "nic"}, "resourceclaimtemplates/nic"),
    ],
)
async def test_a_metadata_file_is_mounted_and_updated_in_place(node, annotations, folder):
    def read():
        return [json.loads(line) for line in file.read_text().strip().splitlines()]

    claim = node.api.claim(devices=[{"device": "w0", "request": "main/fast"}])
    claim["metadata"]["annotations"] = annotations
    driver = Nics([Device("w0", attributes={"slot": 1})])
    driver.metadata_files = True
    async with node.calling(driver) as call:
        (device,) = (await call.prepare()).devices
        (mount,) = resolve(device.cdi_device_ids, [node.paths.cdi]).mounts
        base = "/var/run/kubernetes.io/dra-device-attributes"
        assert mount.container_path == f"{base}/{folder}/main/{DRIVER}-metadata.json"
        file = Path(mount.host_path)
        inode = file.stat().st_ino
        newest, oldest = read()
        assert oldest == newest | {"apiVersion": "metadata.resource.k8s.io/v1alpha1"}
        assert newest["metadata"]["generation"] == 1
        described = {"driver": DRIVER, "pool": NODE, "name": "w0"}
        described["attributes"] = {"slot": {"int": 1}}
        described["networkData"] = {"interfaceName": "eth1", "ips": ["10.0.0.1/8"]}
        assert newest["requests"] == [{"name": "main/fast", "devices": [described]}]

        driver.set_status("w0", DeviceStatus(network=NetworkData("e")))
        await until(lambda: read()[0]["metadata"]["generation"] == 2)
        assert read()[1]["requests"][0]["devices"][0]["networkData"] == {"interfaceName": "e"}
        assert (file.stat().st_ino, file.stat().st_mode & 0o777) == (inode, 0o644)
        await call.unprepare()
    assert not file.parent.parent.exists()


async def test_a_device_of_a_network_pool_is_not_the_local_one_of_its_name(node):
    pool = {"name": "rack-1", "generation": 1, "resourceSliceCount": 1}
    devices = [{"name": "w0", "attributes": {"target": {"string": "nqn-7"}}}]
    node.api.put_slice("s", driver=DRIVER, allNodes=True, pool=pool, devices=devices)
    node.api.claim("local")
    node.api.claim("rival", [REMOTE])
    shown = REMOTE | {"driver": DRIVER, "data": {"port": 9}}
    node.api.claim("c", [REMOTE])["status"]["devices"] = [shown]
    driver = Nics()
    driver.network_pools = ["rack-*"]
    async with node.calling(driver) as call:
        assert (await call.prepare("local")).error == ""
        assert (await call.prepare()).devices[0].pool_name == "rack-1"
        assert "rack-1/w0 is still held" in (await call.prepare("rival")).error
        await until(lambda: ready(node))
        node.api.remove_slices()
        await call.unprepare()
    for claim in driver.claims[1:]:
        (device,) = claim.devices
        assert (device.pool, device.data, device.attributes) == (
            "rack-1",
            None,
            {"target": "nqn-7"},
        )
        assert device.status.data == {"port": 9}
    assert (ready(node), node.api.statuses()["w0"]["data"]) == ("True", {"port": 9})


async def test_a_network_device_is_prepared_only_by_choice_and_once_it_is_attached(node):
    class Remote(Driver):
        name = DRIVER
        network_pools = ("rack-1",)

    claim = node.api.claim(devices=[REMOTE | {"bindingConditions": ["Up"]}])
    async with node.calling(Widgets()) as call:
        assert "nor is its pool in network_pools" in (await call.prepare()).error
    async with node.calling(Remote()) as call:
        assert "still waits for Up" in (await call.prepare()).error
        up = {"type": "Up", "status": "True", "reason": "Up", "message": ""}
        claim["status"]["devices"] = [REMOTE | {"driver": DRIVER, "conditions": [up]}]
        assert (await call.prepare()).error == ""


async def test_several_drivers_share_a_process_and_its_metrics(node):
    first, second, address = Widgets(), Widgets([Device("x")]), free_address()
    second.name = "other.example.com"
    options = {"paths": node.paths, "node_name": NODE, "kubeconfig": node.kubeconfig}
    async with node.kubelet(), serve(first, second, status_address=address, **options):
        await until(lambda: len(node.api.published()) == 4)
        async with aiohttp.request("GET", f"http://{address}/metrics") as response:
            text = await response.text()
    assert text.count("# TYPE kubeletkit_dra_claims ") == 1
    assert text.count("kubeletkit_dra_claims{driver=") == 2
    with pytest.raises(UsageError, match="is given twice"):
        await serve(first, Widgets(), **options).__aenter__()


async def test_a_driver_runs_with_no_api_server_and_can_be_rebooted(node):
    api, driver = MemoryApi(), Nics([Device("w0"), Device("w1", healthy=False)])
    api.put(claim := Api().claim())
    for boot in "112":
        driver.lists.put_nowait([Device("w0"), Device("w1", healthy=False)])
        async with Embedded(driver, node.paths, api, NODE, boot=boot).alone() as running:
            listed = (await running.inventory.current()).values()
            assert [len(published(each, driver.name).taints) for each in listed] == [0, 1]
            ((_, names),) = await running.preparer.prepare("ns", "c", "uid-c")
            await running.statuses.workers.drain(None)
    assert resolve(names, [node.paths.cdi]) == ContainerEdits(env={"w0": "1"})
    assert driver.calls == [("prepare", "c")] * 2
    assert claim["status"]["devices"][0]["networkData"]["interfaceName"] == "eth1"
    assert node.api.requests == []


async def test_after_a_reboot_prepare_sees_what_a_pool_has_said_meanwhile(node):
    api = MemoryApi()
    api.put(claim := Api().claim(devices=[REMOTE]))
    names = [claim["metadata"][key] for key in ("namespace", "name", "uid")]
    for port in (1, 2):
        claim["status"]["devices"] = [REMOTE | {"driver": DRIVER, "data": {"port": port}}]
        driver = Widgets()
        driver.network_pools = ["rack-1"]
        async with Embedded(driver, node.paths, api, NODE, boot=str(port)).alone() as running:
            await running.preparer.prepare(*names)
        assert driver.claims[-1].devices[0].status.data == {"port": port}
