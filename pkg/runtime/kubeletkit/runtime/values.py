"""What the runtime takes and gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Self

from kubeletkit.core import KubeletKitError
from kubeletkit.internal.cdi import ContainerEdits
from kubeletkit.internal.cgroups import Limits
from kubeletkit.internal.model import Quantity


@dataclass(frozen=True, slots=True)
class Container:
    """One run of a container. Each restart is another, with the next `attempt`."""

    id: str
    pod_uid: str
    name: str
    attempt: int
    image: str
    """As the pod spelled it."""
    started_at: datetime
    image_id: str = ""
    finished_at: datetime | None = None
    exit_code: int | None = None
    reason: str = ""
    """Once it has ended: Completed, Error, OOMKilled, StartError, or Unknown after a reboot."""
    message: str = ""

    @property
    def running(self) -> bool:
        return self.exit_code is None


@dataclass(frozen=True, slots=True)
class Extras:
    """What the node's managers decided for a container, beyond its spec."""

    edits: ContainerEdits = field(default_factory=ContainerEdits)
    """From device plugins. The pod's own variables win over these, and CDI's over both."""
    cdi_devices: Sequence[str] = ()
    annotations: Mapping[str, str] = field(default_factory=dict)
    limits: Limits = field(default_factory=Limits)
    cpus: frozenset[int] | None = None


@dataclass(frozen=True, slots=True)
class NodeFacts:
    name: str
    ip: str
    memory: int
    """Capacity in bytes."""
    allocatable: Mapping[str, Quantity]
    """What the downward API gives for a limit that is not set."""


class StartFailure(KubeletKitError):
    """No container was made. `reason` is the kubelet's word for it; a retry may succeed."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason
        self.message = message

    @classmethod
    def config(cls, message: str) -> Self:
        return cls("CreateContainerConfigError", message)

    @classmethod
    def create(cls, message: str) -> Self:
        return cls("CreateContainerError", message)
