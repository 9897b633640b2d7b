import asyncio
import contextlib
import itertools
import socket
import threading
from pathlib import Path

import grpc
import pytest

from kubeletkit.core import KubeletKitError, KubeletPaths, Rejection, UsageError
from kubeletkit.deviceplugin import Allocation, Device, DeviceNode, DevicePlugin, Mount, serve
from kubeletkit.deviceplugin.kubelet import DeviceManager
from kubeletkit.proto.deviceplugin.v1beta1 import api_pb2

from .fakes import WIDGET, Steered, admit, container, dial, offers, pod, served_by, start, until

HUGE = [Device(f"{n:01000}") for n in range(4300)]


@pytest.mark.parametrize("registration", ["direct", "watcher"])
async def test_everything_in_an_allocation_reaches_the_container(manager, paths, registration):
    class Full(Steered):
        async def allocate(self, devices):
            return Allocation(
                env={"DATA": devices[0].data},
                mounts=[Mount(Path("/host"), "/inside", read_only=True)],
                device_nodes=[DeviceNode("/dev/null")],
                annotations={"note": "x"},
                cdi_devices=["example.com/widget=a"],
            )

    plugin = Full([Device("a", numa_nodes=[0], data="mine")])
    async with plugin.serve(paths=paths, registration=registration):
        await offers(manager, 1, 1)
        assert manager.allocatable()[0].numa_nodes == (0,)
        options = await start(manager, pod())
    assert (options.env, options.annotations) == ({"DATA": "mine"}, {"note": "x"})
    [mount], [node] = options.mounts, options.devices
    assert (mount.host_path, mount.container_path, mount.options[1]) == ("/host", "/inside", "ro")
    assert (node.path, node.host_path, node.permissions) == ("/dev/null", "/dev/null", "rw")
    assert options.cdi_devices == ("example.com/widget=a",)
    await offers(manager, 1, 0)
    assert [p.name for p in paths.root.rglob("*.sock")] == ["kubelet.sock"]


async def test_plain_hooks_run_off_the_event_loop(manager, paths):
    steps, unblock = [], threading.Event()

    def note(step):
        assert threading.current_thread() is not threading.main_thread()
        steps.append(step)

    class Blocking(DevicePlugin):
        resource = WIDGET

        def lifespan(self):
            note("up")
            yield
            note("down")

        def devices(self):
            note("devices")
            yield [Device("a"), Device("b")]
            unblock.wait()

        def prefer(self, available, required, count):
            note("prefer")
            return sorted(available, key=lambda device: device.id, reverse=True)

        def allocate(self, devices):
            note(f"allocate {devices[0].id}")

        def pre_start(self, devices):
            note(f"pre_start {devices[0].id}")

    async with Blocking().serve(paths=paths):
        await offers(manager, 2, 2)
        await start(manager, pod())
    unblock.set()
    assert steps == ["up", "devices", "prefer", "allocate b", "pre_start b", "down"]


@pytest.mark.parametrize("decorate", [lambda hook: hook, contextlib.asynccontextmanager])
async def test_lifespan_cleans_up_however_the_block_ends(paths, decorate):
    steps = []

    class Bracketed(Steered):
        @decorate
        async def lifespan(self):
            steps.append(self.runs)
            yield
            steps.append(self.runs)

    with pytest.raises(ZeroDivisionError):
        async with Bracketed().serve(paths=paths):
            raise ZeroDivisionError
    assert steps == [0, 1]


async def test_a_failing_lifespan_stops_the_plugin_from_starting(paths):
    class NoDriver(Steered):
        def lifespan(self):
            raise OSError("no driver")

    with pytest.raises(OSError, match="no driver"):
        async with NoDriver().serve(paths=paths):
            pytest.fail("it started")


async def test_one_process_serves_several_resources_and_a_list_may_be_returned(manager, paths):
    class Gadgets(DevicePlugin):
        resource = "example.com/gadget"

        def devices(self):
            return [Device("g")]

    async with serve(Steered(), Gadgets(), paths=paths):
        await offers(manager, 2, 2)
        await offers(manager, 1, 1, "example.com/gadget")
        wants_gadget = pod(container(resource="example.com/gadget"))
        assert await admit(manager, wants_gadget) == {"main": {"g"}}


async def test_a_device_fails_and_recovers_with_no_restart(manager, paths):
    plugin = Steered()
    async with plugin.serve(paths=paths):
        for healthy in (False, True):
            plugin.lists.put_nowait([Device("a", healthy=healthy), Device("b")])
            await offers(manager, 2, 1 + healthy)


