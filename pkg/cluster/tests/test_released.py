"""What release 68e12c3 stored still opens whole. Those files are never rewritten."""

import json
import subprocess

import pytest

from kubeletkit.cluster import Cluster, ClusterError, ClusterOptions
from kubeletkit.cluster._process import environment, python


@pytest.fixture
def cluster(released):
    record = released / "cluster.json"
    # A record names its own folder.
    record.write_text(record.read_text().replace("/tmp/cluster", str(released)))
    return Cluster.open(released)


def test_a_clusters_record(cluster):
    assert cluster.version == "1.34.3"
    assert cluster.options == ClusterOptions(
        config={"cpuManagerPolicy": "static", "reservedSystemCPUs": "0"},
        machine="2x2x1",
        feature_gates={"ResourceHealthStatus": True},
    )
    assert cluster.paths.root == cluster.directory / "kubelet"
    assert cluster.log("node") == cluster.directory / "logs/node.log"
    assert cluster.cgroup is not None


@pytest.mark.parametrize(("node", "machine"), [("builtin", "telco"), ("kubelet", "2x4x2")])
async def test_a_machine_that_its_supervisor_could_not_serve_is_refused(cluster, node, machine):
    record = json.loads((path := cluster.directory / "cluster.json").read_text())
    record["options"] |= {"node": node, "machine": None}
    path.write_text(json.dumps(record))
    with pytest.raises(ClusterError, match="an older kubeletkit started.*`down` and `up`"):
        await cluster.restart_node(machine=machine)


async def test_a_cluster_that_was_killed_can_be_cleared(cluster):
    assert not (await cluster.status()).running
    await cluster.down()
    assert not cluster.directory.exists()


@pytest.mark.parametrize(
    ("module", "arguments", "complaint"),
    [
        ("_init", ["FOLDER", "0", "1"], "Socket operation on non-socket"),
        ("_kubelet.proxy", ["FOLDER"], "there is no cluster in"),
        ("_podgroups", [], "arguments are required: --kubeconfig, --pki, --port"),
    ],
)
def test_its_supervisor_finds_the_programs_that_it_starts(tmp_path, module, arguments, complaint):
    arguments = [each.replace("FOLDER", str(tmp_path)) for each in arguments]
    command = python(f"kubeletkit.cluster.{module}", *arguments)
    ended = subprocess.run(
        command, env=environment(), input="", capture_output=True, text=True, check=False
    )
    assert complaint in ended.stderr
