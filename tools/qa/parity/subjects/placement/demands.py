"""Random pods, sized to a machine so that they straddle its cores, caches and NUMA nodes."""

from collections import Counter
from random import Random
from typing import TypeAlias

from kubeletkit.core import Quantity
from kubeletkit.machine.hardware import Machine
from tools.qa.parity.subjects.placement.setups import Setup

Demands: TypeAlias = dict[str, dict[str, str]]
"""Each container's amounts, in order. Names start with `init`, `sidecar` or `app`."""

# A kubelet tries every combination of one hint for each resource, which on eight NUMA nodes takes
# it many seconds for three resources, and hours for four.
_MOST_COMBINATIONS = 1_100_000
_PAGES = {1 << 21: "hugepages-2Mi", 1 << 30: "hugepages-1Gi"}


def device_counts(machine: Machine) -> Counter[str]:
    return Counter(g.resource for g in machine.devices if g.resource for _ in g.members)


def draw_demands(random: Random, setup: Setup) -> Demands:
    early = random.choice([0, 0, 0, 1, 1, 2, 3])
    kinds = random.choices(["init", "sidecar"], k=early) + ["app"] * random.choice([1, 1, 1, 2, 3])
    guaranteed = random.random() < 0.9
    resources = _draw_resources(random, setup, guaranteed)
    reusable = Counter[str]()
    demands = {}
    for number, kind in enumerate(kinds):
        # The more containers, the smaller most of them are.
        small = random.random() > 1.5 / len(kinds)
        amounts = {
            "cpu": _cpu(random, setup, small) if "cpu" in resources else "250m",
            "memory": _memory(random, setup.machine, small),
        }
        if not guaranteed:
            amounts["cpu"] += "/-"
        for resource in (r for r in resources if r != "cpu" and random.random() < 0.8):
            if resource in _PAGES.values():
                amounts[resource] = _pages(random, setup.machine, resource, small)
                continue
            # Of an init container's devices a kubelet reuses any, so all of them are asked for.
            count = max(_devices(random, setup.machine, resource, small), reusable[resource])
            reusable[resource] = count if kind == "init" else 0
            amounts[resource] = str(count)
        demands[f"{kind}{number}"] = amounts
    return demands


def _draw_resources(random: Random, setup: Setup, guaranteed: bool) -> list[str]:
    """What a pod asks for beside memory. `cpu` stands for whole CPUs."""
    machine, policy = setup.machine, setup.topology_policy
    pages = [_PAGES[size] for size in sorted(machine.hugepages)]
    devices = sorted(device_counts(machine))
    # If two sizes of pages or two kinds of devices run out, a kubelet names either. So a pod has
    # two only where such a shortage is noticed before that point.
    pins_memory = setup.pins_memory and guaranteed
    pages = random.sample(pages, len(pages))[: 2 if pins_memory else 1]
    devices = random.sample(devices, len(devices))[: 1 if policy in ("none", "best-effort") else 2]
    resources = ["cpu"] * (random.random() < 0.9)
    resources += [resource for resource in pages if random.random() < 0.3]
    counts = device_counts(machine)
    resources += [r for r in devices if random.random() < min(0.4, counts[r] / 15)]

    def combinations() -> int:
        gives_hints = {"cpu": setup.pins_cpus and guaranteed} | dict.fromkeys(pages, pins_memory)
        hinting = pins_memory + sum(gives_hints.get(resource, True) for resource in resources)
        return int((2 ** len(machine.numa_nodes)) ** hinting)

    while policy in ("best-effort", "restricted") and combinations() > _MOST_COMBINATIONS:
        resources.remove(random.choice(resources))
    return resources


def _cpu(random: Random, setup: Setup, small: bool) -> str:
    machine = setup.machine
    if random.random() < 0.1:
        return random.choice(["300m", "1500m"])
    node = len(machine.cpus) // len(machine.numa_nodes)
    cache = len(machine.cpus) // len({place.cache for place in machine.places.values()})
    cpus = random.randint(1, 4)
    if not small:
        sizes = [cpus, cache, random.randint(1, cache), random.randint(1, node), node]
        cpus = random.choice([*sizes, random.randint(node, min(3 * node, len(machine.cpus) - 4))])
    if "distribute-cpus-across-numa" in setup.options and len(machine.numa_nodes) > 4:
        cpus = min(cpus, 2 * node)  # See the intended differences.
    if "full-pcpus-only" in setup.options and random.random() < 0.9:
        cpus += -cpus % machine.threads_per_core
    return str(cpus)


def _memory(random: Random, machine: Machine, small: bool) -> str:
    share = _share(random, small)
    return f"{max(64, int(share * machine.memory / len(machine.numa_nodes)) >> 20)}Mi"


def _pages(random: Random, machine: Machine, resource: str, small: bool) -> str:
    size = Quantity(resource.removeprefix("hugepages-")).value
    count = int(_share(random, small) * machine.hugepages[size] / len(machine.numa_nodes))
    return f"{max(1, count) * size >> 20}Mi"


def _devices(random: Random, machine: Machine, resource: str, small: bool) -> int:
    on_a_node = -(-device_counts(machine)[resource] // len(machine.numa_nodes))
    return 1 if small else random.randint(1, on_a_node + 1)


def _share(random: Random, small: bool) -> float:
    """Of what one NUMA node has."""
    ranges = [(0, 0.05), (0.05, 0.6), (0.9, 1.6)]
    return random.uniform(*random.choices(ranges, [1, 0, 0] if small else [4, 5, 1.2])[0])
