"""What differs between Kubernetes releases: gates, APIs, controllers, and facts that no gate tells.

`has(feature, release, gates)` answers for any of them, and `lacks` gives the reason.

Kubernetes programs refuse to start on a gate that they do not know, and our own components
implement features of releases newer than those programs. So a gate cannot go everywhere, and its
row also says which of our components act on it.

Tables that change over time are keyed by the minor release in which each value begins.
"""

import enum
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from kubeletkit.core import UsageError

T = TypeVar("T")
Release = tuple[int, int]
Gates = Mapping[str, bool]
Ours = Literal["node", "claim-controller", "podgroups", "control-plane"]

OLDEST = (1, 30)
OURS = (1, 37)  # The release that our components behave as.

# What a version without a patch number stands for.
VERSIONS = ("1.30.3", "1.31.4", "1.32.3", "1.33.4", "1.34.3", "1.35.9", "1.36.2", "1.37.3")

# Features that no gate tells of, by their first release.
FACTS: Mapping[str, Release] = {
    "CountersInOwnSlices": (1, 35),
    "DeviceHintsSkipBareNodes": (1, 36),  # The NUMA nodes that have none of a resource.
    "DistributesWithinSocket": (1, 37),  # With both CPU options: across NUMA nodes, and by socket.
    "DRAHealthStream": (1, 34),
    "DRAShareID": (1, 35),
    "DRATolerationsInAllocation": (1, 35),  # Before, a tolerated NoExecute taint evicts too.
    "DRAv1": (1, 34),
    "GateDependencies": (1, 35),
    "GetHidesFinishedPods": (1, 36),  # In the pod resources API.
    "LowersMemoryInPlace": (1, 34),
    "NativePodGroups": (1, 37),
    "ResourceAPI": (1, 32),  # In a version that our client speaks.
    "ResizeChecksAddedResources": (1, 35),
    "ResizeChecksInitPolicy": (1, 36),
    "ResizeChecksNodeSize": (1, 36),
    "ResizeConditions": (1, 33),
    "ResizeSubresource": (1, 32),
    "ResizeToleratesClaims": (1, 37),
}

Stage = enum.Enum("Stage", "ALPHA BETA_OFF BETA STABLE DEPRECATED LOCKED REMOVED")
ALPHA, BETA_OFF, BETA, STABLE, DEPRECATED, LOCKED, REMOVED = Stage


@dataclass(frozen=True)
class Gate:
    stages: Mapping[int, Stage]

    ours: tuple[Ours, ...] = ()
    """Our components that act on it. With none, it needs something that our node lacks."""

    needs: tuple[str, ...] = ()
    """The gates that must be on if it is."""

    backported: bool = False
    """Ours offer it on any release, so it is kept from Kubernetes programs that lack it."""

    fixed: bool | None = None
    """The only value that the built-in node implements."""

    builtin_default: bool = False
    """Whether it is switched on beside the built-in node, unless the user says otherwise."""

    def stage(self, release: Release) -> Stage | None:
        return _in_force(self.stages, release)

    def default(self, release: Release) -> bool:
        """A feature that has yet to come is off, and one whose gate has gone is on."""
        return self.stage(release) not in (None, ALPHA, BETA_OFF)

    def is_known_to(self, release: Release) -> bool:
        return self.stage(release) not in (None, REMOVED)

    def withheld_from(self, release: Release) -> bool:
        return self.backported and not self.is_known_to(release)


_NODE: tuple[Ours, ...] = ("node",)
_ALL: tuple[Ours, ...] = ("node", "claim-controller", "podgroups")
_ANY_NODE: tuple[Ours, ...] = ("control-plane",)  # Kubernetes' own programs do all the work.
_DRA = ("DynamicResourceAllocation",)
_RESIZE = ("InPlacePodVerticalScaling",)
_DECLARED = ("NodeDeclaredFeatures",)
_POD_LEVEL = ("PodLevelResources",)
_GROUPS = ("GenericWorkload",)
_DEVICE_STATUS = (*_DRA, "DRAResourceClaimDeviceStatus")

