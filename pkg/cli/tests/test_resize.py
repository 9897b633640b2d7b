import json
import signal

import pytest
import yaml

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

    def views(self, pod, cgroups, pod_level):
        return resize.views(pod, pod, pod_level=pod_level)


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


@pytest.mark.parametrize(("cpu", "hinted"), [("500", True), ("500/900", True), ("5000m", False)])
def test_hundreds_of_cpus_that_do_not_fit_get_the_likely_meaning(call, cpu, hinted):
    _, out, err = call("--cpu", cpu, "--dry-run")
    assert ("infeasible" in out, "did you mean 500m?" in err) == (True, hinted)


def test_a_refusal_is_a_sentence_or_a_document(cluster, call):
    cluster.refusal = resize.ApiError(422, "invalid")
    assert call("--cpu", "1") == (1, "", "kubeletkit: invalid\n")
    assert json.loads(call("--cpu", "1", "-o", "json")[1])["outcome"] == "refused"


def test_a_kubelets_message_cannot_steer_the_terminal(cluster, call):
    cluster.outcome = Verdict(Outcome.ERROR, "\x1b[2J")
    assert "\x1b" not in call("--cpu", "1")[1]


@pytest.mark.parametrize("target", ["svc/web", "deploy/", "deploy/a/b", "jobs.example.com/web"])
def test_what_has_no_pods_to_resize_is_not_mistaken_for_a_pod(call, target):
    status, _, err = call("--cpu", "1", pod=target)
    assert status == 2
    assert "KIND is one of pod, deployment" in err


def test_with_no_amounts_it_shows_the_views(call):
    assert call()[1].splitlines()[1].split() == ["app", "cpu", "100m/100m", "100m/100m", "?", "?"]


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["--memory", "1K"], "1Ki"),
        (["--memory", "1 Gi"], "1Gi"),
        (["--memory", "1gb"], "1Gi"),
        (["--memory", "512m"], "512Mi"),
        (["--memory", "128"], "128Mi"),
        (["--cpu", "+100m"], "plus 100m"),
        (["--cpu", "-100m"], "minus 100m"),
        (["--cpu", "1Gi"], "for memory"),
        (["--cpu"], "expected one argument"),
        (["--cpus", "1"], "unrecognized arguments: --cpus"),
        (["--cpu", "NaN"], "500m"),
        (["--cpu", "1", "-c", "ap"], "choose one of app"),
        (["--cpu", "1", "--timeout", "soon"], "90s"),
        (["--cpu", "1", "--timeout", "0"], "above zero"),
        (["--pod-memory", "128"], "128Mi"),
        (["--pod-cpu", "1", "-c", "app"], "-c goes with --cpu"),
        (["--dry-run"], "give --cpu or --memory"),
    ],
)
def test_a_wrong_call_exits_two_and_changes_nothing(cluster, call, arguments, advice):
    status, out, err = call(*arguments)
    assert (status, out, cluster.stored) == (2, "", [])
    assert advice in err
    status, out, _ = call(*arguments, "-o", "json")
    assert (status, json.loads(out)["outcome"], cluster.stored) == (2, "invalid", [])
    assert advice in json.loads(out)["message"]


@pytest.mark.parametrize("spelling", ["-oyaml", "--output=yaml", "--out yaml"])
def test_a_wrong_call_is_a_document_however_the_format_is_asked_for(call, spelling):
    assert yaml.safe_load(call("--timeout", "soon", *spelling.split())[1])["outcome"] == "invalid"


def test_a_kubeconfig_that_cannot_be_read_is_a_document(capsys, tmp_path):
    with pytest.raises(SystemExit):
        main(["resize", "web", "--kubeconfig", str(tmp_path / "absent"), "-o", "json"])
    assert "absent" in json.loads(capsys.readouterr().out)["message"]


@pytest.mark.parametrize(
    ("step", "status", "outcome"),
    [
        ("get", 404, "refused"),
        ("get", 0, "failed"),
        ("apply", 503, "failed"),
        ("wait", 403, "failed"),
    ],
)
def test_a_failure_at_any_step_is_a_document_that_says_how_far_it_got(
    cluster, call, step, status, outcome
):
    def fail(*_, **__):
        raise resize.ApiError(status, "why")

    setattr(cluster, step, fail)
    code, out, err = call("--cpu", "1", "-o", "json")
    report = json.loads(out)
    assert (code, report["pod"], report["outcome"], report["message"]) == (1, "web", outcome, "why")
    assert ("changes" in report) == ("keeps the new values" in err) == (step == "wait")


@pytest.mark.parametrize(
    ("number", "handler"),
    [
        (signal.SIGINT, signal.default_int_handler),
        (signal.SIGTERM, signal.SIG_DFL),
        (signal.SIGHUP, signal.SIG_DFL),
    ],
)
def test_an_interruption_is_a_document(cluster, call, request, number, handler):
    inherited = signal.signal(number, handler)
    request.addfinalizer(lambda: signal.signal(number, inherited))
    cluster.wait = lambda *_, **__: signal.raise_signal(number)
    status, out, _ = call("--cpu", "1", "-o", "json")
    assert (status, json.loads(out)["outcome"]) == (128 + number, "interrupted")
    assert signal.getsignal(number) == handler


def test_a_refusal_for_a_claim_names_its_cause(cluster, call, monkeypatch):
    monkeypatch.setitem(POD["spec"]["containers"][0]["resources"], "claims", [{"name": "card"}])
    cluster.refusal = resize.ApiError(422, "only cpu and memory resources are mutable")
    assert "container app uses a resource claim" in call("--cpu", "1")[2]


@pytest.mark.parametrize(
    ("status", "message", "cause"),
    [
        (403, 'requires features X which are not available on node "n"', "status.declaredFeatures"),
        (403, "node didn't have enough allocatable resources: cpu, requested", "mean 500m?"),
        (422, "pods with pod-level resources cannot be resized", "needs Kubernetes 1.36"),
        (422, "resources for non-sidecar init containers are immutable", "needs Kubernetes 1.36"),
    ],
)
def test_a_refusal_by_the_release_or_the_node_is_explained(cluster, call, status, message, cause):
    cluster.refusal = resize.ApiError(status, message)
    code, _, err = call("--pod-cpu", "500")
    assert (code, message in err, cause in err) == (1, True, True)


def test_pod_level_amounts_have_rows_of_their_own(call):
    status, out, _ = call("--pod-cpu", "1", "--cpu", "200m")
    assert status == 0
    assert [line.split() for line in out.splitlines()[1:-1]] == [
        ["(pod)", "cpu", "-/-", "1/1", "no"],
        ["(pod)", "memory", "-/-", "64Mi/64Mi", "no"],
        ["app", "cpu", "100m/100m", "200m/200m", "no"],
    ]


def test_a_container_that_restarts_for_the_pods_limit_is_listed(call, monkeypatch):
    monkeypatch.setitem(POD["spec"], "resources", {"requests": SIZE, "limits": SIZE})
    monkeypatch.setitem(POD["spec"]["containers"][0], "resources", {})
    assert [line.split() for line in call("--pod-memory", "1Gi")[1].splitlines()[1:-1]] == [
        ["(pod)", "memory", "64Mi/64Mi", "1Gi/1Gi", "no"],
        ["app", "memory", "-/-", "-/-", "yes"],
    ]
    assert call()[1].splitlines()[1].split()[:3] == ["(pod)", "cpu", "100m/100m"]
