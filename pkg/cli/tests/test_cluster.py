import pytest

from kubeletkit.cli import main


@pytest.fixture
def cluster(capsys, monkeypatch):
    monkeypatch.setenv("KUBELETKIT_CACHE", "/dev/null/cache")  # No test here may get as far.

    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(["cluster", *map(str, arguments)])
        return ended.value.code, capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    "action", ["status", "restart-node", "feature-gates", "device list", "device fail a"]
)
def test_without_a_cluster_the_user_is_told_how_to_start_one(cluster, short_tmp, action):
    status, message = cluster(*action.split(), "--dir", short_tmp)
    assert status == 1
    assert "`kubeletkit cluster up` starts one" in message


def test_down_succeeds_where_nothing_is_left(cluster, short_tmp):
    assert cluster("down", "--dir", short_tmp / "gone")[0] == 0


def test_down_leaves_a_folder_that_is_not_a_clusters_alone(cluster, short_tmp):
    (short_tmp / "kubeconfig").write_text("mine")
    assert cluster("down", "--dir", short_tmp)[0] == 1
    assert (short_tmp / "kubeconfig").read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--feature-gates", "A=maybe"], "NAME=true or NAME=false"),
        (["--machine", "kubeletkit-2=1x2x1"], "has no node 'kubeletkit-2'"),
        (["--machine", "big"], "SOCKETSxCORESxTHREADS"),
        (["--config", "missing.yaml"], "missing.yaml"),
        (["--kubernetes-bin", "missing"], "has no executable kube-apiserver"),
    ],
)
def test_a_wrong_call_is_refused_before_anything_is_made(cluster, short_tmp, arguments, cause):
    status, message = cluster("up", "--dir", short_tmp / "c", *arguments)
    assert (status, cause in message) == (2, True), message
    assert not any(short_tmp.iterdir())


@pytest.mark.parametrize(
    ("text", "cause"),
    [("address: 0.0.0.0", "sets address itself"), ("maxPods: lots", "maxPods"), ("[]", "mapping")],
)
def test_a_bad_configuration_is_refused_before_anything_is_made(cluster, short_tmp, text, cause):
    (config := short_tmp / "config.yaml").write_text(text)
    status, message = cluster("up", "--dir", short_tmp / "c", "--config", config)
    assert (status, cause in message) == (2, True), message
    assert not (short_tmp / "c").exists()


def test_a_whole_configuration_is_found_among_kubeadms_documents(cluster, short_tmp):
    documents = "kind: InitConfiguration\n---\nkind: KubeletConfiguration\nport: 1\nmaxPods: lots"
    (config := short_tmp / "config.yaml").write_text(documents)
    up = "up", "--dir", short_tmp / "c"
    assert "--adapt-config" in cluster(*up, "--config", config)[1]
    assert "maxPods" in cluster(*up, "--config", config, "--adapt-config")[1]
    assert "goes with --config" in cluster(*up, "--adapt-config")[1]
