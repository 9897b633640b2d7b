"""What differs between Kubernetes releases: the feature gates, and the facts that no gate tells.

Kubernetes programs refuse to start on a gate that they do not know, and our own components
implement features of releases newer than those programs. So a gate cannot go everywhere, and its
row also says which of our components act on it.
"""

import enum
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeVar

from kubeletkit.core import UsageError

T = TypeVar("T")
Release = tuple[int, int]
Ours = Literal["node", "claim-controller", "podgroups"]

OLDEST = (1, 30)
OURS = (1, 37)  # The release that our components behave as.

# The first release in which each of these holds.
DRA_V1 = (1, 34)
LOWERS_MEMORY_IN_PLACE = (1, 34)
COUNTERS_IN_OWN_SLICES = (1, 35)
RESIZE_CHECKS_NODE_SIZE = (1, 36)
RESIZE_TOLERATES_CLAIMS = (1, 37)
NATIVE_POD_GROUPS = (1, 37)

Stage = enum.Enum("Stage", "ALPHA BETA_OFF BETA STABLE DEPRECATED LOCKED REMOVED")
ALPHA, BETA_OFF, BETA, STABLE, DEPRECATED, LOCKED, REMOVED = Stage


@dataclass(frozen=True)
class Gate:
    stages: Mapping[int, Stage]
    """By the minor release in which each begins, in order."""

    ours: tuple[Ours, ...] = ("node",)
    """Our components that act on it."""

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

    def withheld_from(self, release: Release) -> bool:
        return self.backported and self.stage(release) in (None, REMOVED)


_ALL: tuple[Ours, ...] = ("node", "claim-controller", "podgroups")

GATES: Mapping[str, Gate] = {
    "AllAlpha": Gate({0: ALPHA}, fixed=False),
    "DRAAdminAccess": Gate(
        {32: ALPHA, 34: BETA, 36: LOCKED}, ("claim-controller",), backported=True
    ),
    "DRAWorkloadResourceClaims": Gate({36: ALPHA, 37: BETA_OFF}, _ALL, backported=True),
    "DisableCPUQuotaWithExclusiveCPUs": Gate(
        {33: BETA, 36: DEPRECATED, 37: LOCKED}, backported=True
    ),
    "DynamicResourceAllocation": Gate(
        {26: ALPHA, 32: BETA_OFF, 34: STABLE, 35: LOCKED}, fixed=True
    ),
    "GenericWorkload": Gate({35: ALPHA, 37: BETA_OFF}, _ALL, backported=True),
    "InPlacePodLevelResourcesVerticalScaling": Gate({35: ALPHA, 36: BETA}),
    "InPlacePodVerticalScaling": Gate({27: ALPHA, 33: BETA, 35: LOCKED}, fixed=True),
    "InPlacePodVerticalScalingExclusiveCPUs": Gate({32: ALPHA}, fixed=False),
    "InPlacePodVerticalScalingExclusiveMemory": Gate({34: ALPHA}, fixed=False),
    "InPlacePodVerticalScalingInitContainers": Gate(
        {36: BETA, 37: LOCKED}, backported=True, fixed=True
    ),
    "KubeletAllocatedPodsEndpoint": Gate({37: ALPHA}, backported=True, builtin_default=True),
    "KubeletPodResourcesDynamicResources": Gate({27: ALPHA, 34: BETA, 36: LOCKED}),
    "KubeletPodResourcesGet": Gate({27: ALPHA, 34: BETA, 36: LOCKED}),
    # The node keeps it so that a client can be tested against an old kubelet's answer.
    "KubeletPodResourcesGetAllocatable": Gate(
        {21: ALPHA, 23: BETA, 28: LOCKED, 30: REMOVED}, backported=True
    ),
    "KubeletPodResourcesListUseActivePods": Gate({34: DEPRECATED}, backported=True),
    "MemoryQoS": Gate({22: ALPHA, 37: BETA}, fixed=False),
    "PodLevelResourceManagers": Gate({36: ALPHA, 37: BETA_OFF}, fixed=False),
    "PodLevelResources": Gate({32: ALPHA, 34: BETA}),
    # The API server drops a container's device health without it.
    "ResourceHealthStatus": Gate({31: ALPHA, 36: BETA}, backported=True, builtin_default=True),
    "ResourceHealthStatusMessage": Gate({36: BETA}, backported=True),
    "SidecarContainers": Gate({28: ALPHA, 29: BETA, 33: LOCKED, 37: REMOVED}, fixed=True),
}

# What else a gate needs: a controller, and by minor release an API that is off by default.
_CONTROLLERS = {"DRADeviceTaints": "device-taint-eviction-controller"}
_APIS = {
    "DRADeviceTaints": {33: "resource.k8s.io/v1alpha3"},
    "GenericWorkload": {37: "scheduling.k8s.io/v1beta1"},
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


def is_on(name: str, gates: Mapping[str, bool] | None = None) -> bool:
    """Whether one of our components, having been given `gates`, has this gate on."""
    gate = GATES[name]
    return (gates or {}).get(name, gate.default(OURS) if gate.fixed is None else gate.fixed)


def with_defaults(gates: Mapping[str, bool], node: str | None) -> dict[str, bool]:
    """Returns the gates in force, given the user's."""
    defaults = {name: True for name, gate in GATES.items() if gate.builtin_default}
    return {**(defaults if node == "builtin" else {}), **gates}


def for_kubernetes(gates: Mapping[str, bool], release: Release) -> dict[str, bool]:
    """Returns the gates for the API server, scheduler, controller manager and real kubelet."""
    return {name: on for name, on in gates.items() if not _gate(name).withheld_from(release)}


def for_ours(gates: Mapping[str, bool], component: Ours) -> dict[str, bool]:
    """Returns the gates for one of our own components."""
    return {name: on for name, on in gates.items() if component in _gate(name).ours}


def controllers(gates: Mapping[str, bool]) -> list[str]:
    """Returns what the controller manager must also run for these gates."""
    return [controller for name, controller in _CONTROLLERS.items() if gates.get(name)]


def apis(gates: Mapping[str, bool], release: Release) -> list[str]:
    """Returns what the API server must also serve for these gates."""
    needed = (_in_force(versions, release) for name, versions in _APIS.items() if gates.get(name))
    return list(filter(None, needed))


def check_known(gates: Mapping[str, bool], release: Release, node: str | None) -> None:
    """Refuses a gate that no component of the cluster would act on."""
    for name, on in gates.items() if node != "builtin" else ():
        if _gate(name).withheld_from(release) and on != _gate(name).default(release):
            raise UsageError(
                f"Kubernetes {release[0]}.{release[1]} has no feature gate {name}; "
                "the built-in node has it"
            )


def check_gates(gates: Mapping[str, bool]) -> None:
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


def gates_flag(gates: Mapping[str, bool]) -> list[str]:
    """Returns the command-line argument for these gates, or nothing if there are none."""
    text = ",".join(f"{name}={str(on).lower()}" for name, on in sorted(gates.items()))
    return [f"--feature-gates={text}"] if text else []
