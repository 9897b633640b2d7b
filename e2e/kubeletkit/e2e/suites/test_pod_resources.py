"""The pod resources API, and the CPU and topology managers as seen through it.

PR-1 to PR-6 are the upstream cases. The PR-X cases are ours.
"""

import asyncio
import contextlib

from kubeletkit.core import KubeletKitError
from kubeletkit.e2e.harness import (
    Case,
    Node,
    container,
    eventually,
    needs,
    phase,
    pod,
    restarts,
    scenario,
    sidecar,
)
from kubeletkit.e2e.suites._pod_resources import (
    KUBEVIRT,
    NONE,
    RESERVED,
    SRIOV,
    STATIC,
    Api,
    Ask,
    Checker,
    refused,
)
from kubeletkit.internal.model import Json
from kubeletkit.internal.tasks import Tasks
from kubeletkit.podresources import AsyncClient, Event

CONFIGURABLE = [needs.sockets, needs.reconfigure]
ALLOCATABLE_GATE = "KubeletPodResourcesGetAllocatable"


async def two_real_cpus(node: Node) -> str | None:
    return None if node.capacity("cpu") >= 2 else "needs 2 CPUs"


async def list_steps(case: Case, checker: Checker) -> None:
    with case.step("L1: no workloads"):
        await checker.lists_the_nodes_pods()
        await checker.lists()

    with case.step("L2: pods that ask for nothing"):
        idle = Ask("pod-00"), Ask("pod-01")
        await checker.start(*idle)
        await checker.lists(*idle)
        await checker.delete(*idle)

    mixed = Ask("pod-00"), Ask("pod-01", 2, 1), Ask("pod-02", 2), Ask("pod-03", 1, 1)
    with case.step("L3: a mix of pods"):
        await checker.start(*mixed)
        await checker.lists(*mixed)
        await checker.delete(*mixed)

    with case.step("L4: a pod is added"):
        await checker.start(*mixed[:3])
        before = await checker.lists(*mixed[:3])
        await checker.start(mixed[3])
        assert before.items() <= (await checker.lists(*mixed)).items()
        await checker.delete(*mixed)

    with case.step("L5: a pod is deleted"):
        doomed = Ask("pod-01", 2, 1)
        others = Ask("pod-00", 1), Ask("pod-02"), Ask("pod-03", 1, 1)
        await checker.start(doomed, *others)
        before = await checker.lists(doomed, *others)
        await checker.delete(doomed)
        assert (await checker.lists(*others)).items() <= before.items()


@scenario("PR-1", "static policy, devices with topology", needs=[*CONFIGURABLE, needs.cpus(6)])
async def test_static_policy_with_devices(case: Case) -> None:
    checker = await Checker.set_up(case, STATIC, SRIOV)
    await list_steps(case, checker)
    await checker.allocatable_is(exclusive_cpus=True)


@scenario("PR-2", "policy none, devices with topology", needs=CONFIGURABLE)
async def test_no_policy_with_devices(case: Case) -> None:
    checker = await Checker.set_up(case, NONE, SRIOV)
    await checker.allocatable_is(exclusive_cpus=False)


@scenario("PR-3", "static policy, no devices", needs=[*CONFIGURABLE, needs.cpus(6)])
async def test_static_policy_without_devices(case: Case) -> None:
    checker = await Checker.set_up(case, STATIC)
    await list_steps(case, checker)
    await checker.allocatable_is(exclusive_cpus=True)


@scenario("PR-4", "policy none, no devices", needs=CONFIGURABLE)
async def test_no_policy_without_devices(case: Case) -> None:
    checker = await Checker.set_up(case, NONE)
    await checker.allocatable_is(exclusive_cpus=False)


@scenario(
    "PR-5",
    "GetAllocatableResources fails with its gate off",
    needs=[*CONFIGURABLE, needs.gate(ALLOCATABLE_GATE, on=None)],
)
async def test_allocatable_with_its_gate_off(case: Case) -> None:
    checker = await Checker.set_up(case, {"featureGates": {ALLOCATABLE_GATE: False}})
    await checker.lists_the_nodes_pods()
    await refused(checker.api.allocatable(), "Pod Resources API GetAllocatableResources disabled")


