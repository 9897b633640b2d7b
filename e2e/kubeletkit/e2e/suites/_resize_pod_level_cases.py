"""The RS-P cases as tables: `spec.resources` is resized, and the containers' values stay."""

import itertools
from collections.abc import Iterator

from kubeletkit.e2e.harness import KnownFault
from kubeletkit.e2e.suites._resize_cases import (
    BOTH,
    CPU,
    DUMMY,
    MEMORY,
    NONE,
    POD,
    Layout,
    Resize,
    Size,
    policy_text,
)

# SyncPod starts init containers before it resizes the pod's cgroup, and cgroup v1 refuses a quota
# above the parent's. So the sidecar's first start fails, and counts as a restart.
_SIDECAR_STARTS_EARLY = KnownFault(
    "restarts a sidecar before it raises the pod's CPU quota, which fails on cgroup v1",
    since="1.36",
    symptom="c1-init has restarted 2 times, not 1",
)


def _of_the_pod(id: str, title: str, containers: Layout, before: Size, after: Size) -> Resize:
    return Resize(id, title, {POD: before, **containers}, {POD: after, **containers})


def _guaranteed() -> Iterator[Resize]:
    """A container with its own limits never restarts. One that inherits them obeys its policy."""
    start = Size("50m", "50Mi")
    targets = [Size("55m", "50Mi"), Size("50m", "75Mi"), Size("55m", "55Mi"), Size("55m", "45Mi")]
    inherited_targets = [Size("55m", "50Mi"), Size("50m", "55Mi")]
    # RS-G's rows. Two come twice, as upstream's do: they differ in what they do to a sidecar's
    # own values, and these cases leave those alone.
    rows = [(NONE, "00"), (NONE, "00"), (MEMORY, "01"), (CPU, "10"), (BOTH, "11"), (BOTH, "11")]
    numbers = itertools.count(1)
    for policy, restarts in rows:
        sized = {
            "c1-init": Size("20m", "20Mi", policy, kind="sidecar"),
            "c1": Size("20m", "20Mi", policy, {DUMMY: "1"}),
        }
        for target in targets:
            title = f"Guaranteed pod to {target}, {policy_text(policy)}"
            yield _of_the_pod(f"RS-P{next(numbers):02}", title, sized, start, target)
        bare = {"c1-init": Size(restart_on=policy, kind="sidecar"), "c1": Size(restart_on=policy)}
        for target, count in zip(inherited_targets, restarts, strict=True):
            restarts_with_more_cpu = count == "1" and target.cpu != start.cpu
            yield Resize(
                f"RS-P{next(numbers):02}",
                f"inherited limits to {target}, {policy_text(policy)}",
                {POD: start, **bare},
                {POD: target, **bare},
                list(bare) * int(count),
                fault_on_cgroup_v1=_SIDECAR_STARTS_EARLY if restarts_with_more_cpu else None,
            )


def _burstable() -> Iterator[Resize]:
    targets = [
        Size("85m/90m", "80Mi/90Mi"),
        Size("80m/95m", "80Mi/90Mi"),
        Size("80m/90m", "85Mi/90Mi"),
        Size("80m/90m", "80Mi/95Mi"),
        Size("85m/95m", "85Mi/95Mi"),
        Size("85m/95m", "75Mi/85Mi"),
        Size("75m/95m", "85Mi/85Mi"),
    ]
    for number, (policy, target) in enumerate(
        itertools.product((NONE, CPU, MEMORY, BOTH), targets), 37
    ):
        yield _of_the_pod(
            f"RS-P{number}",
            f"Burstable pod to {target}, {policy_text(policy)}",
            {"c1": Size("20m/30m", "20Mi/30Mi", policy)},
            Size("80m/90m", "80Mi/90Mi"),
            target,
        )


_TINY = {"c1": Size("2m/10m")}
_GROWN = {POD: Size("5m/25m"), **_TINY}

POD_RESIZES = [
    *_guaranteed(),
    *_burstable(),
    Resize("RS-P65", "small pod-level values", {POD: Size("4m/20m"), **_TINY}, _GROWN),
    # The way back would remove keys.
    Resize("RS-P66", "a pod gains a limit", {POD: Size("4m/-"), **_TINY}, _GROWN, rolls_back=False),
    Resize("RS-P67", "a pod gains its resources", _TINY, _GROWN, rolls_back=False),
    Resize(
        "RS-P68",
        "pod-level requests alone",
        {POD: Size("4m/-", "10Mi/-"), "c1": Size()},
        {POD: Size("5m/-", "25Mi/-"), "c1": Size()},
        rolls_back=False,
    ),
]
