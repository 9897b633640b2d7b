"""What release 68e12c3 stored still opens whole. Those files are never rewritten."""

from kubeletkit.resize import CgroupLimits
from kubeletkit.resize.kubelet._state import AllocationState


def test_a_pods_allocation(released):
    record = AllocationState(released / "allocated_pods").get(
        "0e425bd6-c48d-4c60-b07c-d329e8f4f343"
    )
    assert record.allocated["setup"]["limits"] == {"cpu": "100m", "memory": "64Mi"}
    assert record.allocated["main"]["requests"]["cpu"] == "1"
    assert record.actuated == record.allocated
    assert record.pod_cgroup == CgroupLimits(cpu_shares=1024, cpu_quota=100000, memory=64 << 20)
    assert not record.in_progress
