import asyncio
import itertools
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from kubeletkit.internal.cgroups.limits import Limits, container_limits, pod_limits
from kubeletkit.internal.store import Checkpoint
from kubeletkit.resize.kubelet import allocated_pods_routes

from .fakes import MI, Killed, Node, container, pod


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


def sized(cpu, memory="20Mi", **fields):
    return pod(container(cpu=cpu, memory=memory), **fields)


def status(node):
    current = node.pods["p"]
    return node.resizer.container_status(current, current["spec"]["containers"][0], True)


async def test_status_shows_the_allocation_first_and_the_actual_values_after_actuation(node):
    await node.add(sized("20m"))
    node.update(sized("25m", generation=2))
    assert node.conditions() == {"PodResizeInProgress": ""}
    assert status(node)["allocatedResources"]["cpu"] == "25m"
    assert status(node)["resources"]["limits"]["cpu"] == "20m"
    assert await node.sync()
    assert node.conditions() == {}
    assert status(node)["resources"]["limits"]["cpu"] == "25m"
    assert node.events == [("Normal", "ResizeStarted"), ("Normal", "ResizeCompleted")]


async def test_memory_goes_before_cpu_and_containers_shrink_inside_a_pod_that_has_room(node):
    await node.add(pod(container("a", "1", "20Mi"), container("b", "500m", "20Mi")))
    await node.resize(pod(container("a", "250m", "40Mi"), container("b", "750m", "10Mi")))
    assert node.writes == [
        (None, Limits(1536, 150_000, 50 * MI)),
        ("b", Limits(512, 50_000, 10 * MI)),
        ("a", Limits(1024, 100_000, 40 * MI)),
        ("a", Limits(256, 25_000, 40 * MI)),
        ("b", Limits(768, 75_000, 10 * MI)),
        (None, Limits(1024, 150_000, 50 * MI)),
        (None, Limits(1024, 100_000, 50 * MI)),
    ]


async def test_a_memory_request_alone_completes_without_a_write(node):
    await node.add(sized("20m", "20Mi/30Mi"))
    await node.resize(sized("20m", "25Mi/30Mi"))
    assert (node.writes, node.conditions()) == ([], {})
    assert status(node)["resources"]["requests"]["memory"] == "25Mi"


@pytest.mark.parametrize(("cpu", "memory", "restarts"), [("2", "1Mi", []), ("1", "2Mi", ["c1"])])
async def test_only_a_change_under_a_restart_policy_restarts(node, cpu, memory, restarts):
    await node.add(pod(container("c1", "1", "1Mi", restart_on=["memory"])))
    await node.resize(pod(container("c1", cpu, memory, restart_on=["memory"])))
    await node.sync()
    assert (node.restarts, node.conditions()) == (restarts, {})


async def test_a_pod_whose_container_is_down_still_gets_its_new_limits(node):
    await node.add(sized("20m"))
    node.running["p"].clear()
    await node.resize(sized("20m", "64Mi"))
    assert [(name, limits.memory) for name, limits in node.writes] == [
        (None, 64 * MI),
        ("c1", 64 * MI),
    ]


async def test_a_limit_below_usage_writes_nothing_until_usage_falls(node):
    await node.add(sized("20m"))
    node.usage = {None: 12 * MI, "c1": 10 * MI}
    assert not await node.resize(sized("25m", "10Mi"))
    assert (node.writes, node.conditions()) == ([], {"PodResizeInProgress": "Error"})
    assert node.message() == (
        "cannot decrease memory limits: [attempting to set pod memory limit (10485760) below "
        'current usage (12582912), attempting to set container "c1" memory limit (10485760) below '
        "current usage (10485760)]"
    )
    node.usage = {}
    assert await node.sync()
    assert node.conditions() == {}


async def test_a_deferred_resize_goes_through_when_room_appears(node):
    await node.add(sized("100m", name="other"))
    await node.add(sized("100m"))
    await node.resize(sized("2", generation=2))
    assert node.conditions() == {"PodResizePending": "Deferred"}
    assert node.message().endswith("resource: cpu, requested: 2000, used: 100, capacity: 2000")
    assert status(node)["allocatedResources"]["cpu"] == "100m"
    node.woken.clear()
    node.remove("other")
    assert (node.conditions(), node.woken) == ({"PodResizeInProgress": ""}, {"p"})


