import asyncio

import grpc
import pytest

from kubeletkit.core import Rejection
from kubeletkit.deviceplugin.kubelet import DeviceManager, connections
from kubeletkit.deviceplugin.protocol import resource_name_problem
from kubeletkit.internal.rpc import serve
from kubeletkit.internal.rpc.registration import Registration

from .fakes import WIDGET, Bare, admit, container, offers, pod, register, served_by, until, wire


async def refusal(call):
    with pytest.raises(grpc.aio.AioRpcError) as failure:
        await call
    assert failure.value.code() is grpc.StatusCode.UNKNOWN
    return failure.value.details()


@pytest.mark.parametrize("name", ["a/b", "example.com/A_b.c-1", "a" * 244 + "/" + "b" * 63])
def test_valid_resource_names(name):
    assert resource_name_problem(name) is None


@pytest.mark.parametrize(
    "name",
    [
        *("", "widget", "/b", "a/", "a/b/c", "A.com/b", "a..b/c", "a/-b", "a/b\n", "a/é"),
        *(
            "kubernetes.io/b",
            "x.kubernetes.io/b",
            "requests.a/b",
            "a" * 245 + "/b",
            "a/" + "b" * 64,
        ),
    ],
)
def test_invalid_resource_names(name):
    assert resource_name_problem(name)


async def test_register_refuses_in_the_kubelets_words(manager, paths, monkeypatch):
    monkeypatch.setattr(connections, "DIAL_TIMEOUT", 0.01)
    assert await refusal(register(paths, "x", version="v1")) == (
        'requested API version "v1" is not supported by kubelet. Supported version is ["v1beta1"]'
    )
    assert await refusal(register(paths, "x", "bare")) == 'the ResourceName "bare" is invalid'
    assert await refusal(register(paths, "x")) == (
        "failed to dial device plugin: context deadline exceeded"
    )
    assert "Linux allows 107" in await refusal(register(paths, "x" * 200))
    assert manager.capacity() == {}


async def test_a_starting_kubelet_removes_sockets_and_nothing_else(paths):
    async with serve(paths.device_plugins / "old.sock", Bare().add_to):
        (paths.device_plugins / "file").touch()
        async with DeviceManager(paths):
            assert {p.name for p in paths.device_plugins.iterdir()} == {"file", "kubelet.sock"}


async def test_each_list_replaces_the_last_and_only_healthy_is_healthy(manager, paths):
    async with Bare("a", "a", wire("b", "healthy"), wire("c", "")).registered(paths) as plugin:
        await offers(manager, 3, 1)
        plugin.send("x", "y")
        await offers(manager, 2, 2)
        assert {device.id for device in manager.allocatable()} == {"x", "y"}


async def test_a_clean_end_of_the_stream_is_a_disconnect(manager, paths):
    async with Bare("a").registered(paths) as plugin:
        plugin.lists.put_nowait(None)
        await offers(manager, 1, 0)
        assert manager.allocatable() == []
        plugin.send("a")
        await register(paths, "bare.sock")
        await offers(manager, 1, 1)


async def test_a_list_over_4_mib_drops_the_stream(manager, paths):
    async with Bare("a").registered(paths) as plugin:
        await offers(manager, 1, 1)
        plugin.send(*(f"{n:01000}" for n in range(4300)))
        await offers(manager, 1, 0)
        await until(lambda: not plugin.streams)


async def test_a_resource_is_forgotten_after_the_grace_period(paths):
    changes = []
    manager = DeviceManager(
        paths, grace=0.01, on_capacity=lambda: changes.append(manager.capacity()[WIDGET])
    )
    async with manager:
        async with Bare("a", "b").registered(paths):
            await offers(manager, 2, 2)
            await admit(manager, holder := pod())
        await offers(manager, 0, 0)
        assert changes == [(2, 2), (2, 0), (0, 0)]
        with pytest.raises(Rejection, match=f"cannot allocate unregistered device {WIDGET}"):
            await admit(manager, pod())
        manager.release(holder["metadata"]["uid"])
        assert await admit(manager, pod()) == {"main": set()}


async def test_the_newest_plugin_serves_and_the_older_takes_over_again(manager, paths):
    async with Bare("a", name="old").registered(paths) as old:
        async with Bare("x", "y", name="new").registered(paths):
            await offers(manager, 2, 2)
            assert await served_by(manager) == "new"
            assert old.streams == 1
        await until(lambda: manager._connections.endpoints.active(WIDGET).path.stem == "old")
        assert manager.capacity()[WIDGET] == (2, 2)
        assert await served_by(manager) == "old"
        assert old.requests("Allocate")[0] <= {"x", "y"}


async def test_the_resource_stays_when_the_older_plugin_stops(manager, paths):
    async with (
        Bare("a", name="old").registered(paths) as old,
        Bare("a", "b", name="new").registered(paths),
    ):
        await offers(manager, 2, 2)
        old.send("a", "b", "c")
        old.lists.put_nowait(None)
        path = paths.device_plugins / "old.sock"
        await until(lambda: not manager._connections.endpoints.find(WIDGET, path))
        assert manager.capacity()[WIDGET] == (3, 3)
        assert await served_by(manager) == "new"


async def test_a_plugin_that_fails_to_register_harms_nothing(manager, paths):
    broken = Bare("testdevice", name="broken")
    broken.fail.add("GetDevicePluginOptions")
    async with Bare("a", "b").registered(paths):
        await offers(manager, 2, 2)
        async with serve(paths.device_plugins / "broken.sock", broken.add_to):
            assert await refusal(register(paths, "broken.sock")) == (
                "failed to get device plugin options: "
                "rpc error: code = Unknown desc = GetDevicePluginOptions failed"
            )
        assert (await served_by(manager), broken.lists.qsize()) == ("bare", 1)


async def test_a_connected_path_is_refused_but_not_for_ever(manager, paths):
    async with Bare("a").registered(paths):
        assert await refusal(register(paths, "bare.sock")) == (
            f"device plugin already connected: {paths.device_plugins}/bare.sock"
        )
        await offers(manager, 1, 1)
        assert await served_by(manager) == "bare"
    await offers(manager, 1, 0)
    async with Bare("a").registered(paths):
        await offers(manager, 1, 1)


async def test_a_watched_plugin_is_used_until_its_registration_socket_goes(manager, paths):
    endpoint = paths.plugins / "widget.sock"
    registration = Registration("DevicePlugin", WIDGET, ["v1beta1"], endpoint=endpoint)
    async with serve(endpoint, Bare("a").add_to):
        async with serve(paths.plugins_registry / "r.sock", registration.add_to):
            await offers(manager, 1, 1)
            assert await admit(manager, pod(container())) == {"main": {"a"}}
        await offers(manager, 1, 0)


@pytest.mark.parametrize(
    ("name", "versions", "cause"),
    [
        (WIDGET, "ab", "manager version, v1beta1, is not among plugin supported versions [a b]"),
        ("x", ["v1beta1"], 'invalid name of device plugin socket: the ResourceName "x" is invalid'),
    ],
)
async def test_a_watched_plugin_is_validated(manager, paths, name, versions, cause):
    heard = asyncio.Queue()
    registration = Registration("DevicePlugin", name, list(versions), on_status=heard.put_nowait)
    async with serve(paths.plugins_registry / "r.sock", registration.add_to):
        assert (await heard.get()).endswith(f"plugin validation failed with err: {cause}")
