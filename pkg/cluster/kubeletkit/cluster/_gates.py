"""From the feature gates that a user chose to those that a cluster's components are given.

Kubernetes programs stop on a locked gate, and on a gate that is on while one that it needs is off,
even if it is only on by default. What the user left open is completed so that this cannot happen,
and what the user asked for outright is refused before anything starts.
"""

from kubeletkit.core import UsageError
from kubeletkit.internal.releases import (
    BETA_OFF,
    GATES,
    LOCKED,
    Gates,
    Release,
    has,
    release_text,
)

_DRA = "DynamicResourceAllocation"


def complete(chosen: Gates, release: Release, node: str | None) -> dict[str, bool]:
    """Adds the cluster's own defaults, and what follows from the chosen gates."""
    gates = {name: True for name, gate in GATES.items() if gate.builtin_default}
    gates = gates if node == "builtin" else {}
    if GATES[_DRA].stage(release) is BETA_OFF:  # Half of what a cluster is here for.
        gates[_DRA] = True
    for name, gate in GATES.items():
        if not (gate.is_known_to(release) or gate.backported):
            continue
        needs = _needs(name, release)
        if chosen.get(name):
            gates |= {need: True for need in needs if not has(need, release)}
        elif has(name, release, gates) and any(chosen.get(need) is False for need in needs):
            gates[name] = False
    return gates | dict(chosen)


def for_kubernetes(gates: Gates, release: Release, node: str | None) -> dict[str, bool]:
    """Returns those for the API server, scheduler, controller manager and real kubelet."""
    withheld = {name for name, gate in GATES.items() if gate.withheld_from(release)}
    withheld |= _of_the_layer(release, node)
    return {name: on for name, on in gates.items() if name not in withheld}


def check(chosen: Gates, release: Release, node: str | None) -> None:
    """Refuses listed gates that a component would stop on, or that none would act on."""
    kubernetes = f"Kubernetes {release_text(release)}"
    layer = _of_the_layer(release, node)
    for name, on in chosen.items():
        if not (gate := GATES.get(name)):
            continue
        if not gate.is_known_to(release):
            if not gate.backported:
                later = f"; it comes in 1.{min(gate.stages)}" if not gate.stage(release) else ""
                raise UsageError(f"{kubernetes}: unrecognized feature gate: {name}{later}")
            if node != "builtin" and on != gate.default(release):
                raise UsageError(
                    f"{kubernetes} has no feature gate {name}; the built-in node has it"
                )
        if not on and gate.stage(release) is LOCKED:
            raise UsageError(
                f"{kubernetes}: cannot set feature gate {name} to false, feature is locked to true"
            )
        needs = _needs(name, release) if on else set()
        off = sorted(need for need in needs if chosen.get(need) is False)
        if off and has("GateDependencies", release):
            raise UsageError(
                f"{name} is enabled, but depends on features that are disabled: [{' '.join(off)}]"
            )
        if name not in layer and needs & layer:
            raise UsageError(
                f"{name} needs {kubernetes}'s own PodGroups, and beside the built-in node the "
                "PodGroup layer takes their place; use the real kubelet, or Kubernetes 1.37"
            )


def _needs(name: str, release: Release) -> set[str]:
    """The gates that one needs, however indirectly, of those that can be set on this release."""
    direct = GATES[name].needs
    known = {need for need in direct if GATES[need].is_known_to(release) or GATES[need].backported}
    return known.union(*(_needs(need, release) for need in direct))


def _of_the_layer(release: Release, node: str | None) -> set[str]:
    """The PodGroup layer's gates. In Kubernetes they would start an older, rival API."""
    if node != "builtin" or has("NativePodGroups", release):
        return set()
    return {name for name, gate in GATES.items() if "podgroups" in gate.ours}
