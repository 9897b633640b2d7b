import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubeletkit.core import Quantity
from kubeletkit.resize import CgroupReading, verdict, views
from kubeletkit.resize._views import parse_cgroup

from .fakes import condition, container, pod, reported

OLD, NEW = pod(container(cpu="20m")), pod(container(cpu="25m"), generation=2)
DEFERRED, FAILED = condition("Pending", "Deferred"), condition("InProgress", "Error")
UNMEASURED = "cannot decrease memory limits: missing pod memory usage"


def down(state, how):
    (status,) = state["status"]["containerStatuses"]
    status["state"] = {how: {}}
    return state


CASES = {
    "a cache that lags": (reported(OLD), "waiting"),
    "not observed": (reported(NEW, OLD, observed=1), "waiting"),
    "observed before any condition": (reported(NEW, OLD), "waiting"),
    "in progress": (reported(NEW, NEW, condition("InProgress")), "waiting"),
    "complete": (reported(NEW), "done"),
    "quota rounded by systemd": (reported(NEW, pod(container(cpu="25m/30m"))), "done"),
    "no generations, old values": (reported(NEW, OLD, observed=0), "waiting"),
    "no generations, new values": (reported(NEW, observed=0), "done"),
    "crash-looping at the old size": (down(reported(NEW, OLD), "waiting"), "waiting"),
    "crash-looping at the new size": (down(reported(NEW), "waiting"), "done"),
    "ended at the old size": (down(reported(NEW, OLD), "terminated"), "done"),
    "not scheduled": (NEW, "done"),
    "deferred": (reported(NEW, OLD, DEFERRED), "deferred"),
    "infeasible": (reported(NEW, OLD, condition("Pending", "Infeasible")), "infeasible"),
    "failed": (reported(NEW, OLD, FAILED), "error"),
    "deferred behind a failure": (reported(NEW, OLD, FAILED, DEFERRED), "deferred"),
    "an earlier deferral": (reported(NEW, OLD, condition("Pending", "Deferred", 1)), "waiting"),
    "an earlier failure": (reported(NEW, OLD, condition("InProgress", "Error", 1)), "waiting"),
    "no statistics yet": (reported(NEW, OLD, FAILED | {"message": UNMEASURED}), "waiting"),
    "changed again": (reported(pod(container(), generation=3)), "superseded"),
    "finished": (NEW | {"status": {"phase": "Failed"}}, "gone"),
    "terminating": (NEW | {"metadata": {"generation": 3, "deletionTimestamp": "now"}}, "gone"),
    "deleted": (None, "gone"),
}


@pytest.mark.parametrize(("state", "outcome"), CASES.values(), ids=CASES)
def test_verdict_on_generation_two(state, outcome):
    assert verdict(state, 2).outcome == outcome
    assert bool(verdict(state, 2)) == (outcome == "done")


def test_a_verdict_carries_the_kubelets_message():
    assert str(verdict(reported(NEW, OLD, DEFERRED), 2)) == "deferred: why"


def test_allocated_limits_are_known_only_from_the_endpoint():
    state = reported(NEW, OLD, DEFERRED)
    view = views(state)["c1"]
    assert (view.desired.limits, view.actual.limits) == tuple(
        {"cpu": Quantity(cpu)} for cpu in ("25m", "20m")
    )
    assert (view.allocated.requests, view.allocated.limits) == ({"cpu": Quantity("20m")}, None)
    assert views(state, OLD)["c1"].allocated.limits == {"cpu": Quantity("20m")}


def test_reads_the_cgroup_files_of_either_version():
    v1 = "c/cpu.shares:2\nc/cpu.cfs_quota_us:-1\nc/cpu.cfs_period_us:100000\n"
    unlimited = "m/memory.limit_in_bytes:9223372036854771712\n"
    v2 = "c/cpu.weight:6\nc/cpu.max:2000 100000\nc/memory.max:max\n"
    assert parse_cgroup(v1 + unlimited) == CgroupReading(2, None, None, 100_000, None)
    assert parse_cgroup(v2) == CgroupReading(None, 6, 2000, 100_000, None)
    assert parse_cgroup(v1) is None


@given(st.text(), st.text())
def test_any_output_of_a_container_gives_a_reading_or_none(quota, memory):
    reading = parse_cgroup(f"cpu.weight:1\ncpu.max:{quota}\nmemory.max:{memory}")
    assert reading is None or reading.cpu_weight == 1
