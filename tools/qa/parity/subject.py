"""What a subsystem writes to take part in parity."""

import abc
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from random import Random
from typing import ClassVar

from kubeletkit.e2e.harness import Case, pods
from kubeletkit.internal.model import Json

Observation = dict[str, object]
"""What a user can see, under flat keys such as `pod/p3/phase`. Values are compared with `==`."""


@dataclass(frozen=True)
class Operation:
    """`run` acts, and waits until the node has reacted. What it returns is compared too.

    `text` must be the same on both nodes. An operation that competes with other lanes, as for the
    node's free CPU, must run `alone`.
    """

    text: str
    run: Callable[[], Awaitable[object]]
    alone: bool = False


class Subject(abc.ABC):
    """One lane on one node. Keep state in `self`; put `self.lane` into cluster-wide names."""

    lanes: ClassVar[int] = 1
    """How many of these run side by side."""

    def __init__(self, case: Case, lane: int) -> None:
        self.case = case
        self.lane = lane

    async def set_up(self) -> None:  # noqa: B027 - optional
        """Called once. Leave the clean-up to `case.defer` and `case.enter`."""

    @abc.abstractmethod
    def draw(self, random: Random) -> Operation:
        """The next operation. It may depend on `random` and on anything that `observe` covers."""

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
