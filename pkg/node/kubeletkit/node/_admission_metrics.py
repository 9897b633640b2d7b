"""The kubelet's metrics about the pods that it admits and rejects."""

from kubeletkit.internal.metrics import Counter
from kubeletkit.internal.model import Json, all_containers, has_pod_level, qos_class

# Of the reasons that this node gives, those that a kubelet counts under their own names.
_NAMED = frozenset(
    {
        *("OutOfcpu", "OutOfmemory", "OutOfephemeral-storage", "OutOfpods"),
        *("PodOSNotSupported", "PodOSSelectorNodeLabelDoesNotMatch", "SysctlForbidden"),
        *("PodLevelResourcesNotSupported", "TopologyAffinityError", "UnexpectedAdmissionError"),
    }
)
_MODES = {
    (True, True): "pod_and_container_level",
    (True, False): "pod_level",
    (False, True): "container_level",
    (False, False): "",
}


class AdmissionMetrics:
    def __init__(self) -> None:
        self._rejections = Counter(
            "kubelet_admission_rejections_total", "Pods that the node rejected.", "reason"
        )
        self._admissions = Counter(
            "kubelet_pod_level_resources_admission_total",
            "Pods that the node admitted, by where they state their resources.",
            *("config_mode", "qos_class"),
        )
        self.families = self._rejections, self._admissions

    def admitted(self, pod: Json) -> None:
        blocks = (container.get("resources") or {} for container in all_containers(pod))
        own = any(block.get("requests") or block.get("limits") for block in blocks)
        self._admissions.add(_MODES[has_pod_level(pod), own], qos_class(pod))

    def rejected(self, reason: str) -> None:
        other = "OutOfExtendedResources" if reason.startswith("OutOf") else "Other"
        self._rejections.add(reason if reason in _NAMED else other)