async def test_devices_runs_once_and_every_stream_starts_with_the_whole_list(manager, paths):
    plugin = Steered()
    async with plugin.serve(paths=paths):
        await offers(manager, 2, 2)
        async with dial(paths) as stub:
            streams = [stub.ListAndWatch(api_pb2.Empty()) for _ in range(2)]
            assert [len((await stream.read()).devices) for stream in streams] == [2, 2]
            plugin.lists.put_nowait([Device("a")])
            assert [len((await stream.read()).devices) for stream in streams] == [1, 1]
            assert await stub.GetDevicePluginOptions(api_pb2.Empty()) == (
                api_pb2.DevicePluginOptions()
            )
    assert plugin.runs == 1


@pytest.mark.parametrize("error", [OSError, SystemExit, asyncio.CancelledError])
async def test_when_devices_raises_they_turn_unhealthy_and_it_restarts(manager, paths, error):
    plugin = Steered(error("not ready"))
    async with plugin.serve(paths=paths):
        await until(lambda: plugin.runs == 2)
        assert manager.capacity() == {}
        for item, allocatable in [([Device("a")], 1), (error("lost"), 0), ([Device("a")], 1)]:
            plugin.lists.put_nowait(item)
            await offers(manager, 1, allocatable)
    assert plugin.runs == 3


@pytest.mark.parametrize(
    ("outcome", "text"),
    [
        (RuntimeError("jammed"), "RuntimeError: jammed"),
        (RuntimeError("é\udcff" * 50_000), "RuntimeError: é"),
        (SystemExit(3), "SystemExit: 3"),
        (KeyboardInterrupt(), "KeyboardInterrupt"),
        (asyncio.CancelledError(), "CancelledError"),
        ({"env": {}}, "must return an Allocation"),
    ],
)
async def test_an_authors_mistake_fails_one_call_only(manager, paths, outcome, text):
    outcomes = [Allocation(env={"SERVED_BY": "second"}), outcome]

    class Moody(Steered):
        async def allocate(self, devices):
            if isinstance(result := outcomes.pop(), BaseException):
                raise result
            return result

    async with Moody().serve(paths=paths):
        await offers(manager, 2, 2)
        with pytest.raises(Rejection, match=text):
            await admit(manager, pod())
        assert await served_by(manager) == "second"


@pytest.mark.parametrize(("id_", "text"), [("x", "has no device 'x'"), ("a", "'a' is unhealthy")])
async def test_an_unknown_or_unhealthy_device_is_refused(manager, paths, id_, text):
    async with Steered([Device("a", healthy=False)]).serve(paths=paths):
        await offers(manager, 1, 0)
        async with dial(paths) as stub:
            request = api_pb2.AllocateRequest(container_requests=[{"devices_ids": [id_]}])
            with pytest.raises(grpc.aio.AioRpcError, match=text):
                await stub.Allocate(request)


async def test_a_preference_is_always_valid_whatever_the_author_returns(manager, paths):
    class Careless(Steered):
        async def prefer(self, available, required, count):
            return [Device("unknown"), Device("d"), Device("d")]

    async with Careless([Device(id_) for id_ in "abcd"]).serve(paths=paths):
        await offers(manager, 4, 4)
        request = api_pb2.PreferredAllocationRequest()
        request.container_requests.add(
            available_deviceIDs=["peers", *"abd"], must_include_deviceIDs=["b"], allocation_size=3
        )
        async with dial(paths) as stub:
            reply = await stub.GetPreferredAllocation(request)
    assert reply.container_responses[0].deviceIDs == ["b", "d", "a"]


async def test_stopping_waits_for_an_allocation_in_flight(manager, paths):
    called, finish = asyncio.Event(), asyncio.Event()

    class Slow(Steered):
        async def allocate(self, devices):
            called.set()
            await finish.wait()

    async with Slow([Device("a")]).serve(paths=paths):
        await offers(manager, 1, 1)
        admission = asyncio.create_task(admit(manager, pod()))
        await called.wait()
        asyncio.get_running_loop().call_later(0.2, finish.set)
    assert await admission == {"main": {"a"}}


BAD_LISTS = {
    "the device ID 'a' is in the list twice": [Device("a"), Device("a")],
    "limit of 4 MiB": HUGE,
    "must give a list of Device": ["a"],
    "a whole list at a time": Device("a"),
    "cannot be sent": [Device("\udcff")],
}