GATES: Mapping[str, Gate] = {
    "AllAlpha": Gate({0: ALPHA}, _NODE, fixed=False),
    # Dynamic resource allocation
    "DynamicResourceAllocation": Gate(
        {26: ALPHA, 32: BETA_OFF, 34: STABLE, 35: LOCKED}, _NODE, fixed=True
    ),
    "DRAAdminAccess": Gate(
        {32: ALPHA, 34: BETA, 36: LOCKED}, ("claim-controller",), _DRA, backported=True
    ),
    "DRAConsumableCapacity": Gate({34: ALPHA, 36: BETA}, _ANY_NODE, _DRA),
    "DRADerivedAttributes": Gate({37: ALPHA}, _ANY_NODE, _DRA),
    "DRADeviceBindingConditions": Gate({34: ALPHA, 36: BETA}, _ANY_NODE, _DEVICE_STATUS),
    "DRADeviceCompatibilityGroups": Gate({37: ALPHA}, _ANY_NODE, _DRA),
    "DRADeviceTaintRules": Gate(
        {35: ALPHA, 36: BETA_OFF, 37: STABLE}, _ANY_NODE, ("DRADeviceTaints",)
    ),
    "DRADeviceTaints": Gate({33: ALPHA, 36: BETA, 37: STABLE}, _ANY_NODE, _DRA),
    "DRAExtendedResource": Gate({34: ALPHA, 36: BETA, 37: LOCKED}, _NODE, _DRA),
    "DRAFractionalCapacityRange": Gate({37: BETA}, _ANY_NODE, ("DRAConsumableCapacity",)),
    "DRAListTypeAttributes": Gate({36: ALPHA}, _ANY_NODE, _DRA),
    "DRANodeAllocatableResources": Gate({36: ALPHA}, needs=_DRA),
    "DRAOptionalNodeOperations": Gate({37: ALPHA}, needs=_DRA),
    "DRAPartitionableDevices": Gate({33: ALPHA, 36: BETA}, _ANY_NODE, _DRA),
    "DRAPartitionableDevicesType": Gate({37: ALPHA}, _ANY_NODE, _DRA),
    "DRAPrioritizedList": Gate({33: ALPHA, 34: BETA, 36: STABLE, 37: LOCKED}, _ANY_NODE, _DRA),
    "DRAResourceClaimDeviceStatus": Gate({32: ALPHA, 33: BETA, 37: LOCKED}, _ANY_NODE),
    "DRAResourceClaimGranularStatusAuthorization": Gate({36: BETA}, _ANY_NODE, _DEVICE_STATUS),
    "DRAResourcePoolStatus": Gate({36: ALPHA}, _ANY_NODE, _DRA),
    "DRASchedulerFilterTimeout": Gate({34: BETA}, _ANY_NODE, _DRA),
    # The API server drops a container's device health without it.
    "ResourceHealthStatus": Gate(
        {31: ALPHA, 36: BETA}, _NODE, _DRA, backported=True, builtin_default=True
    ),
    "ResourceHealthStatusMessage": Gate(
        {36: BETA}, _NODE, ("ResourceHealthStatus",), backported=True
    ),
    # Groups of pods
    "GenericWorkload": Gate({35: ALPHA, 37: BETA_OFF}, _ALL, backported=True),
    "DRAWorkloadResourceClaims": Gate(
        {36: ALPHA, 37: BETA_OFF}, _ALL, (*_DRA, *_GROUPS), backported=True
    ),
    "GangScheduling": Gate({35: ALPHA, 37: REMOVED}, _ANY_NODE, _GROUPS),
    "TopologyAwareWorkloadScheduling": Gate({36: ALPHA}, _ANY_NODE, _GROUPS),
    "WorkloadAwarePreemption": Gate({36: ALPHA, 37: REMOVED}, _ANY_NODE, ("GangScheduling",)),
    "WorkloadWithJob": Gate({36: ALPHA}, _ANY_NODE, _GROUPS),
    # Resize and pod-level resources
    "InPlacePodVerticalScaling": Gate({27: ALPHA, 33: BETA, 35: LOCKED}, _NODE, fixed=True),
    "InPlacePodLevelResourcesVerticalScaling": Gate(
        {35: ALPHA, 36: BETA}, _NODE, (*_RESIZE, *_POD_LEVEL, *_DECLARED)
    ),
    "InPlacePodVerticalScalingExclusiveCPUs": Gate({32: ALPHA}, _NODE, _RESIZE, fixed=False),
    "InPlacePodVerticalScalingExclusiveMemory": Gate({34: ALPHA}, _NODE, _RESIZE, fixed=False),
    "InPlacePodVerticalScalingInitContainers": Gate(
        {36: BETA, 37: LOCKED}, _NODE, (*_RESIZE, *_DECLARED), backported=True
    ),
    "InPlacePodVerticalScalingMemoryBackedVolumes": Gate({37: ALPHA}, needs=_RESIZE),
    "InPlacePodVerticalScalingSchedulerPreemption": Gate({37: ALPHA}, needs=_RESIZE),
    "PodLevelResourceManagers": Gate({36: ALPHA, 37: BETA_OFF}, _NODE, _POD_LEVEL, fixed=False),
    "PodLevelResources": Gate({32: ALPHA, 34: BETA}, _NODE),
    "PodLevelResourcesFixDefaulting": Gate({37: BETA}, needs=_POD_LEVEL),
    "PodLevelResourcesFixKubeletQOSClass": Gate({37: BETA}, needs=_POD_LEVEL),
    "PodObservedGenerationTracking": Gate({33: ALPHA, 34: BETA, 35: LOCKED}),
    # The kubelet's APIs
    "AuthorizePodWebsocketUpgradeCreatePermission": Gate({35: BETA}),
    "ExtendWebSocketsToKubelet": Gate({36: BETA}, _NODE, _DECLARED),
    "KubeletAllocatedPodsEndpoint": Gate({37: ALPHA}, _NODE, backported=True, builtin_default=True),
    "KubeletPodResourcesDynamicResources": Gate({27: ALPHA, 34: BETA, 36: LOCKED}, _NODE),
    "KubeletPodResourcesGet": Gate({27: ALPHA, 34: BETA, 36: LOCKED}, _NODE),
    # The node keeps it so that a client can be tested against an old kubelet's answer.
    "KubeletPodResourcesGetAllocatable": Gate(
        {21: ALPHA, 23: BETA, 28: LOCKED, 30: REMOVED}, _NODE, backported=True
    ),
    "KubeletPodResourcesListUseActivePods": Gate({34: DEPRECATED}, _NODE, backported=True),
    "PodsAPI": Gate({36: ALPHA, 37: BETA}),
    "TranslateStreamCloseWebsocketRequests": Gate({29: ALPHA, 30: BETA}),
    # The rest of the node
    "ContainerRestartRules": Gate({34: ALPHA, 35: BETA}),
    "CPUManagerPolicyAlphaOptions": Gate({23: ALPHA}, _NODE),
    "CPUManagerPolicyBetaOptions": Gate({23: BETA}, _NODE),
    "DisableCPUQuotaWithExclusiveCPUs": Gate(
        {33: BETA, 36: DEPRECATED, 37: LOCKED}, _NODE, backported=True
    ),
    "KubeletInUserNamespace": Gate({22: ALPHA, 37: BETA}),
    "MemoryQoS": Gate({22: ALPHA, 37: BETA}, _NODE, fixed=False),
    "NodeDeclaredFeatures": Gate({35: ALPHA, 36: BETA, 37: LOCKED}, _NODE),
    "RestartAllContainersOnContainerExits": Gate(
        {35: ALPHA, 36: BETA}, needs=("ContainerRestartRules", *_DECLARED)
    ),
    "SidecarContainers": Gate({28: ALPHA, 29: BETA, 33: LOCKED, 37: REMOVED}, _NODE, fixed=True),
    "UserNamespacesHostNetworkSupport": Gate({35: ALPHA}, needs=_DECLARED),
}

