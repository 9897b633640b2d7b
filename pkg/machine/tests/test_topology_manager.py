"""The topology manager over the real CPU, memory and device managers, and a plugin on gRPC."""

import asyncio
import contextlib
import itertools
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kubeletkit.core import KubeletPaths, Quantity, Rejection, UsageError
from kubeletkit.deviceplugin import Allocation, Device, DevicePlugin
from kubeletkit.deviceplugin.kubelet import DeviceManager
from kubeletkit.internal.model import all_containers, is_sidecar, uid
from kubeletkit.machine.config import ResourceConfig
from kubeletkit.machine.cpu_manager import CpuManager
from kubeletkit.machine.hardware import NumaNode, assemble, simulate
from kubeletkit.machine.memory_manager import MemoryManager
from kubeletkit.machine.topology_manager import TopologyManager

NIC = "example.com/nic"
NICS = {"n0": 0, "n1": 1, "n2": 1, "n3": 1}
MI, PAGES = 2**20, "hugepages-2Mi"
MACHINE = assemble(
    [NumaNode(28 * MI, {2 * MI: 3}, (10, 21)), NumaNode(28 * MI, {2 * MI: 4}, (21, 10))],
    sockets=2,
    cores=3,
    threads=2,
)
POOLS = {(0, "memory"): 20 * MI, (0, PAGES): 6 * MI, (1, "memory"): 20 * MI, (1, PAGES): 8 * MI}
POLICIES = ["none", "best-effort", "restricted", "single-numa-node"]


def test_more_than_eight_numa_nodes_are_refused():
    with pytest.raises(UsageError, match="more than 8 NUMA Nodes"):
        TopologyManager(simulate("9x1x1"), configured("restricted", "pod"), [])


def test_an_option_allows_more_numa_nodes_up_to_a_limit_of_our_own():
    config = replace(configured("restricted", "pod"), max_allowable_numa_nodes=64)
    TopologyManager(simulate("16x1x1"), config, [])
    with pytest.raises(UsageError, match="up to 16, and this machine has 17"):
        TopologyManager(simulate("17x1x1"), config, [])


class Devices(DeviceManager):
    async def assign(self, pod, container, hint, *, running):
        await self.allocate(pod, container, hint.numa, running=running)


class Nics(DevicePlugin):
    resource = NIC

    async def devices(self):
        yield [Device(nic, numa_nodes=[node]) for nic, node in NICS.items()]

    async def allocate(self, devices):
        return Allocation()


def configured(policy, scope):
    return ResourceConfig(
        cpu_manager_policy="static",
        reserved_system_cpus=frozenset({0}),
        memory_manager_policy="Static",
        eviction_memory=Quantity("2Mi"),
        reserved_memory={(0, "memory"): Quantity("2Mi")},
        topology_manager_policy=policy,
        topology_manager_scope=scope,
    )


def pod(name, *asks):
    """Each ask is a role (init, sidecar or app), CPUs, devices, and perhaps MiB and pages."""
    spec = {"initContainers": [], "containers": []}
    for index, (role, cpus, nics, *memory) in enumerate(asks):
        mebibytes, pages = memory or (1, 0)
        limits = {"cpu": cpus or "100m", "memory": mebibytes * MI}
        limits |= {key: n for key, n in {NIC: nics, PAGES: pages * 2 * MI}.items() if n}
        container = {"name": f"{role}{index}", "resources": {"limits": limits}}
        if role == "sidecar":
            container["restartPolicy"] = "Always"
        spec["containers" if role == "app" else "initContainers"].append(container)
    return {"metadata": {"uid": name}, "spec": spec}


