"""Reads nodes' reports through the API server, and says why where it cannot.

A kubelet serves pod resources only on its socket, so the way in is the exporter's pod
(`pods/proxy`). The built-in node serves the same report on its own port (`nodes/proxy`).
"""

import asyncio
import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from kubeletkit.internal.convert import InvalidValue, member
from kubeletkit.internal.kube import ApiError, Client, url
from kubeletkit.internal.model import Json, app_containers, name, namespace
from kubeletkit.podresources.report import PATH, Report

EXPORTER_LABEL = "app.kubernetes.io/name=kubeletkit-exporter"
EXPORTER_PORT = 9402
BUILT_IN = "kubeletkit built-in node"
AT_ONCE = 64
MAX_REPLY = 16 * 2**20


@dataclass(frozen=True)
class Unseen:
    """Why something could not be read. Nodes with the same trouble have equal values."""

    reason: Literal["NoExporter", "Forbidden", "Timeout", "Failed"]
    why: str

    @staticmethod
    def of(error: ApiError, verb: str, resource: str) -> "Unseen":
        if error.status == 403:
            return Unseen("Forbidden", f"you may not {verb} {resource}")
        return Unseen("Failed", f"cannot {verb} {resource}: {error}")


class _Route(NamedTuple):
    who: str
    resource: str
    path: str


async def read_reports(
    client: Client, nodes: Sequence[Json], timeout: float = 10.0
) -> dict[str, Report | Unseen]:
    """By node. Each has `timeout` seconds. Of a Node that cannot be read, give only the name."""
    only = f"spec.nodeName={name(nodes[0])}" if len(nodes) == 1 else None
    exporters: dict[str, list[Json]] = {}
    absent = Unseen("NoExporter", f"no pod with the label {EXPORTER_LABEL} runs there")
    try:
        for pod in await client.list(url("pods"), labelSelector=EXPORTER_LABEL, fieldSelector=only):
            if pod.get("status", {}).get("phase") == "Running":
                exporters.setdefault(pod["spec"]["nodeName"], []).append(pod)
    except ApiError as error:
        absent = Unseen.of(error, "list", "pods in all namespaces, to find the exporter")
    turns = asyncio.Semaphore(AT_ONCE)

    async def read(node: Json) -> Report | Unseen:
        failures = []
        for route in _routes(node, exporters.get(name(node), ())):
            async with turns:
                answer = await _ask(client, route, timeout)
            if isinstance(answer, Report):
                return answer
            failures.append(answer)
        guessed = "status" not in node and name(node) not in exporters
        return failures[-1] if failures and not guessed else absent

    return dict(zip(map(name, nodes), await asyncio.gather(*map(read, nodes)), strict=True))


async def read_report(client: Client, node_name: str, timeout: float = 10.0) -> Report | Unseen:
    """One node's, with a real kubelet's topology policy if the caller may `get nodes/proxy`."""
    node = {"metadata": {"name": node_name}}
    with contextlib.suppress(ApiError):
        node = await client.get(url("nodes", name=node_name))
    report = (await read_reports(client, [node], timeout))[node_name]
    if isinstance(report, Report) and report.topology_policy is None:
        with contextlib.suppress(ApiError, TimeoutError, InvalidValue):
            async with asyncio.timeout(timeout):
                reply = await client.get(url("nodes", None, node_name, "proxy/configz"))
            config = member(reply, "kubeletconfig", dict)
            policy = member(config, "topologyManagerPolicy", str)
            scope = member(config, "topologyManagerScope", str)
            return replace(report, topology_policy=policy or None, topology_scope=scope or None)
    return report


async def read_taint_rules(client: Client) -> Sequence[Json]:
    """The DeviceTaintRules, in whichever version has them: none, on most clusters before 1.37."""
    group = await client.find("/apis/resource.k8s.io") or {}
    for api in (version["groupVersion"] for version in group.get("versions", ())):
        served = (await client.get(f"/apis/{api}"))["resources"]
        if any(resource["name"] == "devicetaintrules" for resource in served):
            return await client.list(url("devicetaintrules", api=api))
    return ()


def _routes(node: Json, exporters: Sequence[Json]) -> Iterator[_Route]:
    direct = _Route("the node", "nodes/proxy", url("nodes", None, name(node), f"proxy{PATH}"))
    built_in = node.get("status", {}).get("nodeInfo", {}).get("osImage") == BUILT_IN
    # A Node that could not be read may be a built-in one.
    if built_in or ("status" not in node and not exporters):
        yield direct
    # Anyone can put the label on a pod, but few may mount the host's socket.
    mounting = [p for p in exporters if any("hostPath" in v for v in p["spec"].get("volumes", ()))]
    for pod in mounting or exporters:
        ports = (port for each in app_containers(pod) for port in each.get("ports", ()))
        port = {p.get("name"): p["containerPort"] for p in ports}.get("metrics", EXPORTER_PORT)
        path = f"{url('pods', namespace(pod), name(pod))}:{port}/proxy{PATH}"
        yield _Route("the exporter", f"pods/proxy in namespace {namespace(pod)}", path)


async def _ask(client: Client, route: _Route, timeout: float) -> Report | Unseen:
    try:
        async with asyncio.timeout(timeout), client.stream("GET", route.path) as response:
            body = bytearray()
            async for chunk in response.content.iter_any():
                body += chunk
                if len(body) > MAX_REPLY:
                    return Unseen("Failed", f"{route.who} sent over {MAX_REPLY >> 20} MiB")
        return Report.from_json(json.loads(body))
    except TimeoutError:
        return Unseen("Timeout", f"{route.who} did not answer in {timeout:g}s")
    except ApiError as error:
        if error.status == 404 and not error.body:  # The API server's own 404 is a Status.
            return Unseen("Failed", f"{route.who} does not serve {PATH}: upgrade it")
        return Unseen.of(error, "get", route.resource)
    except (ValueError, RecursionError) as error:
        return Unseen("Failed", f"the reply of {route.who} cannot be read: {error}")
