"""RS: in-place resize of containers, sidecars and whole pods, checked down to the cgroup files."""

import re
from decimal import Decimal
from functools import partial

from kubeletkit.e2e.harness import (
    Case,
    condition,
    container_status,
    eventually,
    needs,
    scenario,
    scenarios,
    together,
)
from kubeletkit.e2e.harness.pods import amounts
from kubeletkit.e2e.harness.waiting import Hopeless, Watched
from kubeletkit.e2e.suites._resize_cases import (
    DUMMY,
    LOWERING,
    POD,
    REFUSALS,
    RESIZES,
    Layout,
    Refusal,
    Resize,
    Size,
    lowers_memory,
)
from kubeletkit.e2e.suites._resize_checks import (
    IN_PROGRESS,
    NAME,
    PENDING,
    Subject,
    check_spec,
    check_status,
    manifest,
)
from kubeletkit.e2e.suites._resize_pod_level_cases import POD_RESIZES
from kubeletkit.e2e.suites._resize_policy_cases import (
    LIMIT_RANGE,
    QUOTA,
    START,
    UNDER_LIMIT_RANGE,
    UNDER_QUOTA,
    Attempt,
)
from kubeletkit.internal.model import Json

one = partial(scenario, needs=[needs.resize], security="restricted")
table = partial(scenarios, needs=[needs.resize], security="restricted")

POD_LEVEL = [needs.feature("InPlacePodLevelResourcesVerticalScaling")]
# These cases run alone: side by side, each could get one of its two pods onto a small node.
TWO_LARGE_PODS = [needs.resize, needs.room(cpu="700m", memory="700Mi")]
FILLS_THE_NODE = [needs.resize, needs.whole_node, needs.room(cpu="480m", memory="480Mi")]


# These two come first, as they are the slowest: a kubelet takes a while to measure a new pod.
@one(
    "RS-U1",
    "a memory limit below usage fails",
    needs=[needs.resize, needs.feature(LOWERING)],
    parallel=True,
)
async def test_memory_limit_below_usage(case: Case) -> None:
    await _lower_below_usage(case, "c1")


@one("RS-P69", "a pod-level memory limit below usage fails", needs=POD_LEVEL, parallel=True)
async def test_pod_level_memory_limit_below_usage(case: Case) -> None:
    await _lower_below_usage(case, POD)


async def _lower_below_usage(case: Case, holder: str) -> None:
    start, lower, too_low = (
        {"c1": Size()} | {holder: Size(memory=size)} for size in ("20Mi", "15Mi", "10Ki")
    )
    subject = await Subject.start(case, start)
    await subject.resize(lower)
    if case.cgroup(await case.get(NAME)) is None:
        return  # Without a cgroup there is no usage to be below.

    with case.step("resize to 10Ki"):
        await subject.ask(too_low)

        def failed(now: Json) -> object:
            # Its conditions alone would not do: a kubelet may set them a moment late.
            status = now["status"] if holder == POD else container_status(now)
            if status["resources"]["limits"]["memory"] == "10Ki":
                raise Hopeless("it reports that limit as applied")
            progress = condition(now, IN_PROGRESS) or {}
            below = re.search(r"memory limit \(\d+\) below current usage", progress["message"])
            return below and progress["reason"] == "Error" and not condition(now, PENDING)

        await case.until(NAME, failed, "refused a limit below its usage")

    with case.step("allocated, but not actuated"):
        now = await case.get(NAME)
        assert condition(now, IN_PROGRESS)
        check_status(now, allocated=too_low, actual=lower)
        subject.check_cgroups(now, lower)
        subject.check_restarts(now)

    await subject.resize(start)


@table(RESIZES, parallel=True)
async def test_resize_and_roll_back(case: Case, row: Resize) -> None:
    await _there_and_back(case, row)


async def _there_and_back(case: Case, row: Resize) -> None:
    if any(DUMMY in size.other for size in row.before.values()):
        await case.enter(case.node.advertising(DUMMY, 123))
    server, _ = await case.node.features()
    first, second = row.before, row.after
    if LOWERING not in server and lowers_memory(first, second):
        first, second = second, first
    subject = await Subject.start(case, first)
    on_v1 = (root := case.node.target.cgroup) and root.version == 1
    with case.step("resize", known_fault=row.fault_on_cgroup_v1 if on_v1 else None):
        await subject.resize(second, row.restarted)
    if row.rolls_back and LOWERING not in server and lowers_memory(second, first):
        case.note("lowering the memory limit is refused, as it must be before 1.34")
        error = "memory limits cannot be decreased unless resizePolicy is RestartContainer"
        await subject.is_refused(first, 422, error)
        await subject.verify()
    elif row.rolls_back:
        await subject.resize(first, row.restarted)