async def test_an_infeasible_resize_is_announced_once_and_cleared_by_going_back(node):
    await node.add(sized("1"))
    for _ in range(2):
        await node.resize(sized("3", generation=2))
    assert (
        node.message() == "Node didn't have enough capacity: cpu, requested: 3000, capacity: 2000"
    )
    assert node.events == [("Warning", "ResizeInfeasible")]
    await node.resize(sized("1", generation=3))
    assert (node.conditions(), node.writes) == ({}, [])


async def test_pinned_cpus_cannot_be_resized_but_memory_can(node):
    node.static_cpu_policy = True
    await node.add(sized("1"))
    await node.resize(sized("2", generation=2))
    assert node.conditions() == {"PodResizePending": "Infeasible"}
    await node.resize(sized("1", "30Mi", generation=3))
    assert node.cgroups["p"]["c1"].memory == 30 * MI


async def test_deferred_resizes_go_by_priority_then_class_then_age(tmp_path):
    node = Node(tmp_path, cpu="4400m")
    kinds = {"old": ("/", 0), "young": ("/", 0), "guaranteed": ("", 0), "urgent": ("/", 9)}
    for name, (no_limit, priority) in kinds.items():
        await node.add(sized("100m" + no_limit, name=name, priority=priority))
        await node.add(sized("1", name=f"blocks-{name}"))
    for name, (no_limit, priority) in kinds.items():
        node.update(sized("1100m" + no_limit, name=name, priority=priority, generation=2))
    order = []
    for name in kinds:
        node.woken.clear()
        node.remove(f"blocks-{name}")
        order += [uid for uid in node.woken if "PodResizeInProgress" in node.conditions(uid)]
    assert order == ["urgent", "guaranteed", "old", "young"]


async def test_a_restart_keeps_the_allocation_of_a_deferred_pod(node):
    await node.add(sized("1", name="other"))
    await node.add(sized("100m"))
    await node.resize(sized("1500m", generation=2))
    node.restart()
    assert status(node)["allocatedResources"]["cpu"] == "100m"
    assert node.conditions() == {"PodResizePending": "Deferred"}


def three(a, b, c, generation):
    sidecar = container("s", *c, restart_on=["memory"], restartPolicy="Always")
    return pod(
        container("a", *a), container("b", *b), initContainers=[sidecar], generation=generation
    )


@pytest.mark.parametrize("reverted", [False, True], ids=["kept", "reverted meanwhile"])
async def test_a_kill_at_any_step_loses_nothing_and_restarts_only_what_must(tmp_path, reverted):
    before = ("1", "20Mi"), ("100m", "20Mi"), ("100m", "20Mi")
    after = ("100m", "40Mi"), ("200m", "10Mi"), ("200m", "30Mi")
    for last_step in itertools.count():
        node = Node(tmp_path / str(last_step))
        await node.add(three(*before, generation=1))
        steps = itertools.count()

        def kill(steps=steps, last_step=last_step):
            if next(steps) == last_step:
                raise Killed

        node.after_step = kill
        try:
            await node.resize(three(*after, generation=2))
            break
        except Killed:
            pass
        final = node.pods["p"] = three(*(before if reverted else after), generation=2 + reverted)
        node.restart()
        assert await node.sync()
        containers = final["spec"]["containers"] + final["spec"]["initContainers"]
        expected = {c["name"]: container_limits(final, c) for c in containers}
        assert node.cgroups["p"] == expected | {None: pod_limits(final)}
        assert node.conditions() == {}
        assert node.restarts in ([[], ["s"], ["s", "s"]] if reverted else [["s"]])
    assert last_step > 8


async def test_a_resize_that_arrives_during_another_is_not_lost(node):
    await node.add(sized("20m"))
    node.after_step = lambda: node.writes and node.update(sized("40m", generation=3))
    await node.resize(sized("30m", generation=2))
    assert node.resizer.conditions("p")[0]["observedGeneration"] == 3
    await node.sync()
    assert (node.conditions(), node.cgroups["p"]["c1"].cpu_quota) == ({}, 4000)


