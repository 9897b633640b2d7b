"""What a subsystem writes to take part in parity."""

import abc
import contextlib
import itertools
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any, ClassVar

from kubeletkit.core import KubeletKitError
from kubeletkit.e2e.harness import Case, pods
from kubeletkit.internal.model import Json, is_finished

Observation = dict[str, object]
"""What a user can see, under flat keys such as `pod/p3/phase`. Values are compared with `==`."""


@dataclass(frozen=True)
class Operation:
    """`run` acts, and waits until the node has reacted. What it returns is compared too.

    `text` must be the same on both nodes. An operation that competes with other lanes, as for the
    node's free CPU, must run `alone`. Where the results may differ, `then` is called on both nodes
    with ours and the kubelet's, in place of comparing them.
    """

    text: str
    run: Callable[[], Awaitable[object]]
    alone: bool = False
    then: Callable[[Any, Any], Awaitable[None]] | None = None


class Subject(abc.ABC):
    """One lane on one node. Keep state in `self`; put `self.lane` into cluster-wide names."""

    lanes: ClassVar[int] = 1
    """How many of these run side by side."""

    owns_node: ClassVar[bool] = False
    """It reconfigures and restarts the node, so no other lane runs beside it."""

    def __init__(self, case: Case, lane: int) -> None:
        self.case = case
        self.lane = lane
        self.numbers = itertools.count(1)
        self.tally = Counter[tuple[str, str]]()
        """Counts for the report, by row and column."""

    @property
    def running(self) -> list[str]:
        return sorted(name for name, pod in self.case.pods.objects.items() if pods.is_ready(pod))

    async def set_up(self) -> None:  # noqa: B027 - optional
        """Called once. Leave the clean-up to `case.defer` and `case.enter`."""

    @abc.abstractmethod
    def draw(self, random: Random) -> Operation:
        """The next operation. It may depend on `random` and on anything that `observe` covers."""

    def draw_finish(self, random: Random) -> Operation:
        """For pods whose containers run `until_signalled`."""
        chosen = random.choice(self.running)
        signal, how = random.choice([("USR1", "succeeds"), ("USR2", "fails")])
        return Operation(f"{chosen} {how}", partial(self.finish, chosen, signal))

    async def finish(self, pod: str, signal: str) -> None:
        for member in self.case.pods.objects[pod]["spec"]["containers"]:
            # The container may end before the command does, and take it along.
            with contextlib.suppress(KubeletKitError):
                await self.case.run(pod, "sh", "-c", f"kill -{signal} 1", container=member["name"])
        await self.case.until(pod, has_ended, "at its end")

    def draw_delete(self, random: Random) -> Operation:
        chosen = random.choice(sorted(self.case.pods.objects))
        return Operation(f"{chosen} is deleted", partial(self.case.delete, chosen))

    async def restarting(self) -> None:  # noqa: B027 - optional
        """Called before the node restarts."""

    async def restarted(self) -> None:  # noqa: B027 - optional
        """Called when the node is back from a restart, and has admitted its pods again."""

    async def observe(self) -> Observation:
        """Called after every operation, and again until both nodes agree. Extend it."""
        return {
            f"pod/{name}/{key}": value
            for name, pod in self.case.pods.objects.items()
            for key, value in visible(pod).items()
        }


def until_signalled(script: str) -> str:
    return f"trap 'exit 0' TERM USR1; trap 'exit 3' USR2; {script}; sleep 86400 & wait"


def has_ended(pod: Json) -> bool:
    statuses = pods.container_statuses(pod)
    return is_finished(pod) and not any("running" in status["state"] for status in statuses)


def visible(pod: Json) -> Observation:
    """A pod's status without its times, IDs and addresses."""
    status = pod.get("status", {})
    seen: Observation = {key: status.get(key) for key in ("phase", "reason", "message", "qosClass")}
    seen["ready"] = pods.is_ready(pod)
    rejected = status.get("message", "").startswith("Pod was rejected")
    for member in pods.container_statuses(pod):
        key = f"rejected/{member['name']}" if rejected else member["name"]
        for state, detail in member.get("state", {}).items():
            seen[f"{key}/state"] = state, detail.get("reason"), detail.get("exitCode")
        seen[f"{key}/restarts"] = member.get("restartCount")
    return seen