@pytest.mark.parametrize("text", BAD_LISTS)
async def test_a_bad_first_list_is_refused_before_registering(manager, paths, text):
    with pytest.raises(UsageError, match=text):
        async with Steered(BAD_LISTS[text]).serve(paths=paths):
            pytest.fail("it started")
    assert manager.capacity() == {}


@pytest.mark.parametrize("text", BAD_LISTS)
async def test_a_bad_later_list_leaves_the_last_one_standing(manager, paths, text, caplog):
    plugin = Steered()
    async with plugin.serve(paths=paths):
        await offers(manager, 2, 2)
        plugin.lists.put_nowait(BAD_LISTS[text])
        await until(lambda: text in caplog.text)
        assert await served_by(manager) == "steered"
        plugin.lists.put_nowait([Device("c")])
        await offers(manager, 1, 1)


async def test_an_endless_list_is_refused(paths):
    with pytest.raises(UsageError, match="4 MiB"):
        async with Steered(Device(f"{n:0100}") for n in itertools.count()).serve(paths=paths):
            pytest.fail("it started")


async def test_the_largest_list_accepted_still_fits_when_all_devices_fail(manager, paths):
    # On the wire each of these takes 1024 bytes when unhealthy, and two fewer when healthy.
    devices = [Device(f"{n:01007}") for n in range(4097)]
    with pytest.raises(UsageError, match="4 MiB"):
        async with Steered(devices).serve(paths=paths):
            pytest.fail("it started")
    plugin = Steered(devices[:-1])
    async with plugin.serve(paths=paths):
        await offers(manager, 4096, 4096)
        plugin.lists.put_nowait(OSError("lost"))
        await offers(manager, 4096, 0)
        assert manager.connected(WIDGET)


async def test_a_wrong_call_is_refused_at_once(paths):
    class Nameless(DevicePlugin):
        pass

    class Empty(DevicePlugin):
        resource = WIDGET

    class Undomained(Steered):
        resource = "widget"

    for text, attempt in {
        "Nameless needs a resource name": serve(Nameless()),
        r"Empty needs a devices\(\) method": serve(Empty()),
        "'widget' is invalid: it needs a domain": serve(Undomained()),
        "is served twice": serve(Steered(), Steered()),
        "expected an instance": serve(Steered),
        "no plugin": serve(),
        "registration must be": serve(Steered(), paths=paths, registration="x"),
        "Linux allows 107": serve(Steered(), paths=KubeletPaths(paths.root / ("x" * 80))),
    }.items():
        with pytest.raises(UsageError, match=text):
            await attempt.__aenter__()


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: Device(""), "not empty"),
        (lambda: Device(1), "must be text"),
        (lambda: Device("a", healthy="Unhealthy"), "True or False"),
        (lambda: Device("a", numa_nodes=1), "list of int"),
        (lambda: Device("a", numa_nodes=[-1]), "negative NUMA node"),
        (lambda: Mount("relative"), "absolute path"),
        (lambda: DeviceNode("/dev/null", permissions="rxw"), "r, w and m"),
        (lambda: Allocation(env={"A": 1}), "text only"),
        (lambda: Allocation(env={"A=B": ""}), "no process can have"),
        (lambda: Allocation(device_nodes=["/dev/null"]), "list of DeviceNode"),
        (lambda: Allocation(cdi_devices="a.com/b=c"), "list of str"),
        (lambda: Allocation(cdi_devices=["b"]), "vendor/class=device"),
    ],
)
def test_a_bad_value_is_refused_where_it_is_made(make, text):
    with pytest.raises(KubeletKitError, match=text):
        make()


async def test_healthz_and_metrics_follow_the_kubelet(paths):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    async def get(page):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(writer):
            writer.write(f"GET {page} HTTP/1.1\r\n\r\n".encode())
            return (await reader.read()).decode()

    async with Steered().serve(paths=paths, status_address=f"127.0.0.1:{port}"):
        assert (await get("/healthz")).startswith("HTTP/1.1 503")
        async with DeviceManager(paths) as manager:
            await offers(manager, 2, 2)
            await admit(manager, pod())
            assert (await get("/healthz")).startswith("HTTP/1.1 200")
            metrics = await get("/metrics")
    assert f'device_plugin_devices{{health="healthy",resource="{WIDGET}"}} 2.0' in metrics
    assert f'device_plugin_calls_total{{method="Allocate",resource="{WIDGET}"}} 1.0' in metrics