async def test_a_failed_write_is_not_blamed_on_the_resize_that_overtook_it(node):
    def overtake_and_fail():
        if node.writes:
            node.after_step = lambda: None
            node.update(sized("40m", generation=3))
            raise OSError(16, "Device or resource busy")

    await node.add(sized("20m"))
    node.after_step = overtake_and_fail
    assert not await node.resize(sized("30m", generation=2))
    assert node.conditions() == {"PodResizeInProgress": ""}
    assert await node.sync()
    assert (node.conditions(), node.cgroups["p"]["c1"].cpu_quota) == ({}, 4000)


async def test_a_container_starts_within_a_pod_that_could_not_grow_and_catches_up_later(node):
    def two(cpu, memory, **fields):
        restarting = container("a", cpu, "20Mi", restart_on=["cpu"])
        return pod(restarting, container("b", "100m", memory), **fields)

    await node.add(two("100m", "20Mi"))
    node.usage = {"b": 15 * MI}
    assert not await node.resize(two("1", "10Mi", generation=2))
    assert node.cgroups["p"]["a"].cpu_quota == node.cgroups["p"][None].cpu_quota == 20_000
    node.usage = {}
    assert await node.sync()
    assert node.cgroups["p"]["a"].cpu_quota == 100_000
    assert (node.conditions(), node.restarts) == ({}, ["a"])


async def test_a_full_disk_defers_the_resize(node, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    await node.add(sized("20m"))
    with monkeypatch.context() as patched:
        patched.setattr(Checkpoint, "save", full)
        await node.resize(sized("30m", generation=2))
        assert (node.conditions(), node.writes) == ({"PodResizePending": "Deferred"}, [])
        assert "No space left" in node.message()
    node.resizer.retry_deferred()
    await node.sync()
    assert (node.conditions(), node.cgroups["p"]["c1"].cpu_quota) == ({}, 3000)


async def test_a_record_that_cannot_be_deleted_still_frees_its_room(node, monkeypatch, caplog):
    def read_only(*_, **__):
        raise OSError(30, "Read-only file system")

    await node.add(sized("20m"))
    await node.add(sized("1500m", name="other"))
    await node.resize(sized("1", generation=2))
    assert node.conditions() == {"PodResizePending": "Deferred"}
    with monkeypatch.context() as patched:
        patched.setattr(Path, "unlink", read_only)
        node.remove("other")
    await node.sync()
    assert (node.conditions(), node.cgroups["p"]["c1"].cpu_quota) == ({}, 100_000)
    assert "Read-only file system" in caplog.text

    node.restart()
    node.resizer.retain(["p"])
    assert [path.name for path in (node.root / "allocated_pods").iterdir()] == ["p.json"]


async def test_a_damaged_record_is_set_aside_and_costs_no_other_pod_its_own(node):
    await node.add(sized("20m"))
    await node.add(sized("20m", name="other"))
    await node.resize(sized("3", generation=2))
    (node.root / "allocated_pods/other.json").write_text("{")
    node.restart()
    assert status(node)["allocatedResources"]["cpu"] == "20m"
    assert (node.root / "allocated_pods/other.json.corrupt-1").read_text() == "{"


async def test_retain_removes_the_records_of_pods_that_went_while_the_node_was_down(node):
    await node.add(sized("20m"))
    await node.add(sized("20m", name="other"))
    node.resizer.retain(["p"])
    assert [path.name for path in node.root.glob("*/*")] == ["p.json"]


async def test_the_endpoint_serves_allocated_values_with_no_status(node):
    await node.add(sized("100m", status={"phase": "Running"}))
    await node.resize(sized("3", generation=2, status={"phase": "Running"}))
    app = web.Application()
    app.add_routes(allocated_pods_routes(node.resizer.allocated_pods))
    async with TestClient(TestServer(app)) as client:
        listed = await (await client.get("/allocatedPods")).json()
        assert [(p["spec"], p["status"]) for p in listed["items"]] == [(sized("100m")["spec"], {})]
        expected = {"default/p": 200, "default/p/p": 200, "default/p/x": 404, "x/p": 404, "/p": 400}
        replies = await asyncio.gather(*(client.get(f"/allocatedPods/{p}") for p in expected))
        assert [reply.status for reply in replies] == list(expected.values())
        assert await replies[2].text() == "pod not found"
        assert (await client.post("/allocatedPods")).status == 405
