import subprocess

import pytest

from kubeletkit.e2e.harness import container, container_status, pod, python_pod, restarts
from kubeletkit.e2e.harness.pods import describe, placed


@pytest.mark.parametrize(
    ("amount", "resources"),
    [
        ("20m", {"requests": {"cpu": "20m"}, "limits": {"cpu": "20m"}}),
        ("20m/30m", {"requests": {"cpu": "20m"}, "limits": {"cpu": "30m"}}),
        ("20m/-", {"requests": {"cpu": "20m"}}),
        ("-/30m", {"limits": {"cpu": "30m"}}),
        ("", None),
    ],
)
def test_an_amount_is_a_request_and_a_limit(amount, resources):
    assert container(cpu=amount).get("resources") == resources


def test_a_script_survives_the_kubelets_expansion():
    script = "echo $(echo a) $$ $HOME $$(b)"
    sent = container(script=script, stay=False)["command"][2]
    assert sent.replace("$$", "$") == f"set -e\n{script}"


def test_a_container_whose_script_fails_does_not_stay():
    assert subprocess.run(container(script="false")["command"], timeout=30).returncode == 1


def test_placing_a_pod_fills_in_only_what_is_unset_and_leaves_the_original():
    original = pod("p", container("a"), container("b", image="own"), init=[container("i")])
    spec = placed(original, node="n1", image="ours")["spec"]
    images = [member["image"] for member in [*spec["initContainers"], *spec["containers"]]]
    assert images == ["ours", "ours", "own"]
    assert "n1" in str(spec["affinity"])
    assert "nodeName" not in spec
    assert "image" not in original["spec"]["containers"][0]


def test_a_restricted_pod_gives_up_root_and_its_capabilities():
    spec = placed(pod("p"), node="n", image="i", restricted=True)["spec"]
    assert spec["securityContext"]["runAsNonRoot"]
    assert spec["containers"][0]["securityContext"]["capabilities"] == {"drop": ["ALL"]}


def test_only_a_pod_with_a_service_account_gets_a_token():
    assert not python_pod("p", "m")["spec"]["automountServiceAccountToken"]
    assert python_pod("p", "m", serviceAccountName="s")["spec"]["automountServiceAccountToken"]


def test_a_pod_with_no_status_yet_can_be_read():
    assert container_status(pod("p")) == {}
    assert restarts(pod("p")) == 0
    assert describe(pod("p")) == "no phase"


def test_a_description_says_why_a_container_waits():
    waiting = {"waiting": {"reason": "CrashLoopBackOff", "message": "back-off 10s"}}
    status = {
        "phase": "Running",
        "containerStatuses": [{"name": "main", "state": waiting, "restartCount": 2}],
    }
    assert describe(pod("p") | {"status": status}) == (
        "Running; main waiting (CrashLoopBackOff: back-off 10s), 2 restarts"
    )
