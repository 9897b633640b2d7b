"""`kubeletkit resize` with several pods or containers."""

import json
import sys

import pytest

from kubeletkit import resize
from kubeletkit.cli._main import main
from kubeletkit.resize import Outcome, Result, Verdict

DONE, DEFERRED = Verdict(Outcome.DONE), Verdict(Outcome.DEFERRED, "no room")
SKIPPED = Verdict(Outcome.SKIPPED, "the pod is being deleted")


def pod(name):
    size = {"requests": {"cpu": "100m", "memory": "1Mi"}, "limits": {"memory": "1Mi"}}
    owners = [{"uid": "set", "controller": True}]
    return {
        "metadata": {"name": name, "namespace": "ns", "uid": name, "ownerReferences": owners},
        "spec": {"containers": [{"name": each, "resources": size} for each in ("app", "log")]},
    }


class Cluster:
    """Stands in for `resize.Client`. `ends` has each pod's verdict and revert, or what to raise."""

    def __init__(self):
        self.ends, self.options = {"a": (DONE, None), "b": (DONE, None)}, None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def get(self, name, namespace):
        return pod(name)

    def pods(self, target, namespace, selector):
        return list(map(pod, self.ends))

    def resize_all(self, pods, change, on_result, **options):
        self.options = options
        for each in pods:
            if not isinstance(end := self.ends[each["metadata"]["name"]], tuple):
                raise end
            on_result(Result(each, end[0], None if end[0] == SKIPPED else change(each), end[1]))


@pytest.fixture
def cluster(monkeypatch):
    fake = Cluster()
    monkeypatch.setattr(resize, "Client", lambda **_: fake)
    return fake


@pytest.fixture
def call(cluster, capsys):
    def run(line):
        with pytest.raises(SystemExit) as ended:
            main(["resize", *line.split()])
        return ended.value.code, *capsys.readouterr()

    return run


def test_one_summary_names_the_pods_that_are_not_done(cluster, call):
    cluster.ends |= {"c": (DEFERRED, None), "d": (SKIPPED, None)}
    status, out, err = call("deploy/web -c app --cpu 1 --parallel 3")
    assert [" ".join(line.split()) for line in out.splitlines()] == [
        "PODS CONTAINER RESOURCE BEFORE AFTER RESTART",
        "3 app cpu 100m/- 1/- no",
        "pod/c deferred: no room",
        "pod/d skipped: the pod is being deleted",
        "deployment/web 4 pods: 2 done, 1 deferred, 1 skipped",
    ]
    assert (status, cluster.options["parallel"]) == (1, 3)
    assert ["keep the new values" in err, "template is unchanged" in err] == [True, True]
    assert "\x1b" not in err


@pytest.mark.parametrize(("ends", "status"), [([DONE, SKIPPED], 0), ([SKIPPED], 1), ([], 1)])
def test_a_skipped_pod_is_no_failure_unless_none_is_resized(cluster, call, ends, status):
    cluster.ends = {f"p{n}": (end, None) for n, end in enumerate(ends)}
    assert call("-l app=web -c app --cpu 1")[0] == status


@pytest.mark.parametrize(
    ("options", "cpus"),
    [
        ("--cpu 1 -c log", {"log": 1000}),
        ("-c app,log --cpu 1", {"app": 1000, "log": 1000}),
        ("-c app -c log --cpu 1", {"app": 1000, "log": 1000}),
        ("-c app --cpu 1 -c log --cpu 0.2", {"app": 1000, "log": 200}),
        ("-c * --cpu 1 -c log --cpu 2", {"app": 1000, "log": 2000}),
    ],
)
def test_amounts_go_to_the_containers_before_them(call, options, cpus):
    rows = json.loads(call(f"sts/web {options} -o json")[1])["pods"][0]["changes"]
    assert {row["container"]: row["amounts"]["after"]["request"] for row in rows} == cpus


def test_documents_have_numbers_beside_the_text(call):
    [row] = json.loads(call("ds/web -c app --memory 2Mi -o json")[1])["pods"][0]["changes"]
    before, after = ({"request": size, "limit": size} for size in (1048576, 2097152))
    assert row["after"] == "2Mi/2Mi"
    assert row["amounts"] == {"unit": "bytes", "before": before, "after": after}
    shown = json.loads(call("ds/web -c log -o json")[1])
    assert [(row["pod"], row["container"]) for row in shown[::2]] == [("a", "log"), ("b", "log")]
    assert shown[0]["amounts"]["desired"] == {"request": 100, "limit": None}
    assert shown[0]["amounts"]["actual"] is None


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("--cpu 1", "give one of"),
        ("web -l a=b --cpu 1", "give one of"),
        ("rs/web --cpu 1", "choose one of app, log"),
        ("rs/web -c app,db --cpu 1", "no container 'db'"),
        ("rs/web -c app --cpu 1 -c log", "before its amounts"),
        ("rs/web --cpu 1 -c app -c log --cpu 2", "before its amounts"),
        ("rs/web -c app --cpu 1 --parallel 0", "at least 1"),
        ("rs/web --revert-on-failure", "nothing to change"),
    ],
)
def test_a_wrong_call_changes_no_pod(cluster, call, line, advice):
    status, out, err = call(f"{line} -o json")
    assert (status, json.loads(out)["outcome"], cluster.options) == (2, "invalid", None)
    assert advice in err


@pytest.mark.parametrize(
    ("revert", "words", "restored"),
    [
        (DONE, "; reverted", True),
        (Verdict(Outcome.TIMED_OUT), "; reverted in the spec (timed-out)", True),
        (Verdict(Outcome.REFUSED, "\x1b"), r"; not reverted (refused: \x1b)", False),
    ],
)
def test_a_single_pods_revert_is_told_as_it_went(cluster, call, revert, words, restored):
    cluster.ends["a"] = DEFERRED, revert
    status, out, _ = call("a -c app --cpu 1 --revert-on-failure")
    assert (status, out.splitlines()[-1]) == (1, f"pod/a deferred: no room{words}")
    report = json.loads(call("a -c app --cpu 1 --revert-on-failure -o json")[1])
    assert (report["outcome"], report["revert"]["restored"]) == ("deferred", restored)
    summary = call("deploy/web -c app --cpu 1 --revert-on-failure")[1].splitlines()[-1]
    assert summary.endswith(f"1 deferred, 1 done; 1 {'not ' * (not restored)}reverted")


def test_ctrl_c_still_gives_the_summary(cluster, call):
    cluster.ends["b"] = KeyboardInterrupt()
    status, out, _ = call("job/web -c app --cpu 1")
    assert (status, out.splitlines()[-1]) == (130, "job/web 2 pods: 1 done, 1 interrupted")
    report = json.loads(call("job/web -c app --cpu 1 -o json")[1])
    assert (report["outcome"], report["counts"]) == ("interrupted", {"done": 1, "interrupted": 1})


def test_a_terminal_gets_a_progress_bar(call, monkeypatch):
    monkeypatch.setattr(type(sys.stderr), "isatty", lambda _: True, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    _, out, err = call("deploy/web -c app --cpu 1")
    assert ("2/2" in err, "2/2" in out) == (True, False)
