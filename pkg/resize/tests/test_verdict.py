import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubeletkit.core import Quantity
from kubeletkit.resize import CgroupReading, Outcome, Verdict, verdict, views
from kubeletkit.resize._views import parse_cgroup

from .fakes import condition, container, pod, reported

OLD, NEW = pod(container(cpu="20m")), pod(container(cpu="25m"), generation=2)
DEFERRED, FAILED = condition("Pending", "Deferred"), condition("InProgress", "Error")
UNMEASURED = "cannot decrease memory limits: missing pod memory usage"


PINNED = 'Resize is infeasible for Guaranteed Pods alongside CPU Manager policy "static"'
TOO_LARGE = "Node didn't have enough capacity: cpu, requested: {}, capacity: {}"
NO_ROOM = "Node didn't have enough resource: cpu, requested: {}, used: {}, capacity: 100"


def down(state, how, **details):
    (status,) = state["status"]["containerStatuses"]
    status["state"] = {how: details}
    return state


def on_1_33(kind, reason, message, actual=OLD):
    return reported(NEW, actual, condition(kind, reason, None, message), observed=0)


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
    "killed at the old size": (down(reported(NEW, OLD), "terminated", exitCode=137), "waiting"),
    "1.33, larger before": (on_1_33("Pending", "Infeasible", TOO_LARGE.format(99, 50)), "waiting"),
    "1.33, too large": (on_1_33("Pending", "Infeasible", TOO_LARGE.format(25, 24)), "infeasible"),
    "1.33, no room before": (on_1_33("Pending", "Deferred", NO_ROOM.format(90, 75)), "waiting"),
    "1.33, no room": (on_1_33("Pending", "Deferred", NO_ROOM.format(25, 76)), "deferred"),
    "1.33, pinned": (on_1_33("Pending", "Infeasible", PINNED), "infeasible"),
    "1.33, taken back": (on_1_33("Pending", "Infeasible", PINNED, NEW), "waiting"),
    "1.33, another size failed": (on_1_33("InProgress", "Error", "why"), "waiting"),
    "1.33, this size failed": (on_1_33("InProgress", "Error", "why", NEW), "error"),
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


@pytest.mark.parametrize(
    ("how", "reason"), [("waiting", "CrashLoopBackOff"), ("terminated", "OOMKilled")]
)
def test_done_names_a_container_that_is_not_running(how, reason):
    state = down(reported(NEW), how, reason=reason, exitCode=137)
    assert str(verdict(state, 2)) == f"done: container c1 is not running ({reason})"


@pytest.mark.parametrize(
    ("fields", "message"), [({}, ""), ({"restartPolicy": "Always"}, "container i is not running")]
)
def test_an_init_container_may_end_and_a_sidecar_may_not(fields, message):
    state = reported(NEW)
    state["spec"] |= {"restartPolicy": "Always", "initContainers": [container("i", **fields)]}
    ended = {"name": "i", "state": {"terminated": {"exitCode": 0}}}
    state["status"]["initContainerStatuses"] = [ended]
    assert verdict(state, 2) == Verdict(Outcome.DONE, message)


@pytest.mark.parametrize(
    ("allocated", "actual", "overhead", "outcome"),
    [
        (("50m", "50M"), ("50m/105m", "50M/100M"), None, "done"),
        (("40m", "50M"), ("50m/105m", "50M/100M"), None, "waiting"),
        (("50m", "40M"), ("50m/105m", "50M/100M"), None, "waiting"),
        (("50m", "50M"), ("100m/105m", "50M/100M"), None, "waiting"),
        (("50m", "50M"), ("50m/100m", "50M/100M"), None, "waiting"),
        (("50m", "50M"), ("50m/", "50M/100M"), None, "waiting"),
        (("50m", "50M"), ("50m/105m", "50M/99M"), None, "waiting"),
        # A 1.36 kubelet never updates this memory request.
        (("50m", "50M"), ("50m/105m", "40M/100M"), None, "done"),
        # Read back from cgroup v2, with the systemd driver.
        (("50m", "50M"), ("28m/110m", "50M/99999744"), None, "done"),
        (("300m", "50M"), ("300m/355m", "50M/100M"), {"cpu": "250m"}, "done"),
    ],
)
def test_a_pod_level_resize_is_done_once_the_status_shows_it(allocated, actual, overhead, outcome):
    wanted = container(cpu="50m/105m", memory="50M/100M")["resources"]
    state = reported(pod(container(), generation=2, resources=wanted, overhead=overhead))
    state["status"]["allocatedResources"] = dict(zip(("cpu", "memory"), allocated, strict=True))
    state["status"]["resources"] = container("", *actual)["resources"]
    assert verdict(state, 2).outcome == outcome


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
