"""The machines, policies and options that placement is compared on."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import TypeVar

from kubeletkit.internal.model import Json
from kubeletkit.machine.file import load
from kubeletkit.machine.hardware import Machine

T = TypeVar("T")

_SHIPPED = ("telco", "chiplets", "gpu-server")
# What the shipped machines lack: four NUMA nodes of unequal size, more than eight, and no threads.
_OWN: dict[str, Json] = {
    "uneven": {
        "sockets": 2,
        "coresPerSocket": 12,
        "threadsPerCore": 2,
        "numaNodes": 4,
        "caches": 8,
        "memory": ["24Gi", "16Gi", "16Gi", "32Gi"],
        "hugepages": {"1Gi": [4, 2, 0, 6], "2Mi": 2048},
        "distances": [[10, 14, 20, 12], [14, 10, 11, 30], [20, 11, 10, 16], [12, 30, 16, 10]],
        "devices": [
            {"name": "fpga", "count": 10, "resource": "example.com/fpga"},
            {"name": "nic", "count": 4, "numaNodes": [1, 3], "resource": "example.com/nic"},
        ],
    },
    "wide": {
        "sockets": 5,
        "coresPerSocket": 6,
        "numaNodes": 10,
        "memory": "80Gi",
        "devices": [{"name": "card", "count": 20, "resource": "example.com/card"}],
    },
}
_CORES, _NUMA = "full-pcpus-only", "distribute-cpus-across-numa"
_CACHE, _SOCKET = "prefer-align-cpus-by-uncorecache", "align-by-socket"
_CPU_OPTIONS: Sequence[tuple[str, ...] | None] = (
    *(None, (), (_CORES,), ("distribute-cpus-across-cores",)),
    *((_NUMA,), (_NUMA, _CORES), (_NUMA, _SOCKET), (_SOCKET,), (_CACHE,), (_CACHE, _CORES)),
)
"""None is the policy `none`."""
_TOPOLOGY_POLICIES = ("best-effort", "restricted", "single-numa-node")


@dataclass(frozen=True)
class Setup:
    name: str
    spec: str
    """What `--machine` takes."""
    machine: Machine
    config: Json

    @property
    def topology_policy(self) -> str:
        return str(self.config["topologyManagerPolicy"])

    @property
    def pins_cpus(self) -> bool:
        return bool(self.config["cpuManagerPolicy"] == "static")

    @property
    def pins_memory(self) -> bool:
        return "reservedMemory" in self.config

    @property
    def options(self) -> list[str]:
        keys = ("cpuManagerPolicyOptions", "topologyManagerPolicyOptions")
        return [option for key in keys for option in self.config.get(key, ())]

    @property
    def tags(self) -> list[str]:
        return [
            f"machine {self.name}",
            f"CPU policy {self.config['cpuManagerPolicy']}",
            f"memory policy {self.config['memoryManagerPolicy']}",
            f"topology policy {self.topology_policy}",
            f"topology scope {self.config['topologyManagerScope']}",
            *(f"option {option}" for option in self.options),
        ]


def setups(random: Random, folder: Path) -> Iterator[Setup]:
    """Endless. Each setting is dealt like cards, so that all its values come up early."""
    specs = {name: name for name in _SHIPPED}
    for name, fields in _OWN.items():
        (path := folder / f"{name}.json").write_text(json.dumps({"version": 1, **fields}))
        specs[name] = str(path)
    for name, cpu_options, pins_memory, topology, scope in zip(
        _dealt(random, [*specs, "uneven"]),
        _dealt(random, _CPU_OPTIONS),
        _dealt(random, [True, True, True, False]),
        _dealt(random, ["none", *_TOPOLOGY_POLICIES * 2]),
        _dealt(random, ["container", "pod"]),
        strict=True,
    ):
        machine = load(specs[name])
        if _SOCKET in (cpu_options or ()) and topology == "single-numa-node":
            topology = "restricted"  # The two cannot go together.
        config = {
            **_cpus(random, machine, cpu_options),
            **_memory(random, machine, pins_memory),
            **_topology(random, machine, topology, scope),
        }
        yield Setup(name, specs[name], machine, config)


def _dealt(random: Random, cards: Sequence[T]) -> Iterator[T]:
    return itertools.chain.from_iterable(
        random.sample(cards, len(cards)) for _ in itertools.count()
    )


def _cpus(random: Random, machine: Machine, options: Sequence[str] | None) -> Json:
    if options is None:
        return {"cpuManagerPolicy": "none"}
    options = [*options, *["strict-cpu-reservation"] * (random.random() < 0.3)]
    listed = sorted(random.sample(sorted(machine.cpus), random.randint(1, 4)))
    reserved: list[Json] = [
        {"reservedSystemCPUs": ",".join(map(str, listed))},
        {"kubeReserved": {"cpu": random.choice(["500m", "2", "2500m"])}},
    ]
    return {
        "cpuManagerPolicy": "static",
        "cpuManagerPolicyOptions": dict.fromkeys(options, "true"),
        "featureGates": {"CPUManagerPolicyAlphaOptions": True},
        **random.choice(reserved),
    }


def _memory(random: Random, machine: Machine, pins: bool) -> Json:
    config = {"evictionHard": {"memory.available": "100Mi"}, "systemReserved": {"memory": "1Gi"}}
    if not pins:
        return config | {"memoryManagerPolicy": "None"}
    shares = random.choice([["1124Mi"], ["1Gi", "100Mi"]])
    nodes = random.sample(machine.numa_nodes, len(shares))
    reserved = [
        {"numaNode": node, "limits": {"memory": share}}
        for node, share in zip(nodes, shares, strict=True)
    ]
    return config | {"memoryManagerPolicy": "Static", "reservedMemory": reserved}


def _topology(random: Random, machine: Machine, policy: str, scope: str) -> Json:
    options = {}
    if policy != "none" and random.random() < 0.5:
        options["prefer-closest-numa-nodes"] = "true"
    if policy != "none" and len(machine.numa_nodes) > 8:
        options["max-allowable-numa-nodes"] = str(len(machine.numa_nodes))
    return {
        "topologyManagerPolicy": policy,
        "topologyManagerScope": scope,
        "topologyManagerPolicyOptions": options,
    }