_RESOURCE, _SCHEDULING = "resource.k8s.io/", "scheduling.k8s.io/"

# The newest version of each kind. Slices, classes and templates go with ResourceClaim.
_KINDS = {
    "ResourceClaim": (_RESOURCE, {32: "v1beta1", 33: "v1beta2", 34: "v1"}),
    "DeviceTaintRule": (_RESOURCE, {33: "v1alpha3", 36: "v1beta2", 37: "v1"}),
    "Workload": (_SCHEDULING, {35: "v1alpha1", 36: "v1alpha2", 37: "v1beta1"}),
    "PodGroup": (_SCHEDULING, {36: "v1alpha2", 37: "v1beta1"}),
}

# The alpha and beta versions that a gate needs, which an API server serves only when told to.
_APIS: Mapping[str, tuple[str, Mapping[int, str]]] = {
    "DynamicResourceAllocation": (
        _RESOURCE,
        {26: "v1alpha2", 31: "v1alpha3", 32: "v1beta1", 33: "v1beta1 v1beta2", 34: ""},
    ),
    "DRADeviceTaints": (_RESOURCE, {33: "v1alpha3", 35: ""}),
    "DRADeviceTaintRules": (_RESOURCE, {35: "v1alpha3", 36: "v1beta2", 37: ""}),
    "DRAResourcePoolStatus": (_RESOURCE, {36: "v1alpha3"}),
    "GenericWorkload": _KINDS["Workload"],
}

