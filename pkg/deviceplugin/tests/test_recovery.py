"""A plugin outlives its kubelet, and a rollout outlives either plugin."""

import asyncio
import contextlib
import os
import shutil
import signal
import sys

import grpc
import pytest

from kubeletkit.core import KubeletPaths, Rejection
from kubeletkit.deviceplugin import _registrar
from kubeletkit.deviceplugin.kubelet import DeviceManager, connections
from kubeletkit.internal.rpc import serve
from kubeletkit.internal.rpc.watcher import PluginWatcher
from kubeletkit.proto.deviceplugin.v1beta1 import api_pb2, api_pb2_grpc

from .fakes import WIDGET, Bare, OneEndpointEach, Steered, offers, served_by, until

PROGRAM = """
import sys
from kubeletkit.deviceplugin import Allocation, Device, DevicePlugin

class Widgets(DevicePlugin):
    resource = "example.com/widget"

    async def devices(self):
        yield [Device("a"), Device("b", numa_nodes=[1])]

    async def allocate(self, devices):
        heavy = {"kubernetes", "aiohttp", "yaml", "rich", "prometheus_client"} & set(sys.modules)
        return Allocation(env={"SERVED_BY": "process" + "".join(heavy)})

Widgets().run(registration=sys.argv[1])
"""

both_ways = pytest.mark.parametrize("registration", ["direct", "watcher"])


@contextlib.asynccontextmanager
async def kubelet(paths):
    async with DeviceManager(paths) as manager, PluginWatcher(paths, {"DevicePlugin": manager}):
        yield manager


@contextlib.asynccontextmanager
async def process(paths, registration="direct"):
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-c", PROGRAM, registration),
        env=os.environ | {"KUBELET_ROOT": str(paths.root)},
    )
    try:
        yield child
    finally:
        if child.returncode is None:
            child.kill()
        await child.wait()


@pytest.fixture
def old_kubelets(monkeypatch):
    monkeypatch.setattr(connections, "Endpoints", OneEndpointEach)


async def comes_to_serve(manager, name):
    async with asyncio.timeout(30):
        while True:
            with contextlib.suppress(Rejection, KeyError):
                if await served_by(manager) == name:
                    return
            await asyncio.sleep(0.005)


def sockets(paths):
    return list(paths.root.rglob("widget-*.sock"))


@both_ways
@pytest.mark.parametrize("heal", [True, False])
async def test_a_plugin_starts_first_and_returns_after_every_restart(paths, registration, heal):
    plugin = Steered()
    async with plugin.serve(paths=paths, registration=registration, heal=heal):
        for _ in range(3):
            async with kubelet(paths) as manager:
                await offers(manager, 2, 2)
                await comes_to_serve(manager, "steered")
    assert (plugin.runs, sockets(paths)) == (1, [])


@both_ways
async def test_a_plugin_survives_the_loss_of_the_whole_root(paths, registration):
    async with Steered().serve(paths=paths, registration=registration):
        for _ in range(2):
            async with kubelet(paths) as manager:
                await offers(manager, 2, 2)
                paths.root.rename(gone := paths.root.with_name("gone"))
            shutil.rmtree(gone)


async def test_a_missing_directory_is_named_and_each_can_be_set(short_tmp, caplog):
    moved = KubeletPaths(short_tmp / "data", device_plugins=short_tmp / "fixed")
    async with DeviceManager(moved) as manager:
        async with Steered().serve(paths=KubeletPaths(moved.root)):
            await until(lambda: f"{moved.root}/device-plugins, which does not exist" in caplog.text)
        async with Steered().serve(paths=moved):
            await offers(manager, 2, 2)


async def test_a_refusal_and_a_silent_kubelet_each_lead_to_a_fresh_socket(paths, monkeypatch):
    monkeypatch.setattr(_registrar, "_STREAM_TIMEOUT", 0.01)
    endpoints = []

    class Unhelpful(api_pb2_grpc.RegistrationServicer):
        async def Register(self, request, context):
            endpoints.append(request.endpoint)
            if len(endpoints) == 1:
                await context.abort(grpc.StatusCode.UNKNOWN, "busy")
            return api_pb2.Empty()

    def add(server):
        api_pb2_grpc.add_RegistrationServicer_to_server(Unhelpful(), server)

    async with serve(paths.kubelet_socket, add), Steered().serve(paths=paths):
        await until(lambda: len(endpoints) >= 3)
        assert len(set(endpoints)) == len(endpoints)
        assert len(sockets(paths)) <= 1


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
async def test_a_process_loads_nothing_heavy_and_stops_cleanly(manager, paths, stop):
    async with process(paths) as child:
        await offers(manager, 2, 2)
        assert await served_by(manager) == "process"
        child.send_signal(stop)
        assert await child.wait() == 0
    assert sockets(paths) == []


@both_ways
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL], ids=["term", "kill"])
@pytest.mark.parametrize("stopped", ["older", "newer"])
async def test_a_rollout_is_healed_on_an_old_kubelet(
    old_kubelets, paths, registration, stop, stopped
):
    async with kubelet(paths) as manager, contextlib.AsyncExitStack() as stack:
        order = ["process", "steered"] if stopped == "older" else ["steered", "process"]
        for name in order:
            if name == "process":
                child = await stack.enter_async_context(process(paths, registration))
            else:
                survivor = Steered().serve(paths=paths, registration=registration)
                await stack.enter_async_context(survivor)
            await comes_to_serve(manager, name)
        endpoints = manager._connections.endpoints
        before = endpoints.active(WIDGET)
        child.send_signal(stop)
        await child.wait()
        await until(lambda: endpoints.active(WIDGET) is not before)
        await comes_to_serve(manager, "steered")
        await offers(manager, 2, 2)


async def test_without_healing_an_old_kubelet_loses_the_resource(old_kubelets, paths, caplog):
    caplog.set_level("INFO")
    async with (
        kubelet(paths) as manager,
        Bare("a").registered(paths) as older,
        Steered().serve(paths=paths, heal=False),
    ):
        await offers(manager, 2, 2)
        older.lists.put_nowait(None)
        await offers(manager, 2, 0)
        # By the time another plugin has registered, a healer would have begun to.
        other = Steered()
        other.resource = "example.com/other"
        async with other.serve(paths=paths):
            await offers(manager, 2, 2, other.resource)
        assert manager.capacity()[WIDGET] == (2, 0)
        assert "registering again" not in caplog.text


async def test_peers_do_not_displace_each_other_and_superseded_sockets_are_bounded(manager, paths):
    async with Steered(name="stays").serve(paths=paths):
        await comes_to_serve(manager, "stays")
        for _ in range(_registrar._MAX_SUPERSEDED + 1):
            before = set(sockets(paths))
            async with Steered(name="visitor").serve(paths=paths):
                await comes_to_serve(manager, "visitor")
                assert len(set(sockets(paths)) - before) == 1
            await until(lambda before=before: set(sockets(paths)) - before)
            [fresh] = set(sockets(paths)) - before
            await until(lambda fresh=fresh: manager._connections.endpoints.find(WIDGET, fresh))
            assert len(sockets(paths)) <= _registrar._MAX_SUPERSEDED


@both_ways
async def test_a_killed_instances_socket_is_swept_by_the_next(manager, paths, registration):
    async with process(paths, registration):
        await offers(manager, 2, 2)
    [stale] = sockets(paths)
    async with Steered().serve(paths=paths, registration=registration):
        await comes_to_serve(manager, "steered")
        assert not stale.exists()
