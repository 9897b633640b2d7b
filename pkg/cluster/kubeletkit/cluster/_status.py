"""What a cluster reports about itself."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ComponentStatus:
    """One supervised process. `pid` is as the caller sees it, and None while it is not running."""

    name: str
    pid: int | None
    restarts: int


@dataclass(frozen=True)
class ClusterStatus:
    """A snapshot. `running` is False where only the folder of a killed cluster is left."""

    running: bool
    api_ready: bool = False
    node_ready: bool = False
    components: tuple[ComponentStatus, ...] = ()
