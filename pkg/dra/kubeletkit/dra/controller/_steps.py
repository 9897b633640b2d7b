"""What the controller can do next. A step that holds an object applies to that version only."""

from dataclasses import dataclass

from kubeletkit.dra.controller._world import Key
from kubeletkit.internal.model import Json

Absent = tuple[tuple[Key, str], ...]
"""Objects, with their UIDs, that seem gone. A watch may lag, so the API server is asked first."""


@dataclass(frozen=True)
class Create:
    """Create the claim of one of the subject's entries."""

    entry: str
    claim: Json


@dataclass(frozen=True)
class Record:
    """Set the subject's `status.resourceClaimStatuses`."""

    statuses: list[Json]


@dataclass(frozen=True)
class Reserve:
    claim: Json
    consumer: Json


@dataclass(frozen=True)
class Release:
    """Leave only `kept` in the subject's `reservedFor`."""

    kept: list[Json]
    deallocate: bool = False
    """Also clear the allocation, and then remove the scheduler's finalizer."""
    absent: Absent = ()


@dataclass(frozen=True)
class Unprotect:
    finalizer: str


@dataclass(frozen=True)
class Delete:
    absent: Absent = ()


@dataclass(frozen=True)
class Report:
    """Tell the subject why an entry has no claim."""

    entry: str
    cause: str


Step = Create | Record | Reserve | Release | Unprotect | Delete | Report