@scenario(
    "PR-6",
    "a device without topology and a CPU outlast a restart",
    needs=[*CONFIGURABLE, needs.restart, needs.cpus(2)],
)
async def test_devices_without_topology_over_a_restart(case: Case) -> None:
    checker = await Checker.set_up(case, STATIC, KUBEVIRT)
    await checker.allocatable_is(exclusive_cpus=True)
    holder = Ask("pod-01", 1, 1, container="cnt-01")
    await checker.start(holder)
    before = await checker.lists(holder)

    with case.step("restart the kubelet"):
        await case.node.restart()
        assert not case.node.object["spec"].get("unschedulable")
        assert await checker.lists(holder) == before
        await checker.allocatable_is(exclusive_cpus=True)


@scenario(
    "PR-X1",
    "one exclusive CPU is really exclusive, over a restart too",
    needs=[*CONFIGURABLE, needs.restart, needs.cgroups, needs.real_machine, two_real_cpus],
)
async def test_one_cpu_on_real_hardware(case: Case) -> None:
    checker = await Checker.set_up(case, STATIC, machine=None)
    online = await _allowed_cpus(case, await case.start(pod("shared")))
    shared, pinned = Ask("shared", container="main"), Ask("pinned", 1)

    async def runs_on(owner: str, cpus: frozenset[int]) -> None:
        async def look() -> None:
            assert await _allowed_cpus(case, owner) == cpus

        await eventually(look, f"{owner} to run on {sorted(cpus)}")

    with case.step("the CPU leaves the shared pool"):
        assert RESERVED in online
        await checker.start(pinned)
        before = await checker.lists(shared, pinned)
        own = before["pinned"].cpus
        assert await _allowed_cpus(case, "pinned") == own
        await runs_on("shared", online - own)

    with case.step("restart the kubelet"):
        await case.node.restart()
        assert await checker.lists(shared, pinned) == before
        assert await _allowed_cpus(case, await case.start(pod("later"))) == online - own
        assert await _allowed_cpus(case, "pinned") == own
        assert restarts(await case.get("pinned")) == 0

    with case.step("a pod that wants one CPU too many is rejected"):
        left = len(online) - 2
        greedy = await case.create(
            checker.manifest(Ask("greedy", left + 1), nodeName=case.node.name)
        )
        status = (await case.finished(greedy))["status"]
        assert status["reason"] == "UnexpectedAdmissionError"
        assert f"satisfy request: requested={left + 1}, available={left}" in status["message"]

    with case.step("the CPU comes back"):
        await checker.delete(pinned)
        await runs_on("shared", online)


async def _allowed_cpus(case: Case, owner: Json | str) -> frozenset[int]:
    line = await case.exec(owner, "grep", "Cpus_allowed:", "/proc/1/status")
    mask = int(line.partition(":")[2].replace(",", ""), 16)
    return frozenset(cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1)


@scenario(
    "PR-X2",
    "a changed CPU policy stops the node and leaves the checkpoint",
    needs=[*CONFIGURABLE, needs.kill, needs.cpus(2)],
)
async def test_a_changed_policy(case: Case) -> None:
    checkpoint = case.node.paths.root / "cpu_manager_state"
    await case.node.reconfigure(NONE)
    of_policy_none = checkpoint.read_bytes()
    await Checker.set_up(case, STATIC)

    try:
        await case.node.restart(while_stopped=lambda: checkpoint.write_bytes(of_policy_none))
    except KubeletKitError as error:
        # The kubelet's log escapes the quotes.
        last_words = str(error).replace("\\", "")
    else:
        raise AssertionError("the node started")
    assert 'configured policy "static" differs from state checkpoint policy "none"' in last_words
    assert "please drain this node and delete the CPU manager checkpoint file" in last_words
    assert checkpoint.read_bytes() == of_policy_none


