"""What an explanation consists of, and the small words that all of them share."""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from kubeletkit.internal.model import Json
from kubeletkit.internal.text import printable

SHOWN = 3
"""How many nodes, devices or holders are named before the rest are only counted."""


class Cause(enum.StrEnum):
    """From `NO_DRIVER` to `CONSTRAINT`, each is a step nearer to an allocation than the last."""

    NONE = "None"
    UNKNOWN = "CannotTell"
    OTHER = "Other"
    CHANGED = "StateChanged"

    NO_CLAIM = "NoClaim"
    NO_TEMPLATE = "NoTemplate"
    CLAIM_UNUSABLE = "ClaimUnusable"
    NO_CONSUMER = "NoConsumer"
    NO_CLASS = "NoDeviceClass"
    SELECTOR_ERROR = "SelectorError"
    NO_DRIVER = "NoDriver"
    NO_MATCH = "NoMatch"
    TOO_FEW = "TooFewDevices"
    TOO_MANY = "TooManyDevices"
    INCOMPLETE_POOL = "IncompletePool"
    INVALID_POOL = "InvalidPool"
    TAINT = "Taint"
    CAPACITY = "Capacity"
    IN_USE = "InUse"
    COUNTER = "Counter"
    CONSTRAINT = "Constraint"
    NODE_EXCLUDED = "NodeExcluded"
    BINDING = "BindingCondition"

    TOPOLOGY = "TopologyAffinity"
    SMT = "SMTAlignment"
    NODE_FULL = "NodeFull"
    PLUGIN_GONE = "PluginGone"
    PLUGIN_FAILED = "PluginFailed"
    DRIVER_GONE = "DriverGone"
    PREPARE_FAILED = "PrepareFailed"
    UNHEALTHY = "UnhealthyDevice"

    RESIZE_DEFERRED = "ResizeDeferred"
    RESIZE_INFEASIBLE = "ResizeInfeasible"
    RESIZE_ERROR = "ResizeError"

    @property
    def step(self) -> int:
        return _STEPS[self]


_STEPS = {cause: step for step, cause in enumerate(Cause)}


@dataclass(frozen=True)
class Finding:
    """A cause in one sentence, the facts behind it a line each, and what would fix it."""

    cause: Cause
    summary: str
    details: Sequence[str] = ()
    fix: str = ""

    def noting(self, *lines: str) -> "Finding":
        return replace(self, details=[*self.details, *filter(None, lines)])


@dataclass(frozen=True)
class Explanation:
    """`state` completes "pod NAME is ...". `unread` says what could not be read, and why."""

    kind: str
    namespace: str
    name: str
    state: str
    finding: Finding
    unread: Sequence[str] = ()

    def __str__(self) -> str:
        found = self.finding
        lines = [
            f"{self.kind} {self.namespace}/{self.name} is {self.state}: {found.summary}",
            *(f"  {line}" for line in found.details),
            *([f"Fix: {found.fix}"] if found.fix else []),
            *(f"Not seen: {line}" for line in self.unread),
        ]
        return "\n".join(map(printable, lines))

    def to_json(self) -> Json:
        found = self.finding
        return {
            "kind": self.kind,
            "namespace": self.namespace,
            "name": self.name,
            "state": self.state,
            "cause": str(found.cause),
            "summary": found.summary,
            "details": list(found.details),
            "fix": found.fix,
            "unread": list(self.unread),
        }


def cannot_tell(why: str, *details: str) -> Finding:
    return Finding(Cause.UNKNOWN, f"cannot tell why, as {why}", details)


def some(names: Iterable[object], most: int = SHOWN, between: str = ", ") -> str:
    """The first few, without repeats, and how many more there are."""
    unique = list(dict.fromkeys(map(str, names)))
    if len(unique) > most:
        unique[most:] = [f"{len(unique) - most} more"]
    return between.join(unique) or "none"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
