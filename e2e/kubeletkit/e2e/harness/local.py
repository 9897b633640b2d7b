"""A local cluster's node, built-in or real, as the node under test."""

import contextlib
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from kubeletkit.cluster import Cluster, ClusterOptions, local_cluster, programs
from kubeletkit.e2e.harness.target import Target, merged
from kubeletkit.e2e.harness.waiting import patience_factor
from kubeletkit.e2e.settings import Running, Shape, Temporary
from kubeletkit.images.host import HOST_IMAGE
from kubeletkit.internal.releases import GATES, LOCKED, Release, parse_release
from kubeletkit.node.config import load_config


@dataclass(kw_only=True)
class LocalTarget(Target):
    cluster: Cluster
    original: ClusterOptions

    async def restart(self, **how: Any) -> None:
        await self.cluster.restart_node(**how)

    async def reconfigure(self, changes: Mapping[str, Any], machine: str | None) -> None:
        await self.cluster.restart_node(
            config=merged(self.original.config, changes),
            machine=machine or _machine(self.original, self.node_name) or "",
            while_stopped=self.drop_cpu_checkpoint,
        )

    async def set_feature_gates(self, changes: Mapping[str, bool]) -> None:
        await self.cluster.set_feature_gates({**self.original.feature_gates, **changes})

    def runtime_pid(self) -> int | None:
        return self.cluster.pid("node" if self.original.node == "builtin" else "containerd")

    async def feature_gates(self) -> Mapping[str, bool] | None:
        if self.original.node != "builtin":
            return None
        options = self.cluster.options
        given = {**options.config.get("featureGates", {}), **options.feature_gates}
        chosen = {**self.cluster.feature_gates, **given}
        return {gate: chosen.get(gate, on) for gate, on in load_config(None).feature_gates.items()}


@contextlib.asynccontextmanager
async def local_target(where: Temporary | Running) -> AsyncIterator[Target]:
    if isinstance(where, Running):
        yield _target(Cluster.open(where.directory), temporary=False)
        return
    options = ClusterOptions(
        node=where.node,
        kubernetes=where.kubernetes,
        kubernetes_bin=where.kubernetes_bin,
        timeout=ClusterOptions.timeout * patience_factor.get(),
        nodes=where.shape.nodes,
        machine=where.machine,
    )
    if where.shape.on or where.shape.off:
        gates = switchable(where.shape, await _release(options), where.node)
        options = replace(options, feature_gates=gates)
    async with local_cluster(options) as cluster:
        yield _target(cluster, temporary=True)


def switchable(shape: Shape, release: Release, node: str) -> dict[str, bool]:
    """Those of the shape's gates that such a cluster can be started with."""

    def can_switch(name: str) -> bool:
        gate = GATES[name]
        known = gate.is_known_to(release) or (gate.backported and node == "builtin")
        return known and gate.stage(release) is not LOCKED

    return {name: name in shape.on for name in (*shape.on, *shape.off) if can_switch(name)}


async def _release(options: ClusterOptions) -> Release:
    server = (await programs.find_programs(options))["kube-apiserver"]
    return parse_release(await programs.kubernetes_version(server))


def _machine(options: ClusterOptions, node: str) -> str | None:
    return options.machines.get(node, options.machine)


def _target(cluster: Cluster, *, temporary: bool) -> Target:
    lacks = {}
    if _machine(cluster.options, cluster.node_name):
        lacks["real_machine"] = "needs real CPUs, and the machine is simulated"
    if cluster.cgroup is None:
        lacks["cgroups"] = "the node cannot write cgroups without root or a delegated subtree"
    return LocalTarget(
        cluster=cluster,
        original=cluster.options,
        kubeconfig=cluster.kubeconfig,
        node_name=cluster.node_name,
        other_nodes=list(cluster.nodes)[1:],
        image=HOST_IMAGE,
        paths=cluster.paths,
        cgroup=cluster.cgroup,
        lacks=lacks,
        temporary=temporary,
        logs={"node": cluster.log("node")},
    )