# These switch on gates that no row here lists, so they need every API of their stage.
_WHOLE_STAGES = {"AllAlpha": "api/alpha", "AllBeta": "api/beta"}

_CONTROLLERS = {
    "DRADeviceTaints": {33: "device-taint-eviction-controller"},
    "DRAResourcePoolStatus": {36: "resourcepoolstatusrequest-controller"},
    "GenericWorkload": {36: "podgroup-protection-controller"},
}

# From 1.35 a kubelet refuses cgroup v1 without this.
_KUBELET_SETTINGS: Mapping[int, Mapping[str, Any]] = {31: {"failCgroupV1": False}}

# Names for a Node's `status.declaredFeatures`, and the minor releases that ask for them.
_DECLARED_FEATURES = {
    "DRANodeAllocatableResources": {37: True},
    "DRAOptionalNodeOperations": {37: True},
    "ExtendWebSocketsToKubelet": {36: True},
    "GuaranteedQoSPodCPUResize": {35: True, 36: False},
    "InPlacePodLevelResourcesVerticalScaling": {35: True},
    "InPlacePodVerticalScalingInitContainers": {36: True},
    "InPlacePodVerticalScalingMemoryBackedVolumes": {37: True},
    "RestartAllContainersOnContainerExits": {35: True},
    "UserNamespacesHostNetworkSupport": {36: True},
    "VolumeBindMountOptions": {37: True},
}

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9]{0,127}")


def _in_force(by_minor: Mapping[int, T], release: Release) -> T | None:
    begun = [value for minor, value in by_minor.items() if (1, minor) <= release]
    return begun[-1] if begun else None


def _gate(name: str) -> Gate:
    """An unlisted gate goes to the Kubernetes programs and the node, and they judge it."""
    return GATES.get(name, Gate({}))


def parse_release(version: str) -> Release:
    """The release of a version such as `v1.34.3+k3s1`."""
    if not (match := re.match(r"v?1\.([0-9]{1,4})\b", version)):
        raise UsageError(f"{version!r} is not a Kubernetes version such as '1.34' or 'v1.34.3'")
    return 1, int(match[1])


def resolve_version(text: str) -> str:
    """The full version, such as `1.37.3`, for `1.37`, `1.37.3` or `v1.37.3`."""
    if not isinstance(text, str):
        raise UsageError(f"give the Kubernetes version as text, such as '1.37', not {text!r:.40}")
    pinned = {version.rpartition(".")[0]: version for version in VERSIONS}
    match = re.fullmatch(r"v?(1\.[0-9]+)(\.(?:0|[1-9][0-9]{0,2}))?", text)
    if not match or match[1] not in pinned:
        raise unknown_version(text)
    return match[1] + match[2] if match[2] else pinned[match[1]]


def unknown_version(text: str, cause: str = "") -> UsageError:
    return UsageError(
        f"unknown Kubernetes version {text!r:.40}{cause and f' ({cause})'}; the known ones are "
        f"{', '.join(VERSIONS)}, and the other patches of those releases"
    )


