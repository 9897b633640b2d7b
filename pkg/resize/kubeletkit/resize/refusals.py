"""Why a resize was refused, where the API server's words do not say, or point elsewhere."""

import re

from kubeletkit.internal.model import Json, all_containers

TOO_MANY_CPUS = "enough allocatable resources: cpu"
UNSERVED = "resizing a pod needs Kubernetes 1.33 or later"
POD_LEVEL_UNSERVED = (
    "resizing a pod with pod-level resources needs Kubernetes 1.36 or later, "
    "with the feature gate InPlacePodLevelResourcesVerticalScaling on"
)

_CAUSES = {
    "pods with pod-level resources": POD_LEVEL_UNSERVED,
    "non-sidecar init containers are immutable": "resizing one needs Kubernetes 1.36 or later",
    "unless resizePolicy is RestartContainer": "doing so in place needs Kubernetes 1.34 or later",
    "requires features .* not available on node": "the node does not list that in its "
    "status.declaredFeatures: its kubelet is too old, or has the feature gate of that name off",
}


def cause(pod: Json, message: str) -> str | None:
    """What to add to the server's refusal to resize `pod`."""
    users = [c["name"] for c in all_containers(pod) if (c.get("resources") or {}).get("claims")]
    if users and "only cpu and memory resources" in message:
        return f"container {users[0]} uses a resource claim, which rules out a resize before 1.37"
    return next((text for words, text in _CAUSES.items() if re.search(words, message)), None)
