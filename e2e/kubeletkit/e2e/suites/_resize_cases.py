"""The RS cases as tables. An amount is "request/limit", or one value for both; "-" is unset."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal

from kubeletkit.e2e.harness import KnownFault, needs
from kubeletkit.e2e.harness.needs import Need
from kubeletkit.e2e.harness.pods import amounts

DUMMY = "dummy.com/dummy"


@dataclass(frozen=True)
class Size:
    """One container. `restart_on` None gives it no resize policy; else both are explicit."""

    cpu: str = ""
    memory: str = ""
    restart_on: tuple[str, ...] | None = None
    other: Mapping[str, str] = field(default_factory=dict)
    kind: str = "app"
    """Or "sidecar", or "init"."""

    def __str__(self) -> str:
        return " ".join(filter(None, (self.cpu, self.memory)))


Layout = Mapping[str, Size]
"""A pod's containers by name, and under `POD` its pod-level resources."""

POD = "pod"

LOWERING = "LowersMemoryInPlace"


def lowers_memory(before: Layout, after: Layout) -> bool:
    """Whether a container's memory limit falls, or is added, with no restart."""

    def limit(size: Size) -> Decimal:
        text = size.memory.rpartition("/")[2].strip("-")
        return amounts({"memory": text})["memory"] if text else Decimal("Infinity")

    return any(
        limit(size) < limit(before[name]) and "memory" not in (size.restart_on or ())
        for name, size in after.items()
        if name != POD
    )


@dataclass(frozen=True)
class Resize:
    id: str
    title: str
    before: Layout
    after: Layout
    restarted: Sequence[str] = ()
    rolls_back: bool = True
    fault_on_cgroup_v1: KnownFault | None = None

    @property
    def needs(self) -> Sequence[Need]:
        """Before 1.34, a row can run if one of its two directions lowers no memory limit."""
        no_way_back = not self.rolls_back or lowers_memory(self.after, self.before)
        stuck = lowers_memory(self.before, self.after) and no_way_back
        return [needs.feature(LOWERING)] if stuck else []


@dataclass(frozen=True)
class Refusal:
    id: str
    title: str
    before: Layout
    after: Layout
    error: str
    needs: Sequence[Need] = ()


NONE, CPU, MEMORY, BOTH = (), ("cpu",), ("memory",), ("cpu", "memory")


def policy_text(restart_on: Sequence[str]) -> str:
    return f"restart on {' and '.join(restart_on)}" if restart_on else "no restart policy"


def _guaranteed() -> Iterator[Resize]:
    targets = [("25m", "20Mi"), ("20m", "25Mi"), ("25m", "25Mi"), ("25m", "15Mi")]
    rows = [  # The policy, whether the sidecar is resized too, and the restarts for each target.
        (NONE, False, "0000"),
        (NONE, True, "0000"),
        (MEMORY, False, "0111"),
        (CPU, False, "1011"),
        (BOTH, False, "1111"),
        (BOTH, True, "1111"),
    ]
    numbers = itertools.count(1)
    for policy, with_sidecar, restarts in rows:
        before = {
            "c1-init": Size("20m", "20Mi", policy, kind="sidecar"),
            "c1": Size("20m", "20Mi", policy, {DUMMY: "1"}),
        }
        names = ["c1", "c1-init"] if with_sidecar else ["c1"]
        for (cpu, memory), count in zip(targets, restarts, strict=True):
            yield Resize(
                f"RS-G{next(numbers):02}",
                f"Guaranteed {' and '.join(names)} to {cpu} {memory}, {policy_text(policy)}",
                before,
                before | {name: replace(before[name], cpu=cpu, memory=memory) for name in names},
                names * int(count),
            )


def _three(*sizes: tuple[int, int]) -> Layout:
    return {f"c{i}": Size(f"{cpu}m", f"{memory}Mi") for i, (cpu, memory) in enumerate(sizes, 1)}


def _burstable() -> Iterator[Resize]:
    targets = [
        ("25m/30m", "20Mi/30Mi"),
        ("20m/35m", "20Mi/30Mi"),
        ("20m/30m", "25Mi/30Mi"),
        ("20m/30m", "20Mi/35Mi"),
        ("25m/35m", "25Mi/35Mi"),
        ("25m/35m", "15Mi/25Mi"),
        ("15m/35m", "25Mi/25Mi"),
    ]
    columns = {NONE: "0000000", CPU: "1100111", MEMORY: "0011111", BOTH: "1111111"}
    numbers = itertools.count(1)
    for policy, restarts in columns.items():
        for (cpu, memory), count in zip(targets, restarts, strict=True):
            yield Resize(
                f"RS-B{next(numbers):02}",
                f"Burstable to {cpu} {memory}, {policy_text(policy)}",
                {"c1": Size("20m/30m", "20Mi/30Mi", policy)},
                {"c1": Size(cpu, memory, policy)},
                ["c1"] * int(count),
            )