@one("RS-R1", "read and replace the subresource", parallel=True)
async def test_read_and_replace(case: Case) -> None:
    subject = await Subject.start(case, {"c1": Size("20m/-", "20Mi/-")})
    subject.layout = {"c1": Size("25m/-", "25Mi/-")}
    path = case.url("pods", NAME, "resize")

    def grow(current: Json) -> None:
        assert current["metadata"]["generation"] == 1
        current["spec"]["containers"][0]["resources"]["requests"] = {"cpu": "25m", "memory": "25Mi"}

    async def same_as_the_pod() -> None:
        assert await case.client.get(path) == await case.get(NAME)

    with case.step("replace"):
        reply = await case.client.update(path, grow)
        assert reply["metadata"]["generation"] == 2
        check_spec(reply, subject.layout)
        await subject.completes(reply)
        await eventually(same_as_the_pod, "the subresource to equal the pod")


@table(REFUSALS, parallel=True)
async def test_refused_patch(case: Case, row: Refusal) -> None:
    subject = await Subject.start(case, row.before)
    await subject.is_refused(row.after, 422, row.error)
    with case.step("nothing has changed"):
        await subject.verify()


@one(
    "RS-I1",
    "a running init container",
    needs=[needs.feature("InPlacePodVerticalScalingInitContainers")],
    parallel=True,
)
async def test_init_container(case: Case) -> None:
    before = {"c1-init": Size("20m", "20Mi", kind="init"), "c1": Size("20m", "20Mi")}
    subject = await Subject.start(case, before)
    await subject.resize(before | {"c1-init": Size("25m", "25Mi", kind="init")})
    await subject.resize(before)


@table(POD_RESIZES, needs=POD_LEVEL, parallel=True)
async def test_pod_level_resources(case: Case, row: Resize) -> None:
    await _there_and_back(case, row)


# Quotas and limit ranges


@table(UNDER_QUOTA, needs=TWO_LARGE_PODS)
async def test_quota(case: Case, row: Attempt) -> None:
    await case.apply(QUOTA)
    quotas = await case.watch("resourcequotas")
    await _counts(quotas)  # Until then, every pod is refused.
    subject = await _start_two(case)
    await _counts(quotas, START, START)
    await _attempt(subject, row)
    with case.step("the quota counts the outcome"):
        await _counts(quotas, START, subject.layout)


@table(UNDER_LIMIT_RANGE, needs=TWO_LARGE_PODS)
async def test_limit_range(case: Case, row: Attempt) -> None:
    await case.apply(LIMIT_RANGE)
    await _attempt(await _start_two(case), row)


async def _start_two(case: Case) -> Subject:
    subject, _ = await together(*(Subject.start(case, START, name=n) for n in (NAME, "other")))
    return subject


async def _attempt(subject: Subject, row: Attempt) -> None:
    if row.errors:
        await subject.is_refused(row.after, 403, *row.errors)
        await subject.verify()
    else:
        await subject.resize(row.after)


async def _counts(quotas: Watched, *pods: Layout) -> None:
    each = [amounts({"cpu": pod["c1"].cpu, "memory": pod["c1"].memory}) for pod in pods]
    total = {resource: sum(pod[resource] for pod in each) for resource in ("cpu", "memory")}
    await quotas.until(
        lambda all: [amounts(quota["status"]["used"]) for quota in all.values()] == [total],
        f"the quota to count {len(pods)} pods",
    )


# A full node. `cpu` and `memory` are what is free on it at the start.


def _cpu(cores: Decimal, memory: str = "") -> Layout:
    return {"c1": Size(f"{int(cores * 1000)}m", memory)}


def _requests(cores: Decimal, memory: Decimal) -> Layout:
    return {"c1": Size(f"{int(cores * 1000)}m/-", f"{int(memory)}/-")}


async def _unschedulable(case: Case, name: str, layout: Layout) -> Subject:
    subject = await Subject.create(case, layout, name=name)
    await case.until(
        name,
        lambda now: (condition(now, "PodScheduled") or {})["reason"] == "Unschedulable",
        "unschedulable",
    )
    return subject


