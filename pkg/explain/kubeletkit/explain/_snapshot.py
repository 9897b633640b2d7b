"""What was read of a cluster, and ways to look things up in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from kubeletkit.internal.model import Json, name, namespace
from kubeletkit.internal.model.devices import DeviceIndex
from kubeletkit.podresources.report import Report


@dataclass(frozen=True)
class Snapshot:
    """API objects. None stands for what was not read, and `unread` says why, a line each.

    Attributes:
        minor: of the API server's version.
        events: those of the pod that is explained.
        report: who holds what on that pod's node.
    """

    minor: int = 37
    nodes: Sequence[Json] | None = None
    pods: Sequence[Json] | None = None
    classes: Sequence[Json] | None = None
    slices: Sequence[Json] | None = None
    claims: Sequence[Json] | None = None
    templates: Sequence[Json] | None = None
    taint_rules: Sequence[Json] = ()
    events: Sequence[Json] | None = None
    report: Report | None = None
    unread: Sequence[str] = ()

    @cached_property
    def index(self) -> DeviceIndex:
        return DeviceIndex(self.slices or (), self.claims or (), self.taint_rules)

    def node(self, called: str) -> Json | None:
        return next((node for node in self.nodes or () if name(node) == called), None)

    def claim(self, within: str, called: str) -> Json | None:
        return next(
            (c for c in self.claims or () if (name(c), namespace(c)) == (called, within)), None
        )

    def last_event(self, *reasons: str) -> Json | None:
        found = [event for event in self.events or () if event.get("reason") in reasons]
        return max(reversed(found), key=when, default=None)


def when(event: Json) -> str:
    series = event.get("series") or {}
    return (
        series.get("lastObservedTime") or event.get("lastTimestamp") or event.get("eventTime") or ""
    )


def status(obj: Json) -> Json:
    return obj.get("status") or {}


def condition(holder: Json, kind: str) -> Json:
    """The condition of that type in a status, or an empty one."""
    return next((each for each in holder.get("conditions") or () if each["type"] == kind), {})


def full_name(obj: Json) -> str:
    return f"{namespace(obj)}/{name(obj)}"
