"""How a resize went, read from the pod alone.

A condition outlives the resize that it speaks of, until the kubelet looks at the next one. From
1.34 its `observedGeneration` says which resize that is. Before, the pod's figures often tell, and
where they do not, only time does: `unconfirmed` marks the verdicts on which a wait holds back.
"""

import enum
import re
from dataclasses import dataclass

from kubeletkit.core import Quantity
from kubeletkit.internal.model import Json, is_finished, pod_requests
from kubeletkit.resize import status
from kubeletkit.resize._decisions import ERROR, IN_PROGRESS, INFEASIBLE, PENDING
from kubeletkit.resize._sizes import as_pod, generation_of

_SHORTAGE = re.compile(r"(cpu|memory), requested: (\d+)(?:, used: (\d+))?, capacity: (\d+)")


class Outcome(enum.StrEnum):
    """How a resize stands, or how it ended."""

    WAITING = "waiting"
    """The node has not seen it yet, or is carrying it out."""
    DONE = "done"
    """Running containers have the new values. The message names any that are not running."""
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
    SKIPPED = "skipped"
    """The pod was gone before its turn. This and the rest come only from `resize_all`."""
    INVALID = "invalid"
    """The change makes no sense for this pod, which may lack the container."""
    REFUSED = "refused"
    """The API server refused."""
    FAILED = "failed"
    """The API server gave no answer, or failed. It may have stored the resize."""
    INTERRUPTED = "interrupted"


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
    A 1.33 kubelet does not say which resize a condition speaks of. Where the pod's figures do not
    tell either, the condition is believed; a client's `wait` first gives the node time.
    """
    if pod is None:
        return Verdict(Outcome.GONE, "the pod was deleted")
    current = as_pod(pod)
    return judge(current, generation, superseded=generation_of(current) > generation)


def judge(pod: Json, generation: int, *, superseded: bool) -> Verdict:
    reported = pod.get("status") or {}
    if pod["metadata"].get("deletionTimestamp"):
        return Verdict(Outcome.GONE, "the pod is being deleted")
    if is_finished(pod):
        return Verdict(Outcome.GONE, f"the pod has finished, in phase {reported['phase']}")
    if superseded:
        return Verdict(Outcome.SUPERSEDED, f"the pod is now at generation {generation_of(pod)}")
    unseen = Verdict(Outcome.WAITING, "the node has not seen it yet")
    if generation_of(pod) < generation:
        return unseen
    if not pod["spec"].get("nodeName"):
        return Verdict(Outcome.DONE, "the pod is not running: it is not on a node yet")
    if int(reported.get("observedGeneration") or generation) < generation:
        return unseen
    if obstacle := _obstacle(pod, generation):
        outcome = Outcome.INFEASIBLE if obstacle.get("reason") == INFEASIBLE else Outcome.DEFERRED
        failed = obstacle["type"] == IN_PROGRESS
        return Verdict(Outcome.ERROR if failed else outcome, obstacle.get("message", ""))
    present = conditions(pod)
    progress = present.get(IN_PROGRESS, {})
    if _lacks_statistics(progress):
        return Verdict(Outcome.WAITING, progress["message"])
    if PENDING in present or progress.get("reason") == ERROR:  # It is left from an earlier resize.
        return unseen
    # A kubelet can report a generation as seen a moment before it sets either condition.
    if present or not status.matches_spec(pod):
        return Verdict(Outcome.WAITING, progress.get("message") or "the node is carrying it out")
    return Verdict(Outcome.DONE, status.not_running(pod))


def unconfirmed(pod: Json, applied: Json) -> bool:
    """Whether `pod` would get the same verdict if its kubelet had not seen `applied` at all."""
    if (obstacle := _obstacle(pod, generation_of(applied))) is None:
        silent = not (pod.get("status") or {}).get("observedGeneration")
        return silent and bool(pod["spec"].get("nodeName")) and not status.reports_every_size(pod)
    inherited = obstacle == conditions(applied).get(obstacle["type"])
    return inherited and _concerns(obstacle, pod, generation_of(applied)) is None


def _obstacle(pod: Json, generation: int) -> Json | None:
    """The condition that holds the resize up, leaving out any known to speak of an earlier one."""
    present = conditions(pod)
    if PENDING in present and _concerns(present[PENDING], pod, generation) is not False:
        return present[PENDING]
    progress = present.get(IN_PROGRESS, {})
    if progress.get("reason") != ERROR or _lacks_statistics(progress):
        return None
    return None if _concerns(progress, pod, generation) is False else progress


def _concerns(condition: Json, pod: Json, generation: int) -> bool | None:
    """Whether a condition speaks of the pod's present size. None if the pod cannot tell."""
    if observed := condition.get("observedGeneration"):
        return int(observed) >= generation
    if condition["type"] == IN_PROGRESS:  # This condition is always about the allocated size.
        return False if status.holds_other_requests(pod) else None
    if shortage := _SHORTAGE.search(condition.get("message", "")):
        resource, requested, used, capacity = shortage.groups("0")
        request = pod_requests(pod).get(resource, Quantity(0))
        wanted = request.milli if resource == "cpu" else request.value
        if wanted == int(requested):
            return True
        return None if wanted + int(used) > int(capacity) else False
    taken_back = status.reports_every_size(pod) and status.matches_spec(pod)
    return False if taken_back else None


def conditions(pod: Json) -> dict[str, Json]:
    """Returns the pod's resize conditions by type."""
    listed = (pod.get("status") or {}).get("conditions") or ()
    return {c["type"]: c for c in listed if c["type"] in (PENDING, IN_PROGRESS)}


def _lacks_statistics(condition: Json) -> bool:
    """A kubelet says this of any young pod, until it has measured it."""
    message = condition.get("message", "")
    return bool(re.search(r"missing .*memory usage", message)) and "below" not in message
