"""Kubernetes' resource arithmetic, as pure functions over API objects in their JSON form."""

from kubeletkit.core import Quantity
from kubeletkit.internal.model.cpuset import format_cpus, parse_cpus
from kubeletkit.internal.model.hints import Hint, numa_hints
from kubeletkit.internal.model.objects import (
    Json,
    all_containers,
    app_containers,
    init_containers,
    is_finished,
    is_sidecar,
    name,
    namespace,
    uid,
)
from kubeletkit.internal.model.resources import (
    Resources,
    Shortage,
    limits,
    pod_limits,
    pod_requests,
    qos_class,
    quantities,
    requests,
    shortage,
    total,
)

__all__ = [
    "Hint",
    "Json",
    "Quantity",
    "Resources",
    "Shortage",
    "all_containers",
    "app_containers",
    "format_cpus",
    "init_containers",
    "is_finished",
    "is_sidecar",
    "limits",
    "name",
    "namespace",
    "numa_hints",
    "parse_cpus",
    "pod_limits",
    "pod_requests",
    "qos_class",
    "quantities",
    "requests",
    "shortage",
    "total",
    "uid",
]
