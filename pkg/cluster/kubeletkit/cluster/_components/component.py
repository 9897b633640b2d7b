"""What a cluster's processes are declared with: a component, and the conditions that it awaits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

SERVICE_RANGE = "10.96.0.0/16"
SERVICE_IP = "10.96.0.1"
DNS_IP = "10.96.0.10"
DOMAIN = "cluster.local"
POD_RANGE = "10.244.0.0/16"


@dataclass(frozen=True)
class Listens:
    """Holds once a unix socket (a path) or a port on loopback accepts connections."""

    address: Path | int


@dataclass(frozen=True)
class Answers:
    """Holds once a GET of this path on the API server succeeds, with `condition` True if named."""

    path: str
    condition: str | None = None


@dataclass(frozen=True)
class Exists:
    """Holds once `body` is in the API server's collection at `path`. Creates it if need be."""

    path: str
    body: Mapping[str, Any]


@dataclass(frozen=True)
class Withdrawn:
    """Holds once the object at `path`, if there is one, is deleted or else has this JSON patch."""

    path: str
    patch: Sequence[Mapping[str, Any]] | None = None


Condition = Listens | Answers | Exists | Withdrawn

API_READY = Answers("/readyz")


@dataclass(frozen=True, kw_only=True)
class Component:
    """One supervised process. It logs to stderr, stops on SIGTERM, and is restarted if it exits."""

    name: str
    command: tuple[str, ...]
    files: Mapping[Path, str] = field(default_factory=dict)
    """Written before each start."""

    leftovers: tuple[Path, ...] = ()
    """Deleted before each start, since a run that was killed leaves them in the way."""

    after: tuple[Condition, ...] = ()
    """Awaited in order before each start."""

    ready: tuple[Condition, ...] = ()
    """Awaited in order before a start or restart counts as done."""

    directory: Path = Path("/")
    on_node: str | None = None
    """The node in whose sandbox it runs."""

    network: str | None = None
    """For one that runs in no sandbox: the network that it joins in place of the machine's."""

    demand: str | None = None
    """If set, it starts only once this has been asked for, and nothing waits for it."""

    follows: str | None = None
    """A component that it is restarted with, unless that one merely crashed."""

    grace: float = 5.0
    """Seconds between SIGTERM and SIGKILL."""
