"""Control groups, v1 and v2: the values that a pod should get, and the files that hold them."""

from kubeletkit.internal.cgroups.cgroup import Cgroup, CgroupError, Reading
from kubeletkit.internal.cgroups.limits import (
    CPU_PERIOD,
    MIN_SHARES,
    Limits,
    container_limits,
    curved_weight,
    linear_weight,
    milli_to_quota,
    milli_to_shares,
    pod_cgroup_path,
    pod_limits,
)

__all__ = [
    "CPU_PERIOD",
    "MIN_SHARES",
    "Cgroup",
    "CgroupError",
    "Limits",
    "Reading",
    "container_limits",
    "curved_weight",
    "linear_weight",
    "milli_to_quota",
    "milli_to_shares",
    "pod_cgroup_path",
    "pod_limits",
]
