"""The Node object: registering it, and pushing its status whenever that changes."""

import logging
import platform
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from kubeletkit.deviceplugin.kubelet import Counts
from kubeletkit.internal import releases
from kubeletkit.internal.kube import ApiError, Client, Informer, expected_shape, timestamp, url
from kubeletkit.internal.linux import ARCHITECTURE
from kubeletkit.internal.model import Json, Resources, quantities, uid
from kubeletkit.internal.tasks import Backoff, Signal
from kubeletkit.node.config import KubeletConfig

log = logging.getLogger(__name__)

VERSION = "v1.37.0+kubeletkit"
"""The kubelet whose behaviour the node follows."""

# Each is named after its gate. The API server sends a node only what it has declared.
_FEATURES = (
    "ExtendWebSocketsToKubelet",
    "InPlacePodLevelResourcesVerticalScaling",
    "InPlacePodVerticalScalingInitContainers",
)

_PRESSURES = {
    "MemoryPressure": ("False", "KubeletHasSufficientMemory", "this node does not measure it"),
    "DiskPressure": ("False", "KubeletHasNoDiskPressure", "this node does not measure it"),
    "PIDPressure": ("False", "KubeletHasSufficientPID", "this node does not measure it"),
}


@dataclass(frozen=True)
class NodeInfo:
    """The facts about the node that do not change while it runs."""

    name: str
    ip: str
    port: int
    boot_id: str
    capacity: Resources
    allocatable: Resources
    enforces_limits: bool
    cluster_domain: str = "cluster.local"
    features: tuple[str, ...] = ()
    simulated: bool = False


def declared_features(config: KubeletConfig, release: releases.Release) -> tuple[str, ...]:
    """What the node implements and has switched on, of what an API server of `release` knows."""
    unpinned = ["GuaranteedQoSPodCPUResize"] if config.cpu_manager_policy == "none" else []
    return tuple(releases.declared_features([*_FEATURES, *unpinned], config.feature_gates, release))


def node_status(
    info: NodeInfo, devices: Mapping[str, Counts], published: Json, *, reset: bool = False
) -> Json:
    """The status that the node should have, without times. A null removes a key.

    An extended resource that somebody else wrote into the capacity stays, and is allocatable,
    unless `reset` asks to zero it.
    """
    foreign = {
        resource: "0" if reset else amount
        for resource, amount in (published.get("capacity") or {}).items()
        if "/" in resource
    }
    withdrawn = dict.fromkeys(key for key in published.get("allocatable") or () if "/" in key)
    # The machine may have lost a size of huge pages.
    sizes = dict.fromkeys(k for k in published.get("capacity") or () if k.startswith("hugepages-"))
    capacity = info.capacity | quantities({key: n.capacity for key, n in devices.items()})
    allocatable = info.allocatable | quantities({key: n.allocatable for key, n in devices.items()})
    ready = "kubeletkit's built-in test node is ready"
    if not info.enforces_limits:
        ready += "; it cannot write cgroups, so CPU and memory limits are not enforced"
    conditions = _PRESSURES | {"Ready": ("True", "KubeletReady", ready)}
    return {
        "capacity": sizes | foreign | {key: str(amount) for key, amount in capacity.items()},
        "allocatable": sizes
        | withdrawn
        | foreign
        | {key: str(n) for key, n in allocatable.items()},
        "addresses": [
            {"type": "InternalIP", "address": info.ip},
            {"type": "Hostname", "address": info.name},
        ],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": info.port}},
        "declaredFeatures": list(info.features) or None,
        "nodeInfo": {
            "architecture": ARCHITECTURE,
            "operatingSystem": "linux",
            "osImage": "kubeletkit built-in node",
            "kernelVersion": platform.release(),
            "kubeletVersion": VERSION,
            "containerRuntimeVersion": "crun://",
            "bootID": info.boot_id,
        },
        "conditions": [
            {"type": kind, "status": status, "reason": reason, "message": message}
            for kind, (status, reason, message) in conditions.items()
        ],
    }


def covers(published: object, wanted: object) -> bool:
    """Whether a patch of `wanted` would leave `published` as it is."""
    if isinstance(wanted, dict):
        return isinstance(published, dict) and all(
            covers(published.get(key), value) for key, value in wanted.items()
        )
    if isinstance(wanted, list):
        return isinstance(published, list) and all(
            any(covers(item, value) for item in published) for value in wanted
        )
    return published == wanted


class NodeStatusManager:
    """Registers the node, and repairs the Node object whenever it or the devices change.

    `reset` is for a node that has lost its device state: what its predecessor advertised is
    zeroed once, so that no pod is scheduled for devices that may be gone.
    """

    def __init__(
        self,
        client: Client,
        info: NodeInfo,
        devices: Callable[[], Mapping[str, Counts]],
        changed: Signal,
        *,
        reset: bool,
    ) -> None:
        self._client = client
        self._info = info
        self._devices = devices
        self._changed = changed
        self._reset = reset
        self._dropped: Json = {}  # What this API server does not store, so that no write can mend.
        self._path = url("nodes", name=info.name)
        self.node: Json | None = None
        self.informer = Informer(
            client,
            url("nodes"),
            self._observe,
            max_delay=2.0,
            fieldSelector=f"metadata.name={info.name}",
        )

    async def extended_resources(self) -> Resources:
        """What others have advertised for this node, read afresh: a pod may outrun the watch."""
        node = await self._client.find(self._path) or {}
        listed = quantities(node.get("status", {}).get("capacity"))
        return {resource: amount for resource, amount in listed.items() if "/" in resource}

    async def run(self) -> None:
        """Runs until cancelled."""
        await self.informer.synced.wait()
        backoff = Backoff(most=2.0)
        announced = False
        while True:
            try:
                with expected_shape():
                    await self._push(always=not announced)
            except ApiError as error:
                if error.status != 409:  # the watch is about to bring the newer version
                    log.warning("cannot update the Node: %s", error)
                await backoff.sleep(at_least=error.retry_after or 0)
                continue
            announced = True
            backoff.reset()
            await self._changed.wait()

    def _observe(self, _old: Json | None, new: Json | None) -> None:
        self.node = new
        self._changed.set()

    async def _push(self, *, always: bool) -> None:
        node = self.node
        published = node.get("status", {}) if node else {}
        status = node_status(self._info, self._devices(), published, reset=self._reset)
        if covers(self._dropped | published, status) and not always:
            return
        now = timestamp()
        for condition in status["conditions"]:
            if not covers(published.get("conditions"), [condition]):
                condition["lastTransitionTime"] = now
            condition["lastHeartbeatTime"] = now
        if node is None:
            written = await self._client.create(url("nodes"), self._new_node(status))
        else:
            # The version makes sure that what we copied from others is still what they wrote.
            metadata = {"resourceVersion": node["metadata"]["resourceVersion"]}
            status["addresses"].append({"$patch": "replace"})
            patch = {"metadata": metadata, "status": status}
            written = await self._client.patch(f"{self._path}/status", patch, "strategic")
        stored = "declaredFeatures" in written.get("status", {})
        self._dropped = {} if stored else {"declaredFeatures": status["declaredFeatures"]}
        # If the watch has brought a version meanwhile, that may be the newer one.
        if uid(written) and self.node is node:
            self.node = written
        self._reset = False

    def _new_node(self, status: Json) -> Json:
        labels = {
            "kubernetes.io/hostname": self._info.name,
            "kubernetes.io/os": "linux",
            "kubernetes.io/arch": ARCHITECTURE,
        }
        return {"metadata": {"name": self._info.name, "labels": labels}, "status": status}
