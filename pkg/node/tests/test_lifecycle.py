"""Which containers run, and what the pod's status says, for a given history."""

from datetime import UTC, datetime, timedelta

import pytest

from kubeletkit.core import Rejection
from kubeletkit.node._boot import Boot
from kubeletkit.node._pods import lifecycle
from kubeletkit.node._pods.lifecycle import History
from kubeletkit.node._pods.status import Progress, Waiting, pod_status, status_patch
from kubeletkit.runtime import Container

BOOT = datetime(2030, 1, 1, tzinfo=UTC)
RUNS = None  # the exit code of a running container


def pod(policy="Always", init="", apps="a"):
    """One letter a container; `s` and `t` are sidecars."""

    def container(name):
        return {"name": name, "image": "i"} | ({"restartPolicy": "Always"} if name in "st" else {})

    spec = {"initContainers": [*map(container, init)], "containers": [*map(container, apps)]}
    return {"metadata": {"generation": 3}, "spec": spec | {"restartPolicy": policy}}


def run(name, code, started=BOOT, lasted=timedelta(seconds=1)):
    return Container(
        id=name,
        pod_uid="u",
        name=name,
        attempt=0,
        image="i",
        image_id="i",
        started_at=started,
        finished_at=None if code is RUNS else started + lasted,
        exit_code=code,
    )


def history(booted=BOOT, replaced="", **codes):
    return History({n: [run(n, code)] for n, code in codes.items()}, booted, frozenset(replaced))


def due(subject, past):
    return "".join(container["name"] for container in lifecycle.to_start(subject, past))


@pytest.mark.parametrize(
    ("codes", "expected"),
    [
        ({}, "i"),
        ({"i": RUNS}, ""),
        ({"i": 1}, "i"),
        ({"i": 0}, "s"),
        ({"i": 0, "s": 1}, "s"),
        ({"i": 0, "s": RUNS}, "j"),
        ({"i": 0, "s": 0, "j": RUNS}, "s"),
        ({"i": 0, "s": RUNS, "j": 0}, "ab"),
        ({"i": 0, "s": 1, "j": 0, "a": RUNS, "b": 0}, "sb"),
    ],
)
def test_containers_start_in_order(codes, expected):
    assert due(pod(init="isj", apps="ab"), history(**codes)) == expected


@pytest.mark.parametrize(
    ("policy", "code", "outcome"),
    [
        ("Always", 0, None),
        ("Always", 1, None),
        ("OnFailure", 0, "Succeeded"),
        ("OnFailure", 1, None),
        ("Never", 0, "Succeeded"),
        ("Never", 1, "Failed"),
    ],
)
def test_the_policy_decides_between_a_restart_and_the_end(policy, code, outcome):
    subject, past = pod(policy, init="s"), history(s=RUNS, a=code)
    assert lifecycle.outcome(subject, past) == outcome
    assert due(subject, past) == ("" if outcome else "a")


def test_a_failed_init_container_ends_the_pod_but_a_failed_sidecar_does_not():
    assert lifecycle.outcome(pod("Never", init="i"), history(i=1)) == "Failed"
    assert due(pod("Never", init="s"), history(s=1, a=RUNS)) == "s"


def test_a_pod_initializes_again_after_a_reboot():
    assert due(pod(init="i"), history(BOOT + timedelta(hours=1), i=0, a=255)) == "i"


def test_a_run_that_the_node_stopped_for_a_resize_is_not_complete():
    subject, past = pod("OnFailure"), history(replaced="a", a=0)
    assert due(subject, past) == "a"
    assert "waiting" in status(subject, past)["containerStatuses"][0]["state"]


def test_that_mark_outlives_the_node(tmp_path):
    first = Boot(tmp_path)
    first.mark_replaced("a")
    second = Boot(tmp_path)
    assert (second.id, second.began, second.replaced) == (first.id, first.began, {"a"})
    second.unmark("a")
    assert not Boot(tmp_path).replaced


def test_sidecars_stop_last_and_in_reverse():
    groups = lifecycle.stop_order(pod(init="st", apps="ab"), history(**dict.fromkeys("stab")))
    assert [[each.name for each in group] for group in groups] == [["a", "b"], ["t"], ["s"]]


def test_back_off_doubles_to_its_ceiling_and_a_long_run_is_forgiven():
    wait, waits = timedelta(), []
    for _ in range(8):
        waits.append(lifecycle.back_off(wait, run("a", 1)).seconds)
        wait = lifecycle.next_back_off(wait, run("a", 1), timedelta(minutes=5))
    assert waits == [0, 10, 20, 40, 80, 160, 300, 300]
    assert not lifecycle.back_off(wait, run("a", 1, lasted=timedelta(minutes=11)))


def status(subject, past, **progress):
    return pod_status(subject, past, Progress("192.0.2.1", "t0", **progress))


def conditions(found):
    return {c["type"]: c.get("message", c["status"]) for c in found["conditions"]}


def test_an_initializing_pod_names_what_it_waits_for():
    found = status(pod(init="ij"), history(i=0, j=RUNS))
    assert found["phase"] == "Pending"
    assert conditions(found)["Initialized"] == "containers with incomplete status: [j]"
    assert found["containerStatuses"][0]["state"] == {"waiting": {"reason": "PodInitializing"}}
    assert [each["ready"] for each in found["initContainerStatuses"]] == [True, False]


def test_a_pod_is_not_finished_until_its_resources_are_free():
    assert status(pod("Never"), history(a=0))["phase"] == "Running"
    assert status(pod("Never"), history(a=0), ended=True)["phase"] == "Succeeded"


def test_a_container_in_back_off_shows_its_crash_as_the_last_state():
    found = status(pod(), history(a=3), waiting={"a": Waiting("CrashLoopBackOff", "wait")})
    (container,) = found["containerStatuses"]
    assert container["state"]["waiting"]["reason"] == "CrashLoopBackOff"
    assert container["lastState"]["terminated"]["exitCode"] == 3
    assert conditions(found)["Ready"] == "containers with unready status: [a]"


def test_a_rejected_pod_has_only_the_verdict():
    assert status(pod(), history(), ended=True, rejection=Rejection("OutOfcpu", "full")) == {
        "observedGeneration": 3,
        "startTime": "t0",
        "phase": "Failed",
        "reason": "OutOfcpu",
        "message": "Pod was rejected: full",
    }


def test_the_patch_holds_only_changes_and_leaves_others_conditions_alone():
    published = {
        "phase": "Running",
        "conditions": [
            {"type": "Initialized", "status": "True", "lastTransitionTime": "then"},
            {"type": "Ready", "status": "False", "reason": "Why", "lastTransitionTime": "then"},
            {"type": "PodResizeInProgress", "status": "True"},
            {"type": "DisruptionTarget", "status": "True"},
        ],
    }
    wanted = [{"type": kind, "status": "True"} for kind in ("Initialized", "Ready")]
    assert status_patch(published, {"phase": "Running", "conditions": wanted}, "now") == {
        "conditions": [
            wanted[1] | {"reason": None, "message": None, "lastTransitionTime": "now"},
            {"type": "PodResizeInProgress", "$patch": "delete"},
        ]
    }
