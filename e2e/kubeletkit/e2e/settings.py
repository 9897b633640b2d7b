"""Which node to test, and how. Light to import: the command line builds these."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class Shape:
    """What a scenario asks of a new cluster. Gates that its release cannot switch are left out."""

    nodes: int = 1
    on: tuple[str, ...] = ()
    off: tuple[str, ...] = ()


@dataclass(frozen=True)
class Temporary:
    """A local cluster that lives for this run."""

    node: Literal["builtin", "kubelet"] = "builtin"
    kubernetes_bin: Path | None = None
    kubernetes: str | None = None
    shape: Shape = Shape()
    machine: str | None = None


@dataclass(frozen=True)
class Running:
    """A local cluster that `kubeletkit cluster up` started."""

    directory: Path


@dataclass(frozen=True)
class Foreign:
    """A node of somebody's own cluster."""

    kubeconfig: Path
    node_name: str
    image: str
    context: str | None = None
    kubelet_root: Path | None = None
    disruptive: bool = False
    restart_command: Sequence[str] = ()
    kubelet_config: Path | None = None


@dataclass(frozen=True)
class Settings:
    where: Temporary | Running | Foreign = Temporary()
    hold: float | None = None
    """Seconds that a hold lasts; by default, three of the node's status periods."""
    parallel: int = 8
    patience: float = 1.0
    """Multiplies every time after which a wait gives up."""