_TRIO = _three((20, 20), (22, 22), (24, 24))

RESIZES = [
    *_guaranteed(),
    Resize("RS-M1", "three containers, net growth", _TRIO, _three((25, 25), (27, 27), (19, 19))),
    Resize("RS-M2", "three containers, net shrink", _TRIO, _three((25, 25), (17, 17), (19, 19))),
    Resize("RS-M3", "three containers, mixed", _TRIO, _three((25, 20), (17, 27), (29, 29))),
    *_burstable(),
    Resize(
        "RS-X1",
        "five containers gain requests and limits",
        {
            "c1": Size("20m/-"),
            "c2": Size("", "20Mi/-"),
            "c3": Size("20m/-", "20Mi/-"),
            "c4": Size("20m/-"),
            "c5": Size("", "20Mi/-"),
        },
        {
            "c1": Size("25m/35m"),
            "c2": Size("", "15Mi/35Mi"),
            "c3": Size("20m/-", "15Mi/-"),
            "c4": Size("15m/-", "20Mi/-"),
            "c5": Size("20m/-", "25Mi/-"),
        },
        rolls_back=False,
    ),
    Resize(
        "RS-X2",
        "values that are alike in the cgroup still complete",
        {"c1": Size("2m/10m")},
        {"c1": Size("1m/5m")},
    ),
]

_QOS = "Pod QOS Class may not change as a result of resizing"
_LIMITS = "resource limits cannot be removed"
_REQUESTS = "resource requests cannot be removed"
_NAMES = ", ".join(
    f"spec.containers[{i}].name: Forbidden: containers may not be renamed or reordered on resize"
    for i in (0, 1)
)
_FIXED, _RANGED = Size("20m", "20Mi"), Size("20m/35m", "20Mi/35Mi")
_UNLIMITED = Size("20m/-", "20Mi/-")


def _alone(id: str, title: str, before: Size, after: Size, error: str) -> Refusal:
    return Refusal(id, title, {"c1": before}, {"c1": after}, error)


REFUSALS = [
    _alone("RS-E01", "BestEffort cannot gain memory", Size(), Size("", "20Mi/-"), _QOS),
    _alone("RS-E02", "BestEffort cannot gain CPU", Size(), Size("20m/-"), _QOS),
    _alone("RS-E03", "Guaranteed cannot lose limits", _FIXED, _UNLIMITED, _LIMITS),
    _alone("RS-E04", "Burstable cannot lose limits", _RANGED, Size("25m/-", "25Mi/-"), _LIMITS),
    _alone("RS-E05", "a memory request cannot go", Size("", "20Mi/-"), Size(), _REQUESTS),
    _alone("RS-E06", "a CPU request cannot go", Size("20m/-"), Size(), _REQUESTS),
    Refusal(
        "RS-E07",
        "containers cannot be reordered",
        dict.fromkeys(["c1", "c2"], Size("20m/-")),
        dict.fromkeys(["c2", "c1"], Size("20m/-")),
        _NAMES,
    ),
    Refusal(
        "RS-E08",
        "containers cannot be renamed",
        dict.fromkeys(["c1-old", "c2-old"], _FIXED),
        dict.fromkeys(["c1-new", "c2-new"], _FIXED),
        _NAMES,
    ),
    _alone("RS-E09", "Burstable cannot become Guaranteed", _RANGED, Size("35m", "35Mi"), _QOS),
    _alone(
        "RS-E10",
        "ephemeral storage cannot be resized",
        replace(_UNLIMITED, other={"ephemeral-storage": "1/-"}),
        replace(_UNLIMITED, other={"ephemeral-storage": "3/-"}),
        "only cpu and memory resources are mutable",
    ),
    Refusal(
        "RS-E11",
        "an ordinary init container cannot be resized",
        {"c1-init": Size("20m/-", "20Mi/-", kind="init"), "c1": Size()},
        {"c1-init": Size("25m/-", "25Mi/-", kind="init"), "c1": Size()},
        "resources for non-sidecar init containers are immutable",
        [needs.api_server(before="1.36")],
    ),
]
