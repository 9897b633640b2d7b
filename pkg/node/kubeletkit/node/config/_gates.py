"""The feature gates that bear on this node, with their defaults in Kubernetes 1.37."""

import difflib
import logging

from kubeletkit.internal.documents import Fields
from kubeletkit.node.config._values import not_implemented

_log = logging.getLogger(__name__)

_SWITCHABLE = {
    "DRAWorkloadResourceClaims": False,
    "DisableCPUQuotaWithExclusiveCPUs": True,
    "GenericWorkload": False,
    "KubeletAllocatedPodsEndpoint": False,
    "KubeletPodResourcesDynamicResources": True,
    "KubeletPodResourcesGet": True,
    # Long gone upstream. It stays so that a client can be tested against an old kubelet's answer.
    "KubeletPodResourcesGetAllocatable": True,
    "KubeletPodResourcesListUseActivePods": True,
    "ResourceHealthStatus": True,
    "ResourceHealthStatusMessage": True,
}

# The node implements only this value of each.
_FIXED = {
    "AllAlpha": False,
    "DynamicResourceAllocation": True,
    "InPlacePodVerticalScaling": True,
    "InPlacePodVerticalScalingExclusiveCPUs": False,
    "InPlacePodVerticalScalingExclusiveMemory": False,
    "InPlacePodVerticalScalingInitContainers": True,
    "MemoryQoS": False,
    "PodLevelResourceManagers": False,
    "SidecarContainers": True,
}

# The API server enforces these, and the node follows the pods that it is sent.
_OF_THE_API_SERVER = {
    "InPlacePodLevelResourcesVerticalScaling": True,
    "PodLevelResources": True,
}

DEFAULTS = _SWITCHABLE | _FIXED | _OF_THE_API_SERVER

_SAME_BUT_FOR_A_SLIP = 0.92


def read_gates(gates: Fields) -> dict[str, bool]:
    """The given gates that the node knows.

    Kubernetes has hundreds more, and each release changes them. So an unknown name is only
    logged, unless it looks like a slip for a known one.
    """
    known = {gate.lower(): gate for gate in DEFAULTS}
    chosen = {}
    for gate in gates:
        value = gates.get(gate, bool)
        if _FIXED.get(gate, value) != value:
            raise not_implemented(gates, gate, f"turning this gate {'on' if value else 'off'}")
        if gate in DEFAULTS:
            chosen[gate] = value
        elif close := difflib.get_close_matches(gate.lower(), known, 1, _SAME_BUT_FOR_A_SLIP):
            raise gates.error(gate, f"unrecognized feature gate; did you mean {known[close[0]]}?")
        else:
            _log.warning("the feature gate %r has no effect on the built-in node", gate)
    return chosen
