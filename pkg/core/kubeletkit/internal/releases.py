"""Which component is told about which feature gate.

Kubernetes programs refuse to start on a gate that they do not know, and our own components
implement features of releases newer than those programs. So a gate cannot go everywhere.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from kubeletkit.core import UsageError

Release = tuple[int, int]
Ours = Literal["node", "claim-controller", "podgroups"]


@dataclass(frozen=True)
class Gate:
    since: Release
    """The first release whose programs know it."""

    ours: tuple[Ours, ...] = ("node",)
    """Our components that act on it."""

    removed: Release | None = None
    """The first release whose programs no longer know it."""

    builtin_default: bool = False
    """Whether it is switched on beside the built-in node, unless the user says otherwise."""

    def known_to(self, release: Release) -> bool:
        return self.since <= release and (self.removed is None or release < self.removed)


_GROUP_CLAIMS: tuple[Ours, ...] = ("node", "claim-controller", "podgroups")

GATES: Mapping[str, Gate] = {
    "DRAAdminAccess": Gate((1, 32), ("claim-controller",)),
    "DRAWorkloadResourceClaims": Gate((1, 36), _GROUP_CLAIMS),
    "DisableCPUQuotaWithExclusiveCPUs": Gate((1, 33)),
    "GenericWorkload": Gate((1, 35), _GROUP_CLAIMS),
    "InPlacePodVerticalScalingInitContainers": Gate((1, 36)),
    "KubeletAllocatedPodsEndpoint": Gate((1, 37), builtin_default=True),
    "KubeletPodResourcesGetAllocatable": Gate((1, 21), removed=(1, 30)),
    "KubeletPodResourcesListUseActivePods": Gate((1, 34)),
    # The API server drops a container's device health without it.
    "ResourceHealthStatus": Gate((1, 31), builtin_default=True),
    "ResourceHealthStatusMessage": Gate((1, 36)),
}

# Any other gate goes to the Kubernetes programs and the node, and they judge it.
_UNLISTED = Gate((1, 0))

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9]{0,127}")


def with_defaults(gates: Mapping[str, bool], node: str | None) -> dict[str, bool]:
    """Returns the gates in force, given the user's."""
    defaults = {name: True for name, gate in GATES.items() if gate.builtin_default}
    return {**(defaults if node == "builtin" else {}), **gates}


def for_kubernetes(gates: Mapping[str, bool], release: Release) -> dict[str, bool]:
    """Returns the gates for the API server, scheduler, controller manager and real kubelet."""
    return {name: on for name, on in gates.items() if GATES.get(name, _UNLISTED).known_to(release)}


def for_ours(gates: Mapping[str, bool], component: Ours) -> dict[str, bool]:
    """Returns the gates for one of our own components."""
    return {name: on for name, on in gates.items() if component in GATES.get(name, _UNLISTED).ours}


def check_known(gates: Mapping[str, bool], release: Release, node: str | None) -> None:
    """Refuses a gate that no component of the cluster would act on."""
    for name, on in gates.items() if node != "builtin" else ():
        gate = GATES.get(name, _UNLISTED)
        # A feature that has yet to come is off, and one whose gate has gone is on.
        if not gate.known_to(release) and on == (release < gate.since):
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