class Node(contextlib.AsyncExitStack):
    def __init__(self, root, policy, scope="container"):
        super().__init__()
        self.paths = KubeletPaths(root)
        self.config = configured(policy, scope)

    async def restart(self, survivors=()):
        """Pods are admitted again before the plugin is back, as on a real node."""
        await self.aclose()
        listed = asyncio.Event()
        self.devices = Devices(self.paths, on_capacity=listed.set)
        await self.enter_async_context(self.devices)
        self.cpus = CpuManager(MACHINE, self.config, self.paths.root)
        self.memory = MemoryManager(MACHINE, self.config, self.paths.root)
        self.managers = [self.devices, self.cpus, self.memory]
        self.topology = TopologyManager(MACHINE, self.config, self.managers)
        for manager in self.managers:
            manager.retain({uid(each) for each in survivors})
        for each in survivors:
            await self.topology.admit(each, [c["name"] for c in all_containers(each)])
        await self.enter_async_context(Nics().serve(paths=self.paths))
        while len(self.devices.allocatable()) < len(NICS):
            await listed.wait()
            listed.clear()

    def holds(self, pod):
        """By container name: CPU numbers and device IDs, in one set."""
        return {
            name: self.cpus.exclusive(uid(pod), name)
            | {device.id for device in self.devices.assigned(uid(pod), name)}
            for name in (container["name"] for container in all_containers(pod))
        }

    def blocks(self, pod):
        return {c["name"]: self.memory.blocks(uid(pod), c["name"]) for c in all_containers(pod)}


def numa_nodes(held):
    return {NICS[each] if each in NICS else MACHINE.places[each].numa_node for each in held}


@pytest.mark.parametrize(
    ("policy", "scope", "expected"),
    [
        ("none", "pod", [{0}, {0, 1}]),
        ("best-effort", "container", [{0}, {1}]),
        ("single-numa-node", "container", [{0}, {1}]),
        ("single-numa-node", "pod", [{1}, {1}]),
    ],
)
async def test_cpus_follow_devices_within_the_scope(short_tmp, policy, scope, expected):
    wanted = pod("a", ("app", 1, 0), ("app", 2, 2))
    async with Node(short_tmp, policy, scope) as node:
        await node.restart()
        await node.topology.admit(wanted)
        assert [numa_nodes(held) for held in node.holds(wanted).values()] == expected


async def test_a_pod_that_cannot_be_aligned_is_rejected_and_holds_nothing(short_tmp):
    wide = pod("a", ("app", 1, 1), ("app", 7, 0))
    async with Node(short_tmp, "single-numa-node") as node:
        await node.restart()
        with pytest.raises(Rejection, match="cannot be allocated with Topology locality") as caught:
            await node.topology.admit(wide)
        assert caught.value.reason == "TopologyAffinityError"
        assert not any(node.holds(wide).values())
        assert not any(node.blocks(wide).values())


def _ask(*roles):
    mebibytes, pages = st.sampled_from([1, 2, 5, 9, 21]), st.sampled_from([0, 0, 1, 2, 5])
    return st.tuples(st.sampled_from(roles), st.integers(0, 4), st.integers(0, 2), mebibytes, pages)


_ASKS = st.builds(
    lambda first, then: (*first, *then),
    st.lists(_ask("init", "sidecar"), max_size=2),
    st.lists(_ask("app"), min_size=1, max_size=2),
)
_STEPS = st.one_of(
    st.tuples(st.just("admit"), _ASKS),
    st.tuples(
        st.sampled_from(["start", "remove", "restart", "remove while down"]), st.integers(0, 9)
    ),
)


@settings(max_examples=50, suppress_health_check=list(HealthCheck))
@given(
    policy=st.sampled_from(POLICIES),
    scope=st.sampled_from(["container", "pod"]),
    steps=st.lists(_STEPS, min_size=8, max_size=25),
)
def test_nothing_is_ever_owned_twice_or_leaked(short_tmp, policy, scope, steps):
    with tempfile.TemporaryDirectory(dir=short_tmp) as root:
        asyncio.run(_play(Node(Path(root), policy, scope), steps))


