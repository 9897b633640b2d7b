import asyncio
import contextlib
import shutil
import socket

import grpc
import pytest

from kubeletkit.core import KubeletKitError, KubeletPaths, UsageError
from kubeletkit.internal import relay
from kubeletkit.internal.rpc import channel, describe, serve
from kubeletkit.internal.rpc.files import Change, DirectoryWatch
from kubeletkit.internal.rpc.registration import Registration
from kubeletkit.internal.rpc.watcher import PluginWatcher
from kubeletkit.proto.pluginregistration.v1 import api_pb2, api_pb2_grpc


def named(name):
    return Registration("Test", name, ["v1"]).add_to


async def name_at(path):
    async with channel(path) as connection:
        stub = api_pb2_grpc.RegistrationStub(connection)
        return (await stub.GetInfo(api_pb2.InfoRequest(), timeout=20)).name


async def take(queue):
    return await asyncio.wait_for(queue.get(), 20)


@pytest.mark.parametrize("folder", ["plain", "a b", "50%41", "what?#", "é:1"])
async def test_any_folder_name_can_hold_a_socket(short_tmp, folder):
    path = short_tmp / folder / "x.sock"
    async with serve(path, named("a")):
        assert await name_at(path) == "a"
        assert list(path.parent.iterdir()) == [path]
    assert list(path.parent.iterdir()) == []


async def test_a_server_leaves_its_successors_socket(short_tmp):
    path = short_tmp / "x.sock"
    async with contextlib.AsyncExitStack() as later:
        async with serve(path, named("old")) as old:
            await later.enter_async_context(serve(path, named("new")))
            assert not old.reachable
        assert await name_at(path) == "new"


async def test_the_longest_path_works_and_one_more_byte_is_refused(short_tmp):
    path = short_tmp / ("d" * (107 - len(str(short_tmp)) - len("//x.sock"))) / "x.sock"
    async with serve(path, named("a")):
        assert await name_at(path) == "a"
    with pytest.raises(UsageError, match="108 bytes long, and Linux allows 107"):
        async with serve(path.with_name("xx.sock"), named("a")):
            pass


async def test_an_ordinary_file_is_not_replaced(short_tmp):
    path = short_tmp / "x.sock"
    path.write_text("mine")
    with pytest.raises(KubeletKitError, match=r"cannot listen on .*File exists"):
        async with serve(path, named("a")):
            pass
    assert path.read_text() == "mine"
    assert list(short_tmp.iterdir()) == [path]


async def test_the_authority_is_localhost_as_strict_servers_require(short_tmp):
    loop = asyncio.get_running_loop()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(short_tmp / "x.sock"))
        listener.listen()
        listener.setblocking(False)
        call = asyncio.create_task(name_at(short_tmp / "x.sock"))
        peer, _ = await loop.sock_accept(listener)
        with peer:
            await loop.sock_sendall(peer, b"\0\0\0\4\0\0\0\0\0")  # an empty SETTINGS frame
            seen = b""
            while b"application/grpc" not in seen:
                seen += await asyncio.wait_for(loop.sock_recv(peer, 4096), 20)
        with pytest.raises(grpc.aio.AioRpcError) as failure:
            await call
    assert b":authority\x09localhost" in seen
    assert describe(failure.value).startswith("rpc error: code = Unavailable desc = ")


async def test_a_watch_follows_a_directory_that_comes_goes_and_returns(short_tmp):
    directory = short_tmp / "a" / "b"
    with DirectoryWatch(directory, closes=True) as watch:
        async with asyncio.timeout(20):
            for _ in range(2):
                directory.mkdir(parents=True)
                assert (await anext(watch)).change is Change.UNKNOWN
                (directory / "f").write_text("")
                assert await anext(watch) == (Change.CREATED, directory / "f")
                assert await anext(watch) == (Change.CLOSED, directory / "f")
                shutil.rmtree(short_tmp / "a")
                assert await anext(watch) == (Change.REMOVED, directory / "f")
                assert (await anext(watch)).change is Change.UNKNOWN


class Handler:
    def __init__(self):
        self.calls = asyncio.Queue()
        self.refusals = 0

    def validate(self, name, endpoint, versions):
        if name == "invalid":
            raise KubeletKitError("bad name")

    async def register(self, name, endpoint, versions):
        if self.refusals:
            self.refusals -= 1
            raise KubeletKitError("not yet")
        self.calls.put_nowait(("register", name, endpoint))

    async def deregister(self, name, endpoint):
        self.calls.put_nowait(("deregister", name, endpoint))


async def test_sockets_are_found_at_start_in_new_folders_and_when_replaced(short_tmp):
    paths, handler = KubeletPaths(short_tmp), Handler()
    early, deep = paths.plugins_registry / "early.sock", paths.plugins_registry / "a/b/deep.sock"
    async with (
        serve(paths.plugins_registry / ".hidden.sock", named("hidden")),
        serve(early, named("early")),
        PluginWatcher(paths, {"Test": handler}),
    ):
        assert await take(handler.calls) == ("register", "early", str(early))
        async with serve(deep, named("first")):
            assert await take(handler.calls) == ("register", "first", str(deep))
            async with serve(deep, named("second")):
                assert await take(handler.calls) == ("deregister", "first", str(deep))
                assert await take(handler.calls) == ("register", "second", str(deep))
            assert await take(handler.calls) == ("deregister", "second", str(deep))


@pytest.mark.parametrize(
    ("kind", "name", "reason"),
    [
        ("Other", "a", "no handler registered for plugin type: Other at socket "),
        ("Test", "invalid", "plugin validation failed with err: bad name"),
    ],
)
async def test_a_refused_plugin_is_told_why(short_tmp, kind, name, reason):
    paths, heard = KubeletPaths(short_tmp), asyncio.Queue()
    plugin = Registration(kind, name, ["v1"], on_status=heard.put_nowait)
    async with (
        PluginWatcher(paths, {"Test": Handler()}),
        serve(paths.plugins_registry / "x.sock", plugin.add_to),
    ):
        assert (await take(heard)).startswith(f"RegisterPlugin error -- {reason}")


async def test_a_failed_registration_is_tried_again(short_tmp):
    paths, heard, handler = KubeletPaths(short_tmp), asyncio.Queue(), Handler()
    handler.refusals = 1
    plugin = Registration("Test", "a", ["v1"], on_status=heard.put_nowait)
    async with (
        PluginWatcher(paths, {"Test": handler}),
        serve(paths.plugins_registry / "x.sock", plugin.add_to),
    ):
        assert (await take(heard)).endswith("plugin registration failed with err: not yet")
        assert await take(heard) is None


@pytest.mark.parametrize("after", [b"", b"/Service/Call"], ids=["at once", "at the call"])
async def test_a_call_to_a_server_that_is_leaving_fails_and_is_not_sent_again(short_tmp, after):
    settings, go_away = bytes.fromhex("000000040000000000"), bytes.fromhex("00000807") + bytes(13)
    calls = []

    async def leave(reader, writer):
        writer.write(settings)
        if after:
            calls.append(await reader.readuntil(after))
        writer.write(go_away)

    async with (
        relay.serve(relay.unix_listener(short_tmp / "x.sock"), leave),
        channel(short_tmp / "x.sock") as connection,
    ):
        with pytest.raises(grpc.aio.AioRpcError) as raised:
            await connection.unary_unary("/Service/Call")(b"", timeout=20)
    assert (raised.value.code(), len(calls)) == (grpc.StatusCode.UNAVAILABLE, bool(after))
