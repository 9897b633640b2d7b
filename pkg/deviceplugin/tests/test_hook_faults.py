"""What the kubelet, the probes and Prometheus see when an author's hook goes wrong."""

import asyncio
import contextlib
import itertools
import socket
import sys
import threading

import grpc
import pytest

from kubeletkit.core import Rejection
from kubeletkit.deviceplugin import Allocation, Device, _servicer, serve
from kubeletkit.internal.tasks import Tasks
from kubeletkit.proto.deviceplugin.v1beta1 import api_pb2

from .fakes import WIDGET, Steered, admit, dial, offers, pod, until


@pytest.fixture
def gate():
    yield (event := threading.Event())
    event.set()


@pytest.fixture
def address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


async def get(address, page):
    reader, writer = await asyncio.open_connection(*address.split(":"))
    with contextlib.closing(writer):
        writer.write(f"GET {page} HTTP/1.1\r\n\r\n".encode())
        return (await reader.read()).decode()


async def test_retries_of_a_stuck_pre_start_hold_up_no_other_device(manager, paths, gate, address):
    entries = []

    class Wedged(Steered):
        def pre_start(self, devices):
            if devices[0].id == "a":
                entries.append(None)
                gate.wait()

    def request(id_):
        return api_pb2.PreStartContainerRequest(devices_ids=[id_])

    async with Wedged().serve(paths=paths, status_address=address):
        await offers(manager, 2, 2)
        async with dial(paths) as stub:
            for count in itertools.count(1):
                call = stub.PreStartContainer(request("a"))
                await until(lambda call=call, count=count: call.done() or len(entries) == count)
                if not call.cancel():
                    break
                assert count < 20
            with pytest.raises(grpc.aio.AioRpcError, match="not called again"):
                await call
            await stub.PreStartContainer(request("b"))
        assert await admit(manager, pod())
        health = await get(address, "/healthz")
        assert health.startswith("HTTP/1.1 503")
        assert f"{WIDGET}: pre_start() for a has been running" in health
        running = f'hooks_running{{hook="pre_start",resource="{WIDGET}"}} {len(entries)}.0'
        assert running in await get(address, "/metrics")


@pytest.mark.parametrize(
    "answer",
    [
        lambda gate: 1 / 0,
        lambda gate: sys.exit(),
        lambda gate: None,
        lambda gate: ["c"],
        lambda gate: (sys.exit() for _ in "a"),
        lambda gate: gate.wait(),
        lambda gate: (gate.wait() for _ in "a"),
    ],
    ids=["raises", "exits", "nothing", "ids", "exits lazily", "hangs", "hangs lazily"],
)
async def test_a_failing_prefer_is_no_preference(
    manager, paths, answer, gate, address, monkeypatch, caplog
):
    class Lost(Steered):
        def prefer(self, available, required, count):
            return answer(gate)

    monkeypatch.setattr(_servicer, "_PREFER_TIMEOUT", 0.2)
    plugin = Lost([Device("a", healthy=False), Device("b"), Device("c")])
    async with plugin.serve(paths=paths, status_address=address):
        await offers(manager, 3, 2)
        assert await admit(manager, pod()) == {"main": {"b"}}
        assert "prefer()" in caplog.text
        assert (await get(address, "/healthz")).startswith("HTTP/1.1 200")
        failures = f'preference_failures_total{{resource="{WIDGET}"}} 1.0'
        assert failures in await get(address, "/metrics")


async def test_a_device_that_failed_unknown_to_the_kubelet_is_not_preferred(manager, paths):
    class Stale(Steered):
        def prefer(self, available, required, count):
            return itertools.cycle(available)

    async with Stale([Device("a", healthy=False), Device("b")]).serve(paths=paths):
        await offers(manager, 2, 1)
        request = api_pb2.PreferredAllocationRequest()
        request.container_requests.add(available_deviceIDs=["a", "b"], allocation_size=1)
        async with dial(paths) as stub:
            reply = await stub.GetPreferredAllocation(request)
    assert reply.container_responses[0].deviceIDs == ["b"]


async def test_an_allocation_too_large_to_send_is_refused_with_the_cause(manager, paths):
    class Wordy(Steered):
        def allocate(self, devices):
            return Allocation(env={"TABLE": "x" * 5_000_000})

    async with Wordy().serve(paths=paths):
        await offers(manager, 2, 2)
        with pytest.raises(Rejection, match=r"allocate\(\) returned .* limit of 4 MiB"):
            await admit(manager, pod())


async def test_a_refusal_that_quotes_a_huge_id_still_arrives(manager, paths):
    async with Steered().serve(paths=paths):
        await offers(manager, 2, 2)
        request = api_pb2.AllocateRequest(container_requests=[{"devices_ids": ["é" * 100_000]}])
        async with dial(paths) as stub:
            with pytest.raises(grpc.aio.AioRpcError, match="has no device"):
                await stub.Allocate(request)


async def test_a_resource_without_a_first_list_is_named_and_holds_up_no_other(
    manager, paths, gate, address
):
    class Silent(Steered):
        resource = "example.com/silent"

        def devices(self):
            gate.wait()

    async def serving():
        async with serve(Silent(), Steered(), paths=paths, status_address=address):
            pytest.fail("it started")

    async with Tasks() as tasks:
        tasks.spawn(serving())
        await offers(manager, 2, 2)
        health, metrics = await get(address, "/healthz"), await get(address, "/metrics")
    assert health.endswith("\r\n\r\nexample.com/silent: devices() has not given a list yet\n")
    assert 'hooks_running{hook="devices",resource="example.com/silent"} 1.0' in metrics
    assert metrics.count("# TYPE kubeletkit_device_plugin_hooks_running ") == 1
