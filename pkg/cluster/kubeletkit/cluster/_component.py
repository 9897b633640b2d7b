"""The vocabulary in which a cluster is declared.

A `Setup` holds every fact about one cluster. A function from it to a `Component` declares one
process, and does no I/O. The supervisor starts what is declared, and after a change of options
restarts exactly the components whose declaration differs.
"""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from kubeletkit.cluster._folder import Folder
from kubeletkit.cluster._options import ClusterOptions, to_json
from kubeletkit.internal import releases

NODE_NAME = "kubeletkit"
# The API server will not proxy to loopback, so the node advertises an address that is reserved
# for documentation, and the egress relay takes connections to where the node really listens.
NODE_IP = "192.0.2.1"
SERVICE_RANGE = "10.96.0.0/16"
SERVICE_IP = "10.96.0.1"

# Each is a free port on loopback, chosen when the cluster starts.
PORTS = ("apiserver", "node", "podgroups")


@dataclass(frozen=True)
class Setup:
    id: str
    folder: Folder
    options: ClusterOptions
    kubernetes_version: str
    programs: Mapping[str, str]
    ports: Mapping[str, int]
    cgroups: Mapping[str, str]
    """The node's cgroup by hierarchy. Empty where limits cannot be enforced."""

    on_overlay: bool
    """Whether the folder is on an overlay file system, as in a container."""

    keep_folder: bool
    """Whether the folder was there before the cluster, and so outlives it."""

    @property
    def release(self) -> releases.Release:
        major, minor, _ = self.kubernetes_version.split(".")
        return int(major), int(minor)

    @property
    def server(self) -> str:
        return f"https://127.0.0.1:{self.ports['apiserver']}"

    @property
    def gates(self) -> dict[str, bool]:
        return releases.with_defaults(self.options.feature_gates, self.options.node)

    @property
    def kubernetes_gates(self) -> dict[str, bool]:
        return releases.for_kubernetes(self.gates, self.release)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"folder": str(self.folder.path), "options": to_json(self.options)}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        values = {name: data[name] for name in cls.__dataclass_fields__}
        values["folder"] = Folder(Path(data["folder"]))
        values["options"] = ClusterOptions(**data["options"])
        values["cgroups"] = {name: os.fspath(path) for name, path in data["cgroups"].items()}
        return cls(**values)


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
class Undone:
    """Holds once the object at `path`, if there is one, is deleted or else has this JSON patch."""

    path: str
    patch: Sequence[Mapping[str, Any]] | None = None


Condition = Listens | Answers | Exists | Undone

API_READY = Answers("/readyz")
NODE_READY = Answers(f"/api/v1/nodes/{NODE_NAME}", condition="Ready")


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
    on_node: bool = False
    """Whether it runs inside the node's namespaces."""

    grace: float = 5.0
    """Seconds between SIGTERM and SIGKILL."""


def python(module: str, *arguments: object) -> tuple[str, ...]:
    """Returns the command that runs a module in the environment that started the cluster."""
    return (sys.executable, "-P", "-m", module, *map(str, arguments))
