import json

import pytest

from kubeletkit import resize
from kubeletkit.cli._main import main
from kubeletkit.resize import Outcome, Verdict

SIZE = {"cpu": "100m", "memory": "64Mi"}
POD = {
    "metadata": {"name": "web", "namespace": "default", "uid": "u", "generation": 1},
    "spec": {
        "nodeName": "n",
        "containers": [
            {
                "name": "app",
                "resources": {"requests": SIZE, "limits": SIZE},
                "resizePolicy": [{"resourceName": "memory", "restartPolicy": "RestartContainer"}],
            }
        ],
    },
}


class Cluster:
    """Stands in for `resize.Client`, with one pod."""

    def __init__(self):
        self.outcome, self.refusal, self.stored = Verdict(Outcome.DONE), None, []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def get(self, name, namespace):
        assert name == "web"
        return POD

    def apply(self, pod, desired, dry_run):
        if self.refusal:
            raise self.refusal
        self.stored += [] if dry_run else [desired]
        return desired

    def plan(self, pod, desired):
        return resize.plan(pod, desired, node={"status": {"allocatable": SIZE | {"cpu": "2"}}})

    def wait(self, applied, **_):
        return self.outcome

    def views(self, pod, cgroups):
        return resize.views(pod, pod)


@pytest.fixture
def cluster(monkeypatch):
    fake = Cluster()
    monkeypatch.setattr(resize, "Client", lambda **_: fake)
    return fake


@pytest.fixture
def call(cluster, capsys):
    def run(*arguments, pod="pod/web"):
        with pytest.raises(SystemExit) as ended:
            main(["resize", pod, *arguments])
        return ended.value.code, *capsys.readouterr()

    return run


def test_prints_before_and_after_with_restarts(call):
    status, out, _ = call("--cpu", "0.5", "--memory", "1Gi")
    assert status == 0
    assert [line.split() for line in out.splitlines()] == [
        ["CONTAINER", "RESOURCE", "BEFORE", "AFTER", "RESTART"],
        ["app", "cpu", "100m/100m", "500m/500m", "yes"],
        ["app", "memory", "64Mi/64Mi", "1Gi/1Gi", "yes"],
        ["pod/web", "done"],
    ]


@pytest.mark.parametrize("outcome", [o for o in Outcome if o is not Outcome.WAITING])
def test_only_done_exits_zero(cluster, call, outcome):
    cluster.outcome = Verdict(outcome, "why")
    status, out, _ = call("--cpu", "1", "-o", "json")
    assert (status, json.loads(out)["outcome"]) == (int(outcome != "done"), outcome)


@pytest.mark.parametrize(("cpu", "status", "text"), [("2", 0, "done"), ("3", 1, "infeasible")])
def test_a_dry_run_stores_nothing_and_tells_whether_it_fits(cluster, call, cpu, status, text):
    result = call("--cpu", cpu, "--dry-run")
    assert (result[0], cluster.stored) == (status, [])
    assert f"(dry run) {text}" in result[1]


def test_a_refusal_is_a_sentence_or_a_document(cluster, call):
    cluster.refusal = resize.ApiError(422, "invalid")
    assert call("--cpu", "1") == (1, "", "kubeletkit: invalid\n")
    assert json.loads(call("--cpu", "1", "-o", "json")[1])["outcome"] == "refused"


def test_a_kubelets_message_cannot_steer_the_terminal(cluster, call):
    cluster.outcome = Verdict(Outcome.ERROR, "\x1b[2J")
    assert "\x1b" not in call("--cpu", "1")[1]


def test_a_deployment_is_not_mistaken_for_a_pod(call):
    status, _, err = call("--cpu", "1", pod="deploy/web")
    assert status == 2
    assert "only pods are resized in place" in err


def test_with_no_amounts_it_shows_the_views(call):
    assert call()[1].splitlines()[1].split() == ["app", "cpu", "100m/100m", "100m/100m", "?", "?"]


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["--memory", "1K"], "1Ki"),
        (["--memory", "1 Gi"], "1Gi"),
        (["--memory", "1gb"], "1Gi"),
        (["--memory", "512m"], "512Mi"),
        (["--cpu", "NaN"], "500m"),
        (["--cpu", "1", "-c", "ap"], "choose one of app"),
        (["--cpu", "1", "--timeout", "soon"], "90s"),
        (["--cpu", "1", "--timeout", "0"], "above zero"),
        (["--dry-run"], "give --cpu or --memory"),
    ],
)
def test_a_wrong_call_exits_two_and_changes_nothing(cluster, call, arguments, advice):
    status, out, err = call(*arguments)
    assert (status, out, cluster.stored) == (2, "", [])
    assert advice in err
