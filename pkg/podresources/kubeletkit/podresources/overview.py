"""Who holds what in a cluster: the nodes' reports, joined with the API's DRA devices.

The API knows which claim has a device and for which pods it is reserved. Only a report knows
which containers use the claim, and so on which node a device on the network is in use. Whatever
cannot be read is a `Gap`, and the rest is shown without it.
"""

import asyncio
from collections.abc import Awaitable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from kubeletkit.core import KubeletKitError
from kubeletkit.internal.kube import ApiError, Client, url
from kubeletkit.internal.model import Json, name, namespace
from kubeletkit.internal.model.devices import Device, DeviceIndex, Hold
from kubeletkit.podresources.remote import Unseen, read_reports, read_taint_rules
from kubeletkit.podresources.report import Report

_DRA = "resource.k8s.io/v1"
_HOLDINGS = "plugins' devices, CPUs and memory"


class Gap(NamedTuple):
    """`what` could not be seen, on `nodes` or anywhere. `reason` is for programs."""

    what: str
    reason: str
    why: str
    nodes: tuple[str, ...] = ()


class Use(NamedTuple):
    """A hold, and one who uses it. `pod` may be `podgroups/NAME`. What is not known is empty."""

    node: str
    pod: str
    container: str
    hold: Hold


@dataclass(frozen=True)
class Overview:
    """`nodes` are those that were `chosen` by name, or else all."""

    nodes: Mapping[str, Json]
    chosen: bool
    reports: Mapping[str, Report]
    index: DeviceIndex
    knows_claims: bool
    gaps: Sequence[Gap]

    @cached_property
    def devices(self) -> dict[str, list[Device]]:
        """The DRA devices by node, with those on the network under the empty name."""
        by_node: dict[str, list[Device]] = {}
        for device in self.index.devices.values():
            if not self.chosen or any(map(device.reaches, self.nodes.values())):
                by_node.setdefault(device.node or "", []).append(device)
        return by_node

    def state(self, device: Device) -> str:
        return self.index.state(device) if self.knows_claims else "unknown"

    def uses(self) -> Iterator[Use]:
        shown = {device.id for devices in self.devices.values() for device in devices}
        all_reported = len(self.reports) == len(self.nodes)
        for device_id, holds in self.index.holds.items():
            device = self.index.devices.get(device_id)
            for hold in holds:
                home = device.node if device else _allocated_node(hold.claim)
                for node, pod, container in self._users(hold):
                    use = Use(home or node, pod, container, hold)
                    # A pod that none of the chosen nodes lists runs on another.
                    elsewhere = all_reported and pod and "/" not in pod
                    maybe_here = not use.node and device_id in shown and not elsewhere
                    if not self.chosen or use.node in self.nodes or maybe_here:
                        yield use

    def _users(self, hold: Hold) -> list[tuple[str, str, str]]:
        space = namespace(hold.claim)
        users = self._containers.get((space, name(hold.claim)), [])
        listed = {pod for _, pod, _ in users}
        others = (pod for pod in hold.consumers if pod not in listed)
        reserved = [(self._pod_nodes.get((space, pod), ""), pod, "") for pod in others]
        return users + reserved or [("", "", "")]

    @cached_property
    def _pod_nodes(self) -> dict[tuple[str, str], str]:
        return {(p.namespace, p.name): node for node, r in self.reports.items() for p in r.pods}

    @cached_property
    def _containers(self) -> dict[tuple[str, str], list[tuple[str, str, str]]]:
        """The node, pod and container of each claim's users."""
        users: dict[tuple[str, str], list[tuple[str, str, str]]] = {}
        for node, report in self.reports.items():
            for pod in report.pods:
                for container in pod.containers:
                    for claim in container.claims:
                        user = node, pod.name, container.name
                        users.setdefault((pod.namespace, claim.name), []).append(user)
        return users


async def read_overview(
    client: Client, node_names: Sequence[str], claims_in: str | None, timeout: float
) -> Overview:
    """Of these nodes, or of all. `claims_in` is a namespace, and `timeout` is for each node.

    Raises if the API server cannot be used, a named node does not exist, or nothing may be read.
    """
    gaps: list[Gap] = []

    async def listed(resource: str, what: str, call: Awaitable[Sequence[Json]]) -> Sequence[Json]:
        try:
            return await call
        except ApiError as error:
            if error.status in (0, 401):
                raise
            if error.status != 404:  # A cluster without DRA has no such devices to miss.
                unseen = Unseen.of(error, "list", resource)
                gaps.append(Gap(what, unseen.reason, unseen.why))
            return ()

    one = f"metadata.name={node_names[0]}" if len(node_names) == 1 else None
    claims_url = url("resourceclaims", claims_in, api=_DRA)
    every_node = "the Node objects" if node_names else f"{_HOLDINGS} on nodes without DRA devices"
    found = await listed("nodes", every_node, client.list(url("nodes"), fieldSelector=one))
    knows_nodes = not gaps
    slices, claims, rules = await asyncio.gather(
        listed("resourceslices", "DRA devices", client.list(url("resourceslices", api=_DRA))),
        listed("resourceclaims", "who holds DRA devices", client.list(claims_url)),
        listed("devicetaintrules", "taints from rules", read_taint_rules(client)),
    )
    index = DeviceIndex(slices, claims, rules)
    knows_claims = not any(gap.what == "who holds DRA devices" for gap in gaps)
    nodes = {name(node): node for node in found}
    if missing := [each for each in node_names if knows_nodes and each not in nodes]:
        raise KubeletKitError(f'node "{missing[0]}" not found')
    names = node_names or nodes or {device.node for device in index.devices.values() if device.node}
    nodes = {each: nodes.get(each) or {"metadata": {"name": each}} for each in sorted(names)}

    answers = await read_reports(client, list(nodes.values()), timeout)
    reports = {node: answer for node, answer in answers.items() if isinstance(answer, Report)}
    all_gaps = [*sorted(gaps), *_node_gaps(answers)]
    if gaps and not (reports or slices or claims or knows_claims):
        raise KubeletKitError(f"nothing can be read: {'; '.join(gap.why for gap in all_gaps)}")
    return Overview(nodes, bool(node_names), reports, index, knows_claims, all_gaps)


def _node_gaps(answers: Mapping[str, Report | Unseen]) -> list[Gap]:
    nodes: dict[tuple[str, str, str], list[str]] = {}
    for node, answer in answers.items():
        if isinstance(answer, Unseen):
            gap = _HOLDINGS, str(answer.reason), answer.why
        elif answer.stale:
            gap = "the latest assignments", "Stale", "the kubelet is down or has just restarted"
        elif answer.allocatable is None:
            gap = "what is allocatable", "Unsupported", "the kubelet has no GetAllocatableResources"
        else:
            continue
        nodes.setdefault(gap, []).append(node)
    return [Gap(*gap, tuple(names)) for gap, names in nodes.items()]


def _allocated_node(claim: Json) -> str | None:
    """The one node that the allocation is good for, if it is so bound."""
    match claim["status"]["allocation"].get("nodeSelector"):
        case {"nodeSelectorTerms": [{"matchFields": [{"operator": "In", "values": [node]}]}]}:
            return str(node)
    return None