@one("RS-S1", "the scheduler follows resizes", needs=FILLS_THE_NODE)
async def test_scheduler(case: Case) -> None:
    cpu = await case.node.free("cpu")

    with case.step("a waiting pod shrinks to fit"):
        p1 = await Subject.start(case, _cpu(cpu / 2), name="p1")
        p2 = await _unschedulable(case, "p2", _cpu(cpu))
        await p2.resize(_cpu(cpu / 4))
        assert p2.generation == 2

    with case.step("a running pod makes room for a waiting one"):
        p3 = await _unschedulable(case, "p3", _cpu(await case.node.free("cpu") + cpu / 8))
        await p1.resize(_cpu(cpu / 6))
        await p3.verify()

    with case.step("it grows again when the others go"):
        await p1.is_put_off(_cpu(cpu / 2))
        await case.delete("p2", "p3")
        await p1.verify()

    too_much = _cpu(2 * case.node.allocatable("cpu"))
    server, _ = await case.node.features()
    if "ResizeChecksNodeSize" in server:
        await p1.is_refused(too_much, 403, "node didn't have enough allocatable resources")
    else:
        await p1.is_put_off(too_much, "Infeasible")
        assert p1.generation == 4


@one("RS-D1", "a deferred resize completes when another pod shrinks", needs=FILLS_THE_NODE)
async def test_deferred_until_a_shrink(case: Case) -> None:
    cpu = await case.node.free("cpu")
    p1 = await Subject.start(case, _cpu(cpu / 2), name="p1")
    await Subject.start(case, _cpu(cpu / 4), name="p2")
    left = await case.node.free("cpu")
    p3 = await Subject.start(case, _cpu(left / 4), name="p3")

    await p3.is_put_off(_cpu(left + cpu / 8))
    await p1.resize(_cpu(cpu / 6))
    with case.step("p3 completes"):
        await p3.verify()


@one(
    "RS-D2",
    "deferred resizes go by priority, then QoS class, then age",
    needs=[*FILLS_THE_NODE, needs.kubelet("1.34")],
)
async def test_order_of_deferred_resizes(case: Case) -> None:
    cpu = await case.node.free("cpu")
    little, most = cpu / 16, 2 * cpu / 3
    urgent = await _priority_class(case, 1000)
    p1 = await Subject.start(case, _cpu(most), name="p1")
    p2, p3, p4, p5 = await together(
        Subject.start(case, _cpu(little), name="p2", priorityClassName=urgent),
        Subject.start(case, _cpu(little, "100Mi"), name="p3"),
        Subject.start(case, _cpu(little), name="p4"),
        Subject.start(case, _cpu(little), name="p5"),
    )

    for each in (p4, p3, p2, p5):
        await each.is_put_off(_cpu(most, each.layout["c1"].memory))

    queue = [p1, p2, p3, p4, p5]
    while len(queue) > 1:
        leaving, *queue = queue
        with case.step(f"delete {leaving.name}: {queue[0].name} alone completes"):
            await case.delete(leaving.name)
            await queue[0].verify()
            await together(*(each.is_pending() for each in queue[1:]))


async def _priority_class(case: Case, value: int) -> str:
    name = case.namespace
    head = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}
    await case.apply(head | {"metadata": {"name": name}, "value": value})
    trial = case.placed(manifest({"c1": Size()}, priorityClassName=name))
    await eventually(
        lambda: case.client.create(case.url("pods"), trial, dryRun="All"),
        "admission to know the priority class",
    )
    return name


@one("RS-D3", "each deferred resize makes room for the next", needs=FILLS_THE_NODE)
async def test_chain_of_deferred_resizes(case: Case) -> None:
    cpu, memory = await case.node.free("cpu"), await case.node.free("memory")
    start = _requests(cpu / 4, memory / 5)
    _, p2, p3, p4 = await together(*(Subject.start(case, start, name=f"p{n}") for n in "1234"))

    await p2.is_put_off(_requests(cpu / 3, memory / 24))
    await p3.is_put_off(_requests(cpu / 24, 2 * memory / 3))
    await p4.is_put_off(_requests(5 * cpu / 8, memory / 5))

    with case.step("delete p1: all three complete"):
        await case.delete("p1")
        await together(p2.verify(), p3.verify(), p4.verify())
