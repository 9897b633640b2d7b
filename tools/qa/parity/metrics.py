"""A node's resource metrics, as far as they do not depend on timing."""

import re
from fnmatch import fnmatchcase

from prometheus_client.parser import text_string_to_metric_families

from kubeletkit.e2e.harness import Node
from tools.qa.parity.subject import Observation

_RESOURCE_METRICS = (
    *("dra_", "kubelet_admission_", "kubelet_container_aligned_", "kubelet_container_requested_"),
    *("kubelet_cpu_manager_", "kubelet_memory_manager_", "kubelet_topology_manager_"),
    *("kubelet_device_plugin_", "kubelet_pod_resources_", "kubelet_pod_level_"),
    *("kubelet_pod_deferred_", "kubelet_pod_in_progress_", "kubelet_pod_infeasible_"),
    *("kubelet_pod_pending_", "kubelet_pod_resize_"),
)
# These count retries and polls, so only their types, label names and buckets can be compared.
_UNSTEADY = (
    "dra_*_duration_seconds",
    "kubelet_pod_resize_duration_milliseconds",
    "kubelet_pod_resources_endpoint_*",
)
_RANDOM_SUFFIX = re.compile(r"-[0-9a-f]{6}(?=\.example\.com)")  # of a lane's driver


async def scrape(node: Node) -> Observation:
    """Each metric's form under `metric/NAME`, and its values under `metric/NAME/LABELS`.

    A histogram's value is its count. A series with labels is left out while it is 0, since a
    kubelet has it then or not by chance.
    """
    seen: Observation = {}
    page = (await node.proxy("/metrics")).splitlines()
    kinds = dict(line.split()[2:] for line in page if line.startswith("# TYPE"))
    # The parser would rename a counter that does not end in _total, so it is told of no types.
    lines = "\n".join(line for line in page if line.startswith(_RESOURCE_METRICS))
    buckets: dict[str, set[str]] = {}
    for family in text_string_to_metric_families(lines):
        for sample in family.samples:
            name, labels = sample.name, dict(sample.labels)
            name, _, part = (name, "", "count") if name in kinds else name.rpartition("_")
            if part == "bucket":
                buckets.setdefault(name, set()).add(f"{float(labels['le']):.12g}")
            elif part == "count" and (sample.value or not labels):
                seen[f"metric/{name}"] = kinds[name], sorted(labels), buckets.get(name)
                if not any(fnmatchcase(name, pattern) for pattern in _UNSTEADY):
                    series = ",".join(f"{key}={labels[key]}" for key in sorted(labels))
                    seen[f"metric/{name}/{_RANDOM_SUFFIX.sub('', series)}"] = float(sample.value)
    return seen
