"""The topology manager over the real CPU and device managers, with a plugin on real gRPC."""

import asyncio
import contextlib
import itertools
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kubeletkit.core import KubeletPaths, Rejection, UsageError
from kubeletkit.deviceplugin import Allocation, Device, DevicePlugin
from kubeletkit.deviceplugin.kubelet import DeviceManager
from kubeletkit.internal.model import all_containers, is_sidecar, uid
from kubeletkit.internal.model.hints import Hint
from kubeletkit.machine.config import ResourceConfig
from kubeletkit.machine.cpu_manager import CpuManager
from kubeletkit.machine.hardware import simulate
from kubeletkit.machine.topology_manager import TopologyManager, align

NIC = "example.com/nic"
NICS = {"n0": 0, "n1": 1, "n2": 1, "n3": 1}
MACHINE = simulate("2x3x2")
POLICIES = ["none", "best-effort", "restricted", "single-numa-node"]
REFUSED = "refused"


def hints(text):
    """`01` is NUMA nodes 0 and 1, and a star marks a preferred hint."""
    return [Hint(frozenset(map(int, w.rstrip("*"))), w.endswith("*")) for w in text.split()]


@pytest.mark.parametrize(
    ("offers", "best_effort", "restricted", "single"),
    [
        ([], {0, 1, 2}, {0, 1, 2}, None),
        ([None, "1* 01"], {1}, {1}, {1}),
        (["0* 1* 01", "1* 01"], {1}, {1}, {1}),
        (["2* 1*"], {1}, {1}, {1}),
        (["0*", "1*"], {0, 1, 2}, REFUSED, REFUSED),
        (["0* 01", "1* 01"], {0}, REFUSED, REFUSED),
        (["01* 012"], {0, 1}, {0, 1}, REFUSED),
        (["0* 01", "01*"], {0, 1}, REFUSED, REFUSED),
        (["", "1*"], {1}, REFUSED, REFUSED),
    ],
)
def test_each_policy_merges_hints_as_the_kubelet_does(offers, best_effort, restricted, single):
    def outcome(policy):
        try:
            return align(policy, [0, 1, 2], [o if o is None else hints(o) for o in offers])
        except Rejection:
            return REFUSED

    assert [outcome(policy) for policy in POLICIES[1:]] == [best_effort, restricted, single]


def test_many_resources_on_eight_numa_nodes_do_not_multiply():
    sets = [frozenset(s) for n in range(1, 9) for s in itertools.combinations(range(8), n)]
    offer = [Hint(nodes, len(nodes) == 1) for nodes in sets]
    assert align("restricted", range(8), [offer] * 5) == {0}


def test_more_than_eight_numa_nodes_are_refused():
    with pytest.raises(UsageError, match="more than 8 NUMA Nodes"):
        TopologyManager(simulate("9x1x1"), configured("restricted", "pod"), [])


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
        topology_manager_policy=policy,
        topology_manager_scope=scope,
    )


def pod(name, *asks):
    """Each ask is a role (init, sidecar or app), a number of CPUs and a number of devices."""
    spec = {"initContainers": [], "containers": []}
    for index, (role, cpus, nics) in enumerate(asks):
        limits = {"cpu": cpus or "100m", "memory": "1Mi"} | ({NIC: nics} if nics else {})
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
        self.devices = DeviceManager(self.paths, on_capacity=listed.set)
        await self.enter_async_context(self.devices)
        self.cpus = CpuManager(MACHINE, self.config, self.paths.root)
        self.topology = TopologyManager(MACHINE, self.config, [self.devices, self.cpus])
        for manager in (self.cpus, self.devices):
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


def _ask(*roles):
    return st.tuples(st.sampled_from(roles), st.integers(0, 4), st.integers(0, 2))


_ASKS = st.builds(
    lambda first, then: (*first, *then),
    st.lists(_ask("init", "sidecar"), max_size=2),
    st.lists(_ask("app"), min_size=1, max_size=2),
)
_STEPS = st.one_of(
    st.tuples(st.just("admit"), _ASKS),
    st.tuples(st.sampled_from(["remove", "restart", "remove while down"]), st.integers(0, 9)),
)


@settings(max_examples=30, suppress_health_check=list(HealthCheck))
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
                    live[uid(new)] = new, node.holds(new)
                    _check_pod(node, new, detail)
            elif step != "restart" and live:
                gone, _ = live.pop(list(live)[detail % len(live)])
                if step == "remove":
                    node.cpus.release(uid(gone))
                    node.devices.release(uid(gone))
            if step in ("restart", "remove while down"):
                await node.restart([each for each, _ in live.values()])
            await _check_node(node, live.values())


def _check_pod(node, pod, asks):
    holds = node.holds(pod)
    for (_, cpus, nics), held in zip(asks, holds.values(), strict=True):
        assert (len(held - NICS.keys()), len(held & NICS.keys())) == (cpus, nics)
        if node.config.topology_manager_policy == "single-numa-node":
            assert len(numa_nodes(held)) <= 1
    running = set()
    for container in all_containers(pod):
        assert running.isdisjoint(holds[container["name"]])
        if is_sidecar(container) or container in pod["spec"]["containers"]:
            running |= holds[container["name"]]


async def _check_node(node, live):
    owned = {0}  # reserved
    for each, at_admission in live:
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
