"""Which containers a pod should run, and when it is over. No I/O.

Nothing here is remembered: every answer follows from the pod's spec, from what the runtime has
recorded and from what the probes say. That is why a restarted node carries on where the last
one stopped.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import IntEnum
from typing import Literal

from kubeletkit.core import Rejection
from kubeletkit.internal.model import (
    Json,
    all_containers,
    app_containers,
    ephemeral_containers,
    init_containers,
    is_sidecar,
)
from kubeletkit.runtime import Container

Outcome = Literal["Succeeded", "Failed"]

_FIRST_BACK_OFF = timedelta(seconds=10)
_FORGIVEN_AFTER = timedelta(minutes=10)


class Stage(IntEnum):
    """How far a running container has come."""

    POST_START = 1
    STARTING = 2
    """Its startup probe has yet to pass."""
    UNREADY = 3
    READY = 4


@dataclass(frozen=True)
class History:
    """The runs of one pod's containers."""

    runs: Mapping[str, Sequence[Container]]
    """By container name, oldest first."""
    booted_at: datetime
    replaced: frozenset[str] = frozenset()
    """IDs of runs that the node ended only to start them again."""
    stages: Mapping[str, Stage] = field(default_factory=dict)
    """By container name. One that runs and is not listed is ready."""

    def stage(self, container: Json) -> Stage | None:
        """None unless it runs."""
        run = self.last(container)
        return self.stages.get(run.name, Stage.READY) if run and run.running else None

    def has_reached(self, container: Json, stage: Stage) -> bool:
        return (self.stage(container) or 0) >= stage

    def last(self, container: Json) -> Container | None:
        runs = self.runs.get(container["name"])
        return runs[-1] if runs else None

    @property
    def running(self) -> dict[str, Container]:
        return {
            name: runs[-1]
            for name, runs in self.runs.items()
            if runs and runs[-1].exit_code is None
        }

    def since_boot(self, container: Json) -> Container | None:
        """The last run, unless it is from before a reboot, after which a pod initializes anew."""
        run = self.last(container)
        return run if run and (run.exit_code is None or run.started_at >= self.booted_at) else None


def check_os(pod: Json) -> None:
    """Raises `Rejection` for a pod that is not meant for Linux."""
    if (pod["metadata"].get("labels") or {}).get("kubernetes.io/os", "linux") != "linux":
        message = "Failed to admit pod as the `kubernetes.io/os` label doesn't match node label"
        raise Rejection("PodOSSelectorNodeLabelDoesNotMatch", message)
    if (pod["spec"].get("os") or {}).get("name", "linux") != "linux":
        message = "Failed to admit pod as the OS field doesn't match node OS"
        raise Rejection("PodOSNotSupported", message)


def to_start(pod: Json, history: History) -> list[Json]:
    """The containers that are due to start or restart now, in order, back-off aside."""
    if outcome(pod, history):
        return []
    # They start once, even in a pod that is stuck: that is what they are for.
    due = [c for c in ephemeral_containers(pod) if history.last(c) is None]
    if Stage.POST_START in history.stages.values():
        return due
    waiting_on = _first_incomplete(pod, history)
    for container in init_containers(pod):
        is_due = is_sidecar(container) or container is waiting_on
        if is_due and container["name"] not in history.running:
            due.append(container)
        if container is waiting_on:
            return due
    return due + [c for c in app_containers(pod) if _runs_again(pod, history, c)]


def next_stage(container: Json, after: Stage | None) -> Stage:
    """The stage that follows `after`, or the first. Those that it has no need of are skipped."""
    needed = {
        Stage.POST_START: (container.get("lifecycle") or {}).get("postStart"),
        Stage.STARTING: container.get("startupProbe"),
        Stage.UNREADY: container.get("readinessProbe"),
    }
    return next((s for s, why in needed.items() if why and s > (after or 0)), Stage.READY)


def restart_policy(pod: Json, container: Json) -> str:
    return str(container.get("restartPolicy") or pod["spec"].get("restartPolicy", "Always"))


def outcome(pod: Json, history: History) -> Outcome | None:
    """How the pod's work ended, or None while some is left. Sidecars have no say."""
    for container in init_containers(pod):
        run = history.last(container)
        if run and run.exit_code and not _runs_again(pod, history, container):
            return "Failed"
    running = history.running
    if any(c["name"] in running or _runs_again(pod, history, c) for c in app_containers(pod)):
        return None
    return final_phase(pod, history)


def final_phase(pod: Json, history: History) -> Outcome:
    """The phase of a pod in which nothing runs, or will again."""
    runs = [history.last(container) for container in app_containers(pod)]
    return "Succeeded" if all(run and run.exit_code == 0 for run in runs) else "Failed"


def incomplete_init(pod: Json, history: History) -> list[str]:
    """The init containers that still stand between the pod and its app containers."""
    containers = init_containers(pod)
    first = _first_incomplete(pod, history)
    return [c["name"] for c in containers[containers.index(first) :]] if first else []


def stop_order(pod: Json, history: History) -> list[list[Container]]:
    """Groups to stop one after another: all but the sidecars, then each sidecar, last first."""
    running = history.running
    sidecars = [c["name"] for c in reversed(init_containers(pod)) if is_sidecar(c)]
    others = [run for name, run in running.items() if name not in sidecars]
    return ([others] if others else []) + [[running[name]] for name in sidecars if name in running]


def grace_period(pod: Json) -> int:
    """Seconds between SIGTERM and SIGKILL, for the pod as a whole."""
    asked = pod["metadata"].get("deletionGracePeriodSeconds")
    return int(pod["spec"].get("terminationGracePeriodSeconds", 30) if asked is None else asked)


def next_back_off(previous: timedelta, run: Container, most: timedelta) -> timedelta:
    """How long to wait after the next crash, when restarting `run` after a wait of `previous`.

    The first restart is immediate. After it the wait is 10 s and doubles, until a run lasts.
    """
    return min(back_off(previous, run) * 2 or _FIRST_BACK_OFF, most)


def back_off(pending: timedelta, run: Container) -> timedelta:
    """How long after its end `run` may be restarted."""
    lasted = (run.finished_at or run.started_at) - run.started_at
    return timedelta() if lasted > _FORGIVEN_AFTER else pending


def _first_incomplete(pod: Json, history: History) -> Json | None:
    """The init container that the pod waits on. Once a later container has begun, it is past."""
    begun = [i for i, c in enumerate(all_containers(pod)) if history.since_boot(c)]
    for container in init_containers(pod)[max(begun, default=0) :]:
        run = history.since_boot(container)
        if is_sidecar(container):
            if not history.has_reached(container, Stage.UNREADY):
                return container
        elif run is None or run.exit_code != 0 or run.id in history.replaced:
            return container
    return None


def _runs_again(pod: Json, history: History, container: Json) -> bool:
    run = history.last(container)
    if run is None:
        return True
    if run.exit_code is None:
        return False
    policy = restart_policy(pod, container)
    failed = policy == "OnFailure" and run.exit_code != 0
    return policy == "Always" or failed or run.id in history.replaced