def release_text(release: Release) -> str:
    return f"{release[0]}.{release[1]}"


def has(feature: str, release: Release, gates: Gates | None = None) -> bool:
    """Whether a release has one of `GATES` or `FACTS`. Gates that are not given are at default."""
    return lacks(feature, release, gates) is None


def lacks(feature: str, release: Release, gates: Gates | None = None) -> str | None:
    """Says what a release needs to have the feature, or returns None if it has it."""
    first = FACTS.get(feature) or (1, min(GATES[feature].stages))
    if release < first:
        return (
            f"needs Kubernetes {release_text(first)} or later, for {feature}; "
            f"this is {release_text(release)}"
        )
    if feature in FACTS:
        return None
    if not (gates or {}).get(feature, GATES[feature].default(release)):
        return f"needs the feature gate {feature}, which is off"
    return None


def api_version(kind: str, release: Release) -> str | None:
    """The newest `apiVersion` of a ResourceClaim, DeviceTaintRule, Workload or PodGroup."""
    group, versions = _KINDS[kind]
    return (version := _in_force(versions, release)) and group + version


def is_on(name: str, gates: Gates | None = None) -> bool:
    """Whether one of our components, having been given `gates`, has this gate on."""
    gate = GATES[name]
    return (gates or {}).get(name, gate.default(OURS) if gate.fixed is None else gate.fixed)


def declared_features(
    implemented: Iterable[str], gates: Gates, release: Release = OURS
) -> list[str]:
    """What our node declares to an API server of this release, of the features that it has."""
    return sorted(
        name
        for name in implemented
        if is_on("NodeDeclaredFeatures", gates)
        and _in_force(_DECLARED_FEATURES[name], release)
        and (name not in GATES or is_on(name, gates))
    )


def for_ours(gates: Gates, component: Ours) -> dict[str, bool]:
    """Returns the gates for one of our components. The node logs those that none acts on."""
    return {name: on for name, on in gates.items() if component in (_gate(name).ours or _NODE)}


def controllers(gates: Gates, release: Release) -> list[str]:
    """Returns what the controller manager must also run, for these gates and the default ones."""
    needed = (_in_force(_CONTROLLERS[name], release) for name in _on(_CONTROLLERS, release, gates))
    return list(filter(None, needed))


def apis(gates: Gates, release: Release) -> list[str]:
    """Returns what the API server must also serve, for these gates and the default ones."""
    return sorted(
        {
            group + version
            for group, versions in (_APIS[name] for name in _on(_APIS, release, gates))
            for version in (_in_force(versions, release) or "").split()
        }
        | {api for name, api in _WHOLE_STAGES.items() if gates.get(name)}
    )


def kubelet_settings(release: Release) -> Mapping[str, Any]:
    """Returns the part of a real kubelet's configuration that depends on its release."""
    return _in_force(_KUBELET_SETTINGS, release) or {}


def _on(names: Iterable[str], release: Release, gates: Gates) -> Iterator[str]:
    return (name for name in names if has(name, release, gates))


def check_gates(gates: Gates) -> None:
    if not isinstance(gates, Mapping):
        raise UsageError("feature gates must be a mapping from name to true or false")
    for name, on in gates.items():
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise UsageError(f"{name!r:.140} is not the name of a feature gate")
        if not isinstance(on, bool):
            raise UsageError(f"the feature gate {name} must be true or false, not {on!r:.40}")


def parse_gates(text: str) -> dict[str, bool]:
    """Reads `A=true,B=false`. A name has at most 128 letters and digits."""
    gates = {}
    for item in filter(None, map(str.strip, text.split(","))):
        name, _, value = map(str.strip, item.partition("="))
        if value.lower() not in ("true", "false"):
            raise UsageError(f"write a feature gate as NAME=true or NAME=false, not {item!r:.140}")
        gates[name] = value.lower() == "true"
    check_gates(gates)
    return gates


def gates_flag(gates: Gates) -> list[str]:
    """Returns the command-line argument for these gates, or nothing if there are none."""
    text = ",".join(f"{name}={str(on).lower()}" for name, on in sorted(gates.items()))
    return [f"--feature-gates={text}"] if text else []
