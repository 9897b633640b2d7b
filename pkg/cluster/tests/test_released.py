"""What release 68e12c3 stored still opens whole. Those files are never rewritten."""

import pytest

from kubeletkit.cluster import Cluster, ClusterOptions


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


async def test_a_cluster_that_was_killed_can_be_cleared(cluster):
    assert not (await cluster.status()).running
    await cluster.down()
    assert not cluster.directory.exists()
