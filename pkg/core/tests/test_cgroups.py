import pytest

from kubeletkit.internal.cgroups import Cgroup, CgroupError, Reading
from kubeletkit.internal.cgroups.limits import (
    Limits,
    container_limits,
    curved_weight,
    linear_weight,
    milli_to_quota,
    milli_to_shares,
    pod_cgroup_path,
    pod_limits,
)


@pytest.mark.parametrize(
    ("milli", "shares", "linear", "curved", "quota"),
    [
        (1, 2, 1, 1, 1000),
        (15, 15, 1, 5, 1500),
        (35, 35, 2, 8, 3500),
        (100, 102, 4, 17, 10_000),
        (1000, 1024, 39, 100, 100_000),
        (2000, 2048, 79, 174, 200_000),
        (10**6, 262_144, 10_000, 10_000, 10**8),
    ],
)
def test_cpu_amounts_convert_as_on_a_kubelet(milli, shares, linear, curved, quota):
    assert milli_to_shares(milli) == shares
    assert (linear_weight(shares), curved_weight(shares)) == (linear, curved)
    assert milli_to_quota(milli) == quota


def test_amounts_above_the_minimum_lose_no_millicore():
    for milli in range(10, 5000):
        assert milli - 1 < milli_to_shares(milli) / 1.024 < milli + 1e-9
        assert milli_to_quota(milli) == milli * 100


def sized(**amounts):
    return {"name": "c", "resources": {"requests": amounts, "limits": amounts}}


def pod(*containers, **spec):
    return {"metadata": {"uid": "u"}, "spec": {"containers": list(containers), **spec}}


def test_a_pod_is_capped_only_where_every_container_is():
    full = sized(cpu="500m", memory="1Mi")
    assert pod_limits(pod(full, full)) == Limits(1024, 100_000, 2 << 20)
    assert pod_limits(pod(full, initContainers=[sized(cpu="1")])) == Limits(1024, 100_000, None)
    assert pod_limits(pod(sized())) == Limits(2, None, None)


def test_a_container_without_a_limit_takes_the_pods():
    subject = pod(sized(cpu="100m"), resources={"limits": {"cpu": "1", "memory": "1Gi"}})
    assert container_limits(subject, sized(cpu="100m")) == Limits(102, 10_000, 1 << 30)
    assert pod_limits(subject).memory == 1 << 30


def test_a_pods_place_follows_its_class():
    assert pod_cgroup_path(pod(sized(cpu="1", memory="1Mi"))) == "kubepods/podu"
    assert pod_cgroup_path(pod(sized(cpu="1"))) == "kubepods/burstable/podu"
    assert pod_cgroup_path(pod(sized())) == "kubepods/besteffort/podu"


def fake_proc(tmp_path, memberships, *mounts):
    (tmp_path / "self").mkdir()
    (tmp_path / "self/cgroup").write_text(memberships)
    lines = (f"1 1 0:1 {root} {at} rw - {kind} x rw,{more}\n" for root, at, kind, more in mounts)
    (tmp_path / "self/mountinfo").write_text("".join(lines))
    return tmp_path


def test_a_hybrid_machine_counts_as_v1_with_a_path_for_each_hierarchy(tmp_path):
    proc = fake_proc(
        tmp_path,
        "2:memory:/outer/job\n1:cpu,cpuacct:/\n0::/\n",
        ("/outer", "/c/my\\040memory", "cgroup", "memory"),
        ("/", "/c/cpu", "cgroup", "cpuacct,cpu"),
        ("/", "/c/unified", "cgroup2", ""),
    )
    cgroup = Cgroup.of(proc=proc).child("a")
    assert cgroup.version == 1
    assert str(cgroup.directory("memory")) == "/c/my memory/job/a"
    assert str(cgroup.directory("cpu")) == "/c/cpu/a"
    assert not cgroup.has("cpuset")


def test_covered_mounts_do_not_count(tmp_path):
    proc = fake_proc(
        tmp_path,
        "1:memory:/\n0::/job\n",
        ("/", "/c/memory", "cgroup", "memory"),
        ("/", "/c", "cgroup2", ""),
    )
    assert str(Cgroup.of(proc=proc).directory("memory")) == "/c/job"


def test_a_cgroup_outside_the_mount_is_refused(tmp_path):
    proc = fake_proc(tmp_path, "0::/../other\n", ("/", "/c", "cgroup2", ""))
    with pytest.raises(CgroupError, match="not visible"):
        Cgroup.of(proc=proc)
    with pytest.raises(CgroupError, match="must not contain"):
        Cgroup.at("/a/../..", proc=proc)


@pytest.mark.parametrize(
    ("hierarchies", "files", "limited", "unlimited"),
    [
        (
            [""],
            ["cpu.weight", "cpu.max", "memory.max"],
            Reading(None, 100, 5000, 100_000, 4096),
            Reading(None, 1, None, 100_000, None),
        ),
        (
            ["cpu", "memory"],
            ["cpu.shares", "cpu.cfs_quota_us", "cpu.cfs_period_us", "memory.limit_in_bytes"],
            Reading(1024, None, 5000, 100_000, 4096),
            Reading(2, None, None, 100_000, None),
        ),
    ],
)
def test_limits_read_back_as_written(tmp_path, hierarchies, files, limited, unlimited):
    for file in files:
        (tmp_path / file).write_text("100000")
    cgroup = Cgroup(dict.fromkeys(hierarchies, tmp_path))
    cgroup.apply(Limits(1024, 5000, 4096))
    assert cgroup.read() == limited
    cgroup.apply(Limits())
    assert cgroup.read() == unlimited


def test_a_failed_write_names_the_file_and_the_value(tmp_path):
    with pytest.raises(CgroupError, match=r"cannot write '4096' to .*memory\.max"):
        Cgroup({"": tmp_path}).apply(Limits(memory=4096))


@pytest.mark.parametrize(("hierarchy", "suffix"), [("", "max"), ("hugetlb", "limit_in_bytes")])
def test_huge_pages_are_limited_by_size_and_also_in_reserve_where_possible(
    tmp_path, hierarchy, suffix
):
    files = [tmp_path / f"hugetlb.{name}.{suffix}" for name in ("64KB", "2MB", "2MB.rsvd", "1GB")]
    for file in files:
        file.touch()
    Cgroup({hierarchy: tmp_path}).limit_hugepages({2**16: 0, 2**21: 4194304, 2**30: 0})
    assert [file.read_text() for file in files] == ["0", "4194304", "4194304", "0"]
