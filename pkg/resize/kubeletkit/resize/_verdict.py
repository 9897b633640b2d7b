"""How a resize went, read from the pod alone."""

import enum
import re
from dataclasses import dataclass, replace

from kubeletkit.core._cgroups import container_limits
from kubeletkit.core._model import Json, all_containers, is_finished
from kubeletkit.resize._decisions import ERROR, IN_PROGRESS, INFEASIBLE, PENDING
from kubeletkit.resize._sizes import amounts, as_pod, statuses


class Outcome(enum.StrEnum):
    WAITING = "waiting"
    """The node has not seen it yet, or is carrying it out."""
    DONE = "done"
    DEFERRED = "deferred"
    """There is no room now. The node keeps trying."""
    INFEASIBLE = "infeasible"
    """This node will never do it."""
    ERROR = "error"
    """It is allocated, but could not be carried out. The node keeps trying."""
    SUPERSEDED = "superseded"
    """The pod's spec has changed again."""
    GONE = "gone"
    """The pod has finished, is being deleted or no longer exists."""
    TIMED_OUT = "timed-out"


@dataclass(frozen=True)
class Verdict:
    """An outcome, with the kubelet's message if it gave one. True only if `DONE`."""

    outcome: Outcome
    message: str = ""

    def __bool__(self) -> bool:
        return self.outcome is Outcome.DONE

    def __str__(self) -> str:
        return f"{self.outcome}: {self.message}" if self.message else str(self.outcome)


def verdict(pod: object, generation: int) -> Verdict:
    """Judges the resize that gave a pod this `metadata.generation`. None is a deleted pod.

    A copy of the pod from before that generation gives `WAITING`, so a stale cache is safe.
    """
    if pod is None:
        return Verdict(Outcome.GONE, "the pod was deleted")
    current = as_pod(pod)
    return judge(current, generation, superseded=generation_of(current) > generation)


def judge(pod: Json, generation: int, *, superseded: bool) -> Verdict:
    status = pod.get("status") or {}
    if pod["metadata"].get("deletionTimestamp"):
        return Verdict(Outcome.GONE, "the pod is being deleted")
    if is_finished(pod):
        return Verdict(Outcome.GONE, f"the pod has finished, in phase {status['phase']}")
    if superseded:
        return Verdict(Outcome.SUPERSEDED, f"the pod is now at generation {generation_of(pod)}")
    unseen = Verdict(Outcome.WAITING, "the node has not seen it yet")
    if generation_of(pod) < generation:
        return unseen
    if not pod["spec"].get("nodeName"):
        return Verdict(Outcome.DONE, "the pod is not on a node yet, and will start at this size")

    def covers(part: Json) -> bool:
        # Kubelets before 1.34 report no generations. There, only the values can tell.
        return int(part.get("observedGeneration") or generation) >= generation

    if not covers(status):
        return unseen
    present = conditions(pod)
    if (pending := present.get(PENDING)) and covers(pending):
        outcome = Outcome.INFEASIBLE if pending.get("reason") == INFEASIBLE else Outcome.DEFERRED
        return Verdict(outcome, pending.get("message", ""))
    progress = present.get(IN_PROGRESS, {})
    message = progress.get("message", "")
    if progress.get("reason") == ERROR and covers(progress) and not _lacks_statistics(message):
        return Verdict(Outcome.ERROR, message)
    if present or not _status_matches_spec(pod):
        return Verdict(Outcome.WAITING, message or "the node is carrying it out")
    return Verdict(Outcome.DONE)


def conditions(pod: Json) -> dict[str, Json]:
    """Returns the pod's resize conditions by type."""
    listed = (pod.get("status") or {}).get("conditions") or ()
    return {c["type"]: c for c in listed if c["type"] in (PENDING, IN_PROGRESS)}


def generation_of(pod: Json) -> int:
    return int(pod["metadata"].get("generation") or 0)


def _lacks_statistics(message: str) -> bool:
    """A kubelet says this of any young pod, until it has measured it."""
    return bool(re.search(r"missing .*memory usage", message)) and "below" not in message


def _status_matches_spec(pod: Json) -> bool:
    """A kubelet can report a generation as seen a moment before it sets either condition."""
    reported = statuses(pod)
    for container in all_containers(pod):
        status = reported.get(container["name"], {})
        # One that waits to restart shows its allocation. One that has ended may show anything.
        if "terminated" in (status.get("state") or {}) or status.get("resources") is None:
            continue
        asked, got = (amounts(c.get("resources"), "requests") for c in (container, status))
        goal, actual = container_limits(pod, container), container_limits(pod, status)
        # The systemd cgroup driver rounds quotas up to 10m, which is 1000 microseconds.
        rounded = replace(goal, cpu_quota=goal.cpu_quota and -(-goal.cpu_quota // 1000) * 1000)
        if asked.get("memory") != got.get("memory") or actual not in (goal, rounded):
            return False
    return True
