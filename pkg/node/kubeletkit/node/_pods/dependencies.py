"""What the pods' workers share."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from weakref import WeakValueDictionary

from kubeletkit.internal.kube import Client, Events, Informer
from kubeletkit.internal.tasks import Signal, Tasks
from kubeletkit.node._admission_metrics import AdmissionMetrics
from kubeletkit.node._boot import Boot
from kubeletkit.node._cm.manager import ContainerManager
from kubeletkit.node._images import NodeImages
from kubeletkit.node._node_status import NodeInfo
from kubeletkit.node._volumes.objects import ObjectCache
from kubeletkit.runtime import Runtime


class Wakeups:
    """Lets the runtime and the managers, which know a pod only by UID, wake its worker."""

    def __init__(self) -> None:
        self._signals: WeakValueDictionary[str, Signal] = WeakValueDictionary()

    def signal(self, key: str) -> Signal:
        """The signal for `key`, which exists for as long as the caller keeps it."""
        return self._signals.setdefault(key, Signal())

    def wake(self, key: str) -> None:
        if signal := self._signals.get(key):
            signal.set()

    def wake_all(self) -> None:
        for signal in self._signals.values():
            signal.set()


@dataclass(frozen=True, kw_only=True)
class Dependencies:
    client: Client
    events: Events
    runtime: Runtime
    container_manager: ContainerManager
    admissions: AdmissionMetrics
    boot: Boot
    wakeups: Wakeups
    node: NodeInfo
    images: NodeImages
    objects: ObjectCache
    services: Informer
    tasks: Tasks
    root: Path
    runtime_dir: Path
    api_server: tuple[str, int]
    cluster_dns: Sequence[str]
    shares_network: bool
    """Whether `hostNetwork` means the machine's network, which lacks the node's address."""
    longest_back_off: timedelta
    syncing: set[str] = field(default_factory=set)
    """The UIDs of the pods that are in the middle of a sync."""
