"""The built-in node's static memory manager and huge page volumes, on this machine's kernel."""

import json

from kubeletkit.cluster import ClusterOptions, local_cluster
from kubeletkit.podresources import AsyncClient

from .clusters import ROOT_ONLY, kubectl, run_pod

STATIC = {
    "memoryManagerPolicy": "Static",
    "evictionHard": {"memory.available": "100Mi"},
    "reservedMemory": [{"numaNode": 0, "limits": {"memory": "100Mi"}}],
}


async def blocks(cluster):
    async with AsyncClient(cluster.paths) as client:
        (container,) = (await client.get("p")).containers
    return {block.type: (block.size, *block.numa_nodes) for block in container.memory}


@ROOT_ONLY
async def test_a_pod_gets_pinned_memory_and_a_hugetlbfs_and_keeps_them_over_a_restart():
    async with local_cluster(ClusterOptions(config=STATIC)) as cluster:
        node = json.loads(kubectl(cluster, "get", "node", cluster.node_name, "-ojson"))
        assert "hugepages-2Mi" in node["status"]["capacity"]
        # Few machines set pages aside, and a request for none still names their size.
        run_pod(
            cluster,
            spec={"volumes": [{"name": "v", "emptyDir": {"medium": "HugePages"}}]},
            resources={"limits": {"cpu": "100m", "memory": "64Mi", "hugepages-2Mi": "0"}},
            volumeMounts=[{"name": "v", "mountPath": "/huge"}],
        )
        before = await blocks(cluster)
        size, numa_node = before["memory"]
        assert size == 64 << 20
        await cluster.restart_node()
        assert await blocks(cluster) == before
        script = "grep Mems_allowed_list /proc/1/status; stat -f -c '%T %S' /huge"
        seen = kubectl(cluster, "exec", "p", "--", "sh", "-c", script).split()
        assert seen == ["Mems_allowed_list:", str(numa_node), "hugetlbfs", str(2 << 20)]