@scenario(
    "PR-X3",
    "single-numa-node puts CPUs beside devices, or rejects the pod",
    needs=[*CONFIGURABLE, needs.simulated_machine],
)
async def test_single_numa_node(case: Case) -> None:
    config = {**STATIC, "topologyManagerPolicy": "single-numa-node"}
    checker = await Checker.set_up(case, config, SRIOV, machine="2x4x1")

    with case.step("three devices span both nodes"):
        wide = await case.finished(await case.create(checker.manifest(Ask("wide", 1, 3))))
        assert wide["status"]["reason"] == "TopologyAffinityError"

    with case.step("two pods of two devices get a node each"):
        pair = Ask("first", 1, 2), Ask("second", 1, 2)
        await checker.start(*pair)
        for held in (await checker.lists(*pair)).values():
            assert {SRIOV.devices[id] for id in held.devices} == {cpu // 4 for cpu in held.cpus}


@scenario(
    "PR-X4",
    "which pods and containers each call shows",
    needs=[
        needs.sockets,
        needs.feature("KubeletPodResourcesGet", in_api_server=False),
        needs.feature("KubeletPodResourcesListUseActivePods", in_api_server=False),
    ],
)
async def test_what_each_call_shows(case: Case) -> None:
    api = await Api.open(case)
    init = [container("init", stay=False), sidecar("sidecar")]
    await case.start(pod("running", container("app"), init=init))
    done = await case.create(pod("done", container("app", stay=False), restart="Never"))
    assert phase(await case.finished(done)) == "Succeeded"

    async def not_found(name: str) -> None:
        error = f"pod {name} in namespace {case.namespace} not found"
        await refused(api.get(case.namespace, name), error)

    async def look() -> None:
        new, old = await api.list(), await api.list_v1alpha1()
        assert {
            each.name: [member.name for member in each.containers]
            for each in new.pod_resources
            if each.namespace == case.namespace
        } == {"running": ["sidecar", "app"]}
        assert {
            each.name: [member.name for member in each.containers]
            for each in old.pod_resources
            if each.namespace == case.namespace
        } == {"running": ["app"], "done": ["app"]}
        assert (await api.get(case.namespace, "running")).name == "running"
        await not_found("absent")
        if await case.node.has("GetHidesFinishedPods"):
            await not_found("done")
        elif case.node.version != (1, 35):  # Some builds of that release have the change too.
            assert (await api.get(case.namespace, "done")).name == "done"

    await eventually(look, "each call to show its pods")


@scenario("PR-X5", "the rate limit refuses, and our client waits it out", needs=[needs.sockets])
async def test_the_rate_limit(case: Case) -> None:
    api = await Api.open(case)
    client = await case.enter(AsyncClient(case.node.paths, timeout=60))

    async def flood() -> None:
        replies = await asyncio.gather(*(api.list() for _ in range(50)), return_exceptions=True)
        assert {str(reply) for reply in replies if isinstance(reply, Exception)} == {
            "rpc error: code = ResourceExhausted desc = rejected by rate limit"
        }

    await eventually(flood, "a flood of calls to be refused")
    assert len(await asyncio.gather(*(client.list() for _ in range(50)))) == 50


@scenario(
    "PR-X6",
    "a watch sees an assignment and its release, and no restart",
    needs=[needs.sockets, needs.restart],
)
async def test_a_watch_over_a_restart(case: Case) -> None:
    checker = await Checker.set_up(case, offer=SRIOV)
    client = await case.enter(AsyncClient(case.node.paths))
    seen: list[Event] = []

    async def follow() -> None:
        async with contextlib.aclosing(client.watch(0.1)) as events:
            async for event in events:
                if event.namespace == case.namespace:
                    seen.append(event)

    async def has_seen(*expected: tuple[str, str]) -> None:
        async def look() -> None:
            assert len(seen) >= len(expected)

        await eventually(look, f"the events {expected}")
        assert tuple((event.type, event.pod) for event in seen) == expected

    (await case.enter(Tasks())).spawn(follow())
    first, second = Ask("first", devices=2), Ask("second", devices=1)
    await checker.start(first)
    await has_seen(("assigned", "first"))

    await case.node.restart()
    await checker.allocatable_is(exclusive_cpus=False)
    await checker.start(second)
    held = await checker.lists(first, second)
    await has_seen(("assigned", "first"), ("assigned", "second"))

    await checker.delete(first)
    await has_seen(("assigned", "first"), ("assigned", "second"), ("released", "first"))
    assert set(seen[0].ids) == set(seen[2].ids) == held["first"].devices
