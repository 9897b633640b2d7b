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

    ours: tuple[Ours, ...]
    """Our components that implement it."""

    builtin_default: bool = False
    """Whether it is switched on beside the built-in node, unless the user says otherwise."""


# A gate that is not listed goes to the Kubernetes programs alone, and they judge it.
GATES: Mapping[str, Gate] = {
    "DRAAdminAccess": Gate((1, 32), ("claim-controller",)),
    "DRAWorkloadResourceClaims": Gate((1, 36), ("node", "claim-controller", "podgroups")),
    "GenericWorkload": Gate((1, 35), ("node", "claim-controller", "podgroups")),
    "KubeletAllocatedPodsEndpoint": Gate((1, 37), ("node",), builtin_default=True),
    "ResourceHealthStatus": Gate((1, 31), ("node",), builtin_default=True),
    "ResourceHealthStatusMessage": Gate((1, 36), ("node",)),
}

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9]{0,127}")


def with_defaults(gates: Mapping[str, bool], node: str | None) -> dict[str, bool]:
    """Returns the gates in force, given the user's."""
    defaults = {name: True for name, gate in GATES.items() if gate.builtin_default}
    return {**(defaults if node == "builtin" else {}), **gates}


def for_kubernetes(gates: Mapping[str, bool], release: Release) -> dict[str, bool]:
    """Returns the gates for the API server, scheduler, controller manager and real kubelet."""
    return {
        name: on for name, on in gates.items() if name not in GATES or GATES[name].since <= release
    }


def for_ours(gates: Mapping[str, bool], component: Ours) -> dict[str, bool]:
    """Returns the gates for one of our own components."""
    return {
        name: on for name, on in gates.items() if name in GATES and component in GATES[name].ours
    }


def check_known(gates: Mapping[str, bool], release: Release, node: str | None) -> None:
    """Refuses a gate that is switched on where no component would act on it."""
    for name, on in gates.items():
        if on and node != "builtin" and name in GATES and GATES[name].since > release:
            raise UsageError(
                "the feature gate {} needs the built-in node or Kubernetes {}.{}, "
                "and this is {}.{}".format(name, *GATES[name].since, *release)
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