async def _play(node, steps):
    live = {}  # by UID: the pod, and what it held when it was admitted
    async with node:
        await node.restart()
        for number, (step, detail) in enumerate(steps):
            if step == "admit":
                new = pod(f"p{number}", *detail)
                with contextlib.suppress(Rejection):
                    await node.topology.admit(new)
                    live[uid(new)] = new, node.holds(new), node.blocks(new)
                    _check_pod(node, new, detail)
            elif step == "start" and live:
                started, held, blocks = live[list(live)[detail % len(live)]]
                node.memory.starting(started, started["spec"]["containers"][0]["name"])
                blocks = {name: () if "init" in name else own for name, own in blocks.items()}
                live[uid(started)] = started, held, blocks
            elif step != "restart" and live:
                gone, *_ = live.pop(list(live)[detail % len(live)])
                if step == "remove":
                    for manager in node.managers:
                        manager.release(uid(gone))
            if step in ("restart", "remove while down"):
                await node.restart([each for each, *_ in live.values()])
            await _check_node(node, live.values())
            _check_memory(node, live.values())


def _check_pod(node, pod, asks):
    holds = node.holds(pod)
    for (_, cpus, nics, *_), held in zip(asks, holds.values(), strict=True):
        assert (len(held - NICS.keys()), len(held & NICS.keys())) == (cpus, nics)
        if node.config.topology_manager_policy == "single-numa-node":
            assert len(numa_nodes(held)) <= 1
    for (role, *_, mebibytes, pages), (name, blocks) in zip(
        asks, node.blocks(pod).items(), strict=True
    ):
        (nodes,) = {block.numa_nodes for block in blocks}
        if node.config.topology_manager_policy == "single-numa-node":
            assert len(nodes | numa_nodes(holds[name])) == 1
        if role != "init":
            sizes = Counter({block.type: block.size for block in blocks})
            assert sizes == Counter({"memory": mebibytes * MI, PAGES: pages * 2 * MI})
    running = set()
    for container in all_containers(pod):
        assert running.isdisjoint(holds[container["name"]])
        if is_sidecar(container) or container in pod["spec"]["containers"]:
            running |= holds[container["name"]]


async def _check_node(node, live):
    owned = {0}  # reserved
    for each, at_admission, _ in live:
        assert node.holds(each) == at_admission
        own = set().union(*at_admission.values())
        assert owned.isdisjoint(own)
        owned |= own
    # Nothing has leaked if one more container can take all the rest.
    cpus, nics = MACHINE.cpus - owned, NICS.keys() - owned
    rest = pod("rest", ("app", len(cpus), len(nics)))
    await TopologyManager(MACHINE, configured("none", "pod"), [node.devices, node.cpus]).admit(rest)
    assert node.holds(rest) == {"app0": cpus | nics}
    node.cpus.release("rest")
    node.devices.release("rest")
    assert node.cpus.cpuset("any", "shared") == cpus | {0}


def _check_memory(node, live):
    owned = Counter()
    for each, _, expected in live:
        assert node.blocks(each) == expected
        for block in itertools.chain(*expected.values()):
            owned[block.numa_nodes, block.type] += block.size
    groups = {nodes for nodes, _ in owned}
    assert all(a.isdisjoint(b) for a, b in itertools.combinations(groups, 2))
    groups |= {frozenset({n}) for n in MACHINE.numa_nodes if not any(n in g for g in groups)}
    # Nothing is owned twice or leaked if one more container can take just what is left.
    for nodes in groups:
        memory, huge = (
            sum(POOLS[n, t] for n in nodes) - owned[nodes, t] for t in ("memory", PAGES)
        )
        assert min(memory, huge) >= 0
        mebibytes, pages = memory // MI, huge // (2 * MI)
        assert not _offered(node, nodes, mebibytes + 1, 0)
        assert not _offered(node, nodes, 1, pages + 1)
        assert _offered(node, nodes, mebibytes, pages) or not memory


def _offered(node, nodes, mebibytes, pages):
    rest = pod("rest", ("app", 0, 0, mebibytes, pages))
    return any(hint.numa == nodes for hint in node.memory.pod_hints(rest).get("memory") or ())
