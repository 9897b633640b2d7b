"""Device health, from a driver's stream to a pod's status."""

import asyncio

import grpc
import pytest

from kubeletkit.dra.kubelet._health import MAX_DEVICES, Health, HealthInfoCache
from kubeletkit.internal.rpc import channel, serve
from kubeletkit.internal.tasks import Tasks
from kubeletkit.proto.dra_health.v1.api_pb2 import HEALTHY, UNHEALTHY, NodeWatchResourcesResponse

from .fakes import DRIVER, BareDriver, container, pod, until


def message(*names, health=HEALTHY, **fields):
    devices = [
        {"device": {"pool_name": "p", "device_name": name}, "health": health, **fields}
        for name in names
    ]
    return NodeWatchResourcesResponse(devices=devices)


@pytest.mark.parametrize("ending", ["the stream ends", "the report expires"])
async def test_health_reaches_the_pod_and_turns_unknown_when(node, ending):
    node.api.claim()
    async with BareDriver().serving(node.paths) as driver, node.kubelet() as kubelet:
        await node.connected()
        await kubelet.prepare(pod())

        def status(**fields):
            resource = {"resourceID": f"{DRIVER}/x=c-a", **fields}
            return [{"name": "claim:c/a", "resources": [resource]}]

        assert kubelet.health(pod(), container("c/a")) == status(health="Unknown")
        driver.report("unused", HEALTHY)
        driver.report("a", UNHEALTHY, message="hot", health_check_timeout_seconds=600)
        assert await until(lambda: node.health_changes) == ["uid-p"]
        assert kubelet.health(pod(), container("c/a")) == status(health="Unhealthy", message="hot")

        if ending == "the stream ends":
            driver.health.put_nowait(None)
        else:
            driver.report("a", UNHEALTHY, message="hot", health_check_timeout_seconds=1)
        await until(lambda: len(node.health_changes) == 2)
        assert kubelet.health(pod(), container("c/a")) == status(health="Unknown")


async def test_a_report_that_cannot_be_decoded_ends_the_stream_and_nothing_else(short_tmp):
    async def watch(request, context):
        yield message("a").SerializeToString()
        yield b"\xff"
        await asyncio.Event().wait()

    def add(server):
        methods = {"NodeWatchResources": grpc.unary_stream_rpc_method_handler(watch)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Health", methods)])

    seen = []
    state = short_tmp / "state"
    cache = HealthInfoCache(state, lambda *_: seen.append(cache.of("d", ("p", "a")).state))
    socket = short_tmp / "dra.sock"
    async with serve(socket, add), channel(socket) as connection, Tasks() as tasks:
        tasks.spawn(cache.follow("d", connection, "Health"))
        await until(lambda: seen[:2] == ["Healthy", "Unknown"])


async def test_a_status_is_named_after_the_pods_entry_and_not_the_claim(node):
    node.api.claim()
    renamed = pod(resourceClaims=[{"name": "gpu", "resourceClaimName": "c"}])
    async with BareDriver().serving(node.paths), node.kubelet() as kubelet:
        await node.connected()
        await kubelet.prepare(renamed)
        (status,) = kubelet.health(renamed, container("gpu"))
    assert (status["name"], len(status["resources"])) == ("claim:gpu", 2)


async def test_there_is_no_health_with_the_gate_off(node):
    node.api.claim()
    gates = {"ResourceHealthStatus": False}
    async with BareDriver().serving(node.paths), node.kubelet(gates) as kubelet:
        await node.connected()
        await kubelet.prepare(pod())
        assert kubelet.health(pod(), container("c")) == []


@pytest.mark.parametrize(("timeout", "lasts"), [(0, 30), (-5, 30), (7, 7)])
def test_a_report_lasts_from_its_receipt_and_over_a_restart(tmp_path, timeout, lasts):
    def cache(now):
        return HealthInfoCache(tmp_path / "state", lambda *_: None, clock=lambda: now)

    cache(100).record("d", message("a", health_check_timeout_seconds=timeout, last_updated_time=1))
    assert cache(99 + lasts).of("d", ("p", "a")) == Health("Healthy")
    assert cache(100 + lasts).of("d", ("p", "a")) == Health("Unknown")


def test_a_driver_cannot_make_the_book_grow_without_bound(tmp_path):
    cache = HealthInfoCache(tmp_path / "state", lambda *_: None)
    cache.record("d", message("0", message="x" * 5000))
    assert cache.of("d", ("p", "0")).message == "x" * 1021 + "..."
    cache.record("d", message(*map(str, range(MAX_DEVICES + 1))))
    assert cache.of("d", ("p", str(MAX_DEVICES - 1))).state == "Healthy"
    assert cache.of("d", ("p", str(MAX_DEVICES))).state == "Unknown"


def test_a_damaged_file_only_means_unknown_health(tmp_path):
    (tmp_path / "state").write_text("{")
    assert HealthInfoCache(tmp_path / "state", lambda *_: None).of("d", ("p", "a")) == Health()
