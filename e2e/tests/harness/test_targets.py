import argparse
import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kubeletkit.core import KubeletPaths, UsageError
from kubeletkit.e2e.harness import cgroups
from kubeletkit.e2e.harness.api import exit_code
from kubeletkit.e2e.harness.features import parse_feature_gates
from kubeletkit.e2e.harness.foreign import backup_of, lacking, rewrite_config
from kubeletkit.e2e.harness.versions import parse_version
from kubeletkit.e2e.runner import command
from kubeletkit.e2e.settings import Foreign, Temporary
from kubeletkit.internal.cgroups import Cgroup

OWN = Foreign(Path("kubeconfig"), "n1", "image")
EVERYTHING = replace(
    OWN, disruptive=True, restart_command=["x"], kubelet_config=Path("c"), kubelet_root=Path("/k")
)
OWN_FLAGS = ["--kubeconfig", "kubeconfig", "--node-name", "n1", "--image", "image"]


def parse(*argv):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return parser.parse_args(argv)


def lacks(where, **facts):
    facts = {"here": True, "sockets": True, "cgroups": True} | facts
    return lacking(where, KubeletPaths("/k"), **facts)


def test_the_default_is_a_new_cluster_whatever_kubeconfig_says(monkeypatch):
    monkeypatch.setenv("KUBECONFIG", "/production")
    assert command.settings(parse()).where == Temporary("builtin")


def test_a_restart_command_is_words_and_not_a_script():
    args = parse(*OWN_FLAGS, "--disruptive", "--restart-command", "ssh 'a b' $(x); y")
    assert command.settings(args).where.restart_command == ["ssh", "a b", "$(x);", "y"]


@pytest.mark.parametrize(
    ("argv", "complaint"),
    [
        (["--kubeconfig", "f"], "needs --node-name and --image"),
        (["--image", "i"], "--image needs --kubeconfig"),
        ([*OWN_FLAGS, "--node", "kubelet"], "--node cannot go with --kubeconfig"),
        ([*OWN_FLAGS, "--restart-command", "x"], "--restart-command needs --disruptive"),
        ([*OWN_FLAGS, "--disruptive", "--restart-command", "'x"], "cannot be split"),
        ([*OWN_FLAGS, "--disruptive", "--kubelet-config", "c"], "needs --kubelet-root"),
        (["--dir", "d", "--node", "kubelet"], "--node cannot go with --dir"),
        (["--hold", "nan"], "--hold must be a positive"),
        (["--hold", "0"], "--hold must be a positive"),
        (["--patience", "-1"], "--patience must be a positive"),
        (["--parallel", "0"], "--parallel must be at least 1"),
        (["--only", ","], "--only needs at least one id"),
        (["../x"], "there is no suite '../x'; the suites are .*device_plugin_multiple"),
        (["--junit", "/dev/null/x.xml"], "--junit: cannot write"),
    ],
)
def test_a_wrong_call_is_refused_before_anything_starts(argv, complaint):
    with pytest.raises(UsageError, match=complaint):
        command.run(parse(*argv))


def test_a_users_node_is_not_disturbed_without_their_word():
    missing = lacks(OWN)
    assert all("--disruptive" in missing[key] for key in ("restart", "reconfigure", "whole_node"))
    allowed = lacks(EVERYTHING)
    assert allowed.keys() == {"kill", "reboot", "simulate", "switch_gates"}


def test_the_sockets_of_this_machine_are_not_taken_for_another_nodes():
    assert "--kubelet-root" in lacks(replace(EVERYTHING, kubelet_root=None))["reconfigure"]
    missing = lacks(EVERYTHING, here=False)
    assert "on the node itself" in missing["sockets"]
    assert "reconfigure" in missing


def test_a_users_configuration_comes_back_byte_for_byte(tmp_path):
    config = tmp_path / "config.yaml"
    original = b"# mine\r\nmaxPods: 7\r\nfeatureGates: {A: true}\r\n"
    config.write_bytes(original)
    config.chmod(0o600)
    rewrite_config(config, {"cpuManagerPolicy": "static"})
    rewrite_config(config, {"featureGates": {"B": False}})
    assert json.loads(config.read_text()) == {"maxPods": 7, "featureGates": {"A": True, "B": False}}
    assert config.stat().st_mode & 0o777 == 0o600
    rewrite_config(config, {})
    assert config.read_bytes() == original
    assert not backup_of(config).exists()


@pytest.mark.parametrize(
    "path",
    [
        "kubepods/burstable/poda-1/c0ffee",
        "kubepods.slice/kubepods-poda_1.slice/cri-containerd-c0ffee.scope",
        "docker/node/kubelet.slice/kubepods-poda_1.slice/crio-c0ffee.scope",
    ],
)
def test_a_containers_cgroup_is_found_under_either_driver(tmp_path, path):
    wanted = tmp_path / path
    wanted.mkdir(parents=True)
    wanted.with_name("crio-conmon-c0ffee.scope").mkdir()
    root = Cgroup({"": tmp_path})
    assert cgroups.find(root, "a-1", "c0ffee").directory("cpu") == wanted
    assert cgroups.find(root, "a-1").directory("cpu") == wanted.parent
    assert cgroups.find(root, "b-2") is None


def test_what_a_kubelet_says_of_itself_is_understood():
    assert parse_version("v1.34.3+k3s1") == (1, 34)
    metrics = (
        'kubernetes_feature_enabled{name="A",stage="BETA"} 1\n'
        'kubernetes_feature_enabled{name="B",stage=""} 0\nother 1\n'
    )
    assert parse_feature_gates(metrics) == {"A": True, "B": False}
    assert exit_code(b'{"status": "Success"}') == 0
    assert exit_code(b'{"details": {"causes": [{"reason": "ExitCode", "message": "3"}]}}') == 3


@given(st.text("0123456789.vhmsx", max_size=40))
def test_any_text_gives_a_value_or_our_own_error(text):
    try:
        outcome = parse_version(text)
    except UsageError as error:
        outcome = str(error)
    assert outcome
