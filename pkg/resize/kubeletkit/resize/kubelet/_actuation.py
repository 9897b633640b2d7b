"""The order in which cgroups are written, so that no container ever outgrows its pod."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from kubeletkit.internal.cgroups.limits import Limits
from kubeletkit.resize._sizes import POD

Write = tuple[str, Limits]
"""The name of a container, or `POD`, and the new values for its cgroup."""


def writes(now: Mapping[str, Limits], goal: Mapping[str, Limits]) -> list[Write]:
    """Lists the writes that take the pod and the containers in `goal` there from `now`.

    Memory goes first, then CPU. For each, the pod grows, containers shrink, containers grow,
    and the pod shrinks. A write that would change nothing is left out.
    """
    state = dict(now)
    steps: list[Write] = []

    def write(target: str, limits: Limits) -> None:
        if limits != state[target]:
            state[target] = limits
            steps.append((target, limits))

    def containers(size: Callable[[Limits], tuple[float, ...]]) -> list[str]:
        names = (name for name in goal if name != POD)
        return sorted(names, key=lambda name: size(goal[name]) > size(now[name]))

    widest = envelope(now[POD], goal[POD])
    write(POD, replace(state[POD], memory=widest.memory))
    for name in [*containers(lambda c: (_size(c.memory),)), POD]:
        write(name, replace(state[name], memory=goal[name].memory))

    write(POD, replace(state[POD], cpu_quota=widest.cpu_quota))
    write(POD, replace(state[POD], cpu_shares=widest.cpu_shares))
    for name in containers(lambda c: (_size(c.cpu_quota), c.cpu_shares)):
        write(name, goal[name])
    write(POD, replace(state[POD], cpu_shares=goal[POD].cpu_shares))
    write(POD, goal[POD])
    return steps


def rewrites(widest: Limits, goal: Mapping[str, Limits]) -> list[Write]:
    """Like `writes` when the present values are unknown, but for being within `widest`."""
    containers = [(name, limits) for name, limits in goal.items() if name != POD]
    return [(POD, envelope(widest, goal[POD])), *containers, (POD, goal[POD])]


def envelope(a: Limits, b: Limits) -> Limits:
    """Returns the larger of each value."""
    return Limits(
        cpu_shares=max(a.cpu_shares, b.cpu_shares),
        cpu_quota=max(a.cpu_quota, b.cpu_quota, key=_size),
        memory=max(a.memory, b.memory, key=_size),
    )


def lowers_memory(now: Limits, goal: Limits) -> bool:
    return _size(goal.memory) < _size(now.memory)


def memory_shortfall(checks: Iterable[tuple[str, int, int | None]]) -> str | None:
    """Says why limits cannot be lowered, given each target with its new limit and its usage."""
    problems = []
    for target, limit, usage in checks:
        subject = "pod" if target == POD else f'container "{target}"'
        if usage is None:
            problems.append(f"missing {subject} memory usage")
        elif usage >= limit:
            problems.append(
                f"attempting to set {subject} memory limit ({limit}) below current usage ({usage})"
            )
    if not problems:
        return None
    listed = problems[0] if len(problems) == 1 else f"[{', '.join(problems)}]"
    return f"cannot decrease memory limits: {listed}"


def _size(limit: int | None) -> float:
    return math.inf if limit is None else limit
