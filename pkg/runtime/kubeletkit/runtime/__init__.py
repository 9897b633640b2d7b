"""What the node asks of a container runtime, in the words of the CRI.

The node decides: it resolves images, variables and volumes, and says when to start and stop. The
runtime carries that out and remembers the outcome. It reads a pod only for its namespaces, security
context and terminal, and never talks to the API server. `crun.CrunRuntime` implements it.
"""

import socket
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, Self

from kubeletkit.core import KubeletKitError
from kubeletkit.images.store import Image
from kubeletkit.internal.cdi import ContainerEdits, Mount
from kubeletkit.internal.cgroups.limits import Limits
from kubeletkit.internal.model import Json

if TYPE_CHECKING:
    from kubeletkit.runtime.execution import Execution

STDIN, STDOUT, STDERR = range(3)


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
    log_path: str = field(default="", compare=False)

    @property
    def running(self) -> bool:
        return self.exit_code is None


@dataclass(frozen=True, slots=True)
class RunContainerOptions:
    """What the node's managers decided for a container, beyond its spec."""

    edits: ContainerEdits = field(default_factory=ContainerEdits)
    """From device plugins. The pod's own variables win over these, and CDI's over both."""
    cdi_devices: Sequence[str] = ()
    annotations: Mapping[str, str] = field(default_factory=dict)
    limits: Limits = field(default_factory=Limits)
    cpus: frozenset[int] | None = None
    mems: frozenset[int] | None = None
    """The NUMA nodes whose memory it may use."""
    hugepages: Mapping[int, int] = field(default_factory=dict)
    """The most bytes of huge pages, by the bytes in a page."""


@dataclass(frozen=True, slots=True)
class NetworkConfig:
    """How pods join a cluster's network. Without one, they have only loopback."""

    node: Path
    """The node's network namespace."""
    plugins: Path
    cni: Json
    """The configuration of the plugin that links a pod to the node."""
    alone: bool
    """Whether this is the only node. Then `hostNetwork` means the machine's, and not `node`."""


@dataclass(frozen=True, slots=True)
class SandboxConfig:
    pod: Json
    hostname: str
    etc_hosts: Callable[[], str]
    """Called once the pod has its address."""
    resolv_conf: str
    limits: Limits
    relay: tuple[str, int]
    """A host and port that a pod with its own network reaches at that port of its loopback."""
    hugepages: Mapping[int, int] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class ContainerConfig:
    pod: Json
    container: Json
    image: Image
    args: Sequence[str]
    env: Mapping[str, str]
    mounts: Sequence[Mount]
    oom_score_adj: int
    options: RunContainerOptions


class StartFailure(KubeletKitError):
    """No container was made. `reason` is the kubelet's word for it; a retry may succeed."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason

    @classmethod
    def config(cls, message: str) -> Self:
        return cls("CreateContainerConfigError", message)

    @classmethod
    def create(cls, message: str) -> Self:
        return cls("CreateContainerError", message)


class Console(Protocol):
    """The streams of a process in a container. A terminal's output is all STDOUT."""

    async def copy_output(self, send: Callable[[int, bytes], Awaitable[None]]) -> None:
        """Call `send` with STDOUT or STDERR and what came on it, until the output ends."""

    async def write(self, data: bytes) -> None:
        """Input that the process no longer takes is dropped."""

    async def close_input(self) -> None: ...

    def resize(self, columns: int, rows: int) -> None: ...


def closes_input(container: Json) -> bool:
    """Whether a container's input ends with that of the first client. A terminal's never does."""
    return bool(container.get("stdinOnce") and not container.get("tty"))


class Runtime(AbstractAsyncContextManager[object], Protocol):
    """Entering adopts the containers that exist; leaving lets them run on.

    A sandbox is named by its pod's UID. A call about what has gone already does nothing.
    """

    enforces_limits: bool
    rootless: bool
    """Every container and file has the one user and group that the node has."""

    def list_pod_sandboxes(self) -> set[str]:
        """All that have not been removed, even from before a restart of the node."""

    async def run_pod_sandbox(self, config: SandboxConfig) -> None:
        """Make the pod's cgroup and namespaces, or adopt them. Raises `StartFailure`."""

    async def stop_pod_sandbox(self, uid: str) -> None:
        """Kill what still runs, and delete the pod's directory in memory. Logs and records stay."""

    async def remove_pod_sandbox(self, uid: str) -> None:
        """Stop it, and delete the pod's directory on disk too."""

    async def create_tmpfs(self, path: Path, size: int) -> None:
        """Make `path`, in a pod's directory in memory, hold `size` bytes at most. May repeat."""

    async def create_hugetlbfs(self, path: Path, page_size: int) -> None:
        """Likewise, make the files in `path` consist of huge pages."""

    def pod_ip(self, uid: str) -> str | None:
        """The address of a sandbox that is up, if it has a network of its own with one."""

    def list_containers(self, uid: str, name: str) -> list[Container]:
        """The last two runs, oldest first."""

    async def start_container(self, config: ContainerConfig) -> Container:
        """Raises `StartFailure`, but a program that cannot be executed is a run that has ended.

        An ephemeral container joins the PID namespace of its `targetContainerName`.
        """

    async def stop_container(self, container: Container, grace: float) -> None:
        """Ask it to stop, and kill it after `grace` seconds. Returns once it has ended."""

    async def wait_container(self, container: Container) -> None:
        """Return once it has ended, and its log is complete."""

    def exec(
        self, container: Container, command: Sequence[str], *, stdin: bool, tty: bool
    ) -> AbstractAsyncContextManager["Execution"]:
        """Run `command` in it. Leaving the block kills the command and all that it started."""

    async def exec_sync(self, container: Container, command: Sequence[str]) -> tuple[int, bytes]:
        """Run `command` to its end. Returns its exit code, and the start of what it printed.

        Raises `KubeletKitError` if it cannot be started. Cancelling kills all that it started.
        """

    def attach_container(self, container: Container) -> AbstractAsyncContextManager[Console]:
        """The streams of its own process, from now on. Raises `OSError` if it has ended."""

    def open_socket(self, uid: str, family: int = socket.AF_INET) -> socket.socket:
        """A TCP socket in the pod's network, not yet connected and never blocking.

        Raises `OSError` if the sandbox is not up. `connections` makes streams of it.
        """

    async def update_resources(self, uid: str, name: str | None, limits: Limits) -> None:
        """Set the limits of a running container, or of the whole pod for None."""

    def update_cpuset(self, uid: str, name: str, cpus: frozenset[int]) -> None: ...

    def memory_usage(self, uid: str, name: str | None) -> int | None:
        """Bytes that a container, or the pod, uses. None if unknown; 0 if nothing is enforced."""
