"""What a scenario can require of the node. A need answers with what is missing, or with None."""

from collections.abc import Awaitable, Callable

from kubeletkit.e2e.harness.node import Node
from kubeletkit.e2e.harness.versions import parse_version

Need = Callable[[Node], Awaitable[str | None]]


def _ability(name: str) -> Need:
    async def need(node: Node) -> str | None:
        return node.target.lacks.get(name)

    return need


whole_node = _ability("whole_node")
"""The case fills the node, so that other pods might not fit."""

restart = _ability("restart")
"""`node.restart()`."""

kill = _ability("kill")
"""`node.restart(kill=True)` and `node.restart(while_stopped=...)`."""

reboot = _ability("reboot")
"""`node.restart(reboot=True)`."""

reconfigure = _ability("reconfigure")
"""`node.reconfigure(...)`."""

simulated_machine = _ability("simulate")
"""`node.reconfigure(machine=...)` must really give that machine."""

switch_gates = _ability("switch_gates")
"""`node.set_feature_gates(...)`, which also restarts the control plane."""

sockets = _ability("sockets")
"""`node.paths`: the kubelet's sockets and files."""

cgroups = _ability("cgroups")
"""Enforced limits, for a case that means nothing without them. Others use `case.cgroup`."""


def cpus(count: int) -> Need:
    """That many online CPUs, real or else simulated by `node.reconfigure(machine=...)`."""

    async def need(node: Node) -> str | None:
        online = node.capacity("cpu")
        if online >= count or "simulate" not in node.target.lacks:
            return None
        return f"needs {count} CPUs; the node has {online}"

    return need


def kubelet(since: str) -> Need:
    async def need(node: Node) -> str | None:
        if node.version >= parse_version(since):
            return None
        return f"needs kubelet {since} or later; this is {node.version_text}"

    return need


def api_server(*, before: str) -> Need:
    async def need(node: Node) -> str | None:
        text = (await node.client.get("/version"))["gitVersion"]
        if parse_version(text) >= parse_version(before):
            return f"needs an API server before {before}; this is {text}"
        return None

    return need


def api(group_version: str) -> Need:
    """The API server serves, for example, `resource.k8s.io/v1`."""

    async def need(node: Node) -> str | None:
        if await node.client.find(f"/apis/{group_version}"):
            return None
        return f"needs the API {group_version}, which this cluster does not serve"

    return need


def gate(name: str, *, on: bool | None = True) -> Need:
    """The kubelet has this feature gate on, or off; with `on=None`, it only has to know it."""

    async def need(node: Node) -> str | None:
        gates = await node.feature_gates()
        if name not in gates:
            return f"needs the feature gate {name}, which kubelet {node.version_text} does not have"
        if on is not None and gates[name] != on:
            return f"needs the feature gate {name} to be {'on' if on else 'off'}"
        return None

    return need
