"""What a scenario can require of the node. A need answers with what is missing, or with None."""

from collections.abc import Awaitable, Callable

from kubeletkit.e2e.harness.node import Node
from kubeletkit.e2e.harness.pods import amounts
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

real_machine = _ability("real_machine")
"""The node was not started with `--machine`, so its CPU sets reach the kernel."""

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
        server, _ = await node.features()
        if server.version >= parse_version(before):
            return f"needs an API server before {before}; this is 1.{server.version[1]}"
        return None

    return need


def feature(name: str, *, in_api_server: bool = True, in_kubelet: bool = True) -> Need:
    """The cluster has this gate or fact of `internal.releases`, such as `PodLevelResources`."""

    async def need(node: Node) -> str | None:
        server, kubelet = await node.features()
        if in_api_server and (missing := server.lacks(name)):
            return f"{missing} on the API server"
        if in_kubelet and (missing := kubelet.lacks(name)):
            return f"{missing} on the kubelet"
        return None

    return need


def without(name: str) -> Need:
    """The API server has this gate off, or is older than it."""

    async def need(node: Node) -> str | None:
        server, _ = await node.features()
        return f"needs an API server without {name}" if name in server else None

    return need


def nodes(count: int) -> Need:
    """That many in `node.names`."""

    async def need(node: Node) -> str | None:
        return None if len(node.names) >= count else f"needs a local cluster of {count} nodes"

    return need


async def resize(node: Node) -> str | None:
    """The subresource `/resize`, with its progress in the pod's conditions."""
    for name in ("ResizeConditions", "InPlacePodVerticalScaling"):
        if missing := await feature(name)(node):
            return missing
    return None


def room(**wanted: str) -> Need:
    """That much, such as `cpu="800m"`, is not requested by other pods."""

    async def need(node: Node) -> str | None:
        for resource, amount in amounts(wanted).items():
            if await node.free(resource) < amount:
                return f"needs {wanted[resource]} of {resource} that no other pod has requested"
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
