"""The options of the CPU and topology policies, as keyword arguments for `KubeletConfig`."""

from collections.abc import Mapping
from typing import Any

from kubeletkit.internal.convert import unknown_key
from kubeletkit.internal.documents import Fields
from kubeletkit.machine.config import ResourceConfig

_ACROSS_CORES = "distribute-cpus-across-cores"
_ACROSS_NUMA = "distribute-cpus-across-numa"
_BY_CACHE = "prefer-align-cpus-by-uncorecache"
_BY_SOCKET = "align-by-socket"
_WHOLE_CORES = "full-pcpus-only"

# Each with its stage, unless it is stable.
_CPU_OPTIONS = {
    _WHOLE_CORES: None,
    "strict-cpu-reservation": None,
    _BY_CACHE: None,
    _ACROSS_NUMA: "Beta",
    _ACROSS_CORES: "Alpha",
    _BY_SOCKET: "Alpha",
}
_CONFLICTS = (
    (_WHOLE_CORES, _ACROSS_CORES),
    (_ACROSS_NUMA, _ACROSS_CORES),
    (_BY_CACHE, _ACROSS_CORES),
    (_BY_CACHE, _ACROSS_NUMA),
)

_CLOSEST = "prefer-closest-numa-nodes"
_MAX_NODES = "max-allowable-numa-nodes"


def cpu_options(
    fields: Fields, policy: str, topology_policy: str, gates: Mapping[str, bool]
) -> dict[str, Any]:
    options = fields.section(key := "cpuManagerPolicyOptions")
    _check_known(options, list(_CPU_OPTIONS), "CPU")
    if options.raw and policy != "static":
        raise fields.error(key, "these need cpuManagerPolicy: static")
    on = [option for option in options if options.get(option, bool, False)]
    for option in on:
        if (stage := _CPU_OPTIONS[option]) and not gates[gate := f"CPUManagerPolicy{stage}Options"]:
            raise fields.error(
                key,
                f'CPU Manager Policy {stage}-level Options not enabled, but option "{option}" '
                f"provided; turn on the feature gate {gate}",
            )
    for a, b in _CONFLICTS:
        if a in on and b in on:
            why = f"static policy options {a} and {b} can not be used at the same time"
            raise fields.error(key, why)
    if _BY_SOCKET in on and topology_policy == "single-numa-node":
        raise fields.error(
            key,
            "topology manager single-numa-node policy is incompatible with "
            f"CPUManager {_BY_SOCKET} policy option",
        )
    return {option.replace("-", "_"): True for option in on}


def topology_options(options: Fields) -> dict[str, Any]:
    _check_known(options, [_CLOSEST, _MAX_NODES], "Topology")
    least = ResourceConfig.max_allowable_numa_nodes
    if (most := options.get(_MAX_NODES, int, least)) < least:
        why = f'the minimum value of "{_MAX_NODES}" should not be less than {least}'
        raise options.error(_MAX_NODES, why)
    return {
        "prefer_closest_numa_nodes": options.get(_CLOSEST, bool, False),
        "max_allowable_numa_nodes": most,
    }


def _check_known(options: Fields, known: list[str], manager: str) -> None:
    for option in options:
        if option not in known:
            advice = unknown_key(known, option).removeprefix("unknown key")
            raise options.error(option, f"unknown {manager} Manager Policy option{advice}")
