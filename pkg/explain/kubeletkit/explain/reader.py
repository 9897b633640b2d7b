"""Reads what an explanation needs, and no more. It only gets and lists."""

import asyncio
import re
from collections.abc import Awaitable, Sequence
from dataclasses import replace
from typing import Any

from kubeletkit.core import KubeletKitError
from kubeletkit.explain._claims import explain_claim, waiting_user
from kubeletkit.explain._findings import Explanation
from kubeletkit.explain._outlook import extended_resources
from kubeletkit.explain._pod_claims import claim_names
from kubeletkit.explain._pods import explain_pod
from kubeletkit.explain._rejected import is_rejected, needs_holdings
from kubeletkit.explain._snapshot import Snapshot, condition, status
from kubeletkit.internal.kube import ApiError, Client, expected_shape, url
from kubeletkit.internal.model import Json, is_finished, namespace, uid
from kubeletkit.podresources.remote import Unseen, read_report, read_taint_rules

_DRA = "resource.k8s.io/v1"
_ACTIVE = "status.phase!=Failed,status.phase!=Succeeded"


async def read_pod(client: Client, within: str, name: str) -> Explanation:
    reader = _Reader(client)
    pod = await reader.subject("pod", url("pods", within, name), within, name)
    with expected_shape():
        return explain_pod(pod, await reader.snapshot(reader.for_pod(pod)))


async def read_claim(client: Client, within: str, name: str) -> Explanation:
    reader = _Reader(client)
    path = url("resourceclaims", within, name, api=_DRA)
    claim = await reader.subject("ResourceClaim", path, within, name)
    pods = await reader.list("pods", within, fieldSelector="status.phase=Pending")
    with expected_shape():
        if pod := waiting_user(claim, pods or ()):
            reads = reader.for_pod(pod)
        else:
            reads = {} if status(claim).get("allocation") else reader.for_allocation(within)
        cluster = await reader.snapshot(reads)
        return explain_claim(claim, cluster if cluster.pods else replace(cluster, pods=pods))


class _Reader:
    """What it cannot read becomes None, and a line that says which verb on which resource."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._unread: list[str] = []

    async def subject(self, kind: str, path: str, within: str, name: str) -> Json:
        if found := await self._client.find(path):
            return found
        raise KubeletKitError(f"there is no {kind} {name} in namespace {within}; -n names another")

    async def snapshot(self, reads: dict[str, Awaitable[Any]]) -> Snapshot:
        found = dict(zip(reads, await asyncio.gather(*reads.values()), strict=True))
        return Snapshot(**found, unread=sorted(self._unread))

    def for_pod(self, pod: Json) -> dict[str, Awaitable[Any]]:
        within, node = namespace(pod), pod["spec"].get("nodeName")
        reads: dict[str, Awaitable[Any]] = {}
        on_node = f"spec.nodeName={node},{_ACTIVE}"
        if is_rejected(pod):
            reads = {"nodes": self._node(node), "pods": self.list("pods", fieldSelector=on_node)}
            if needs_holdings(pod):
                reads["report"] = self._report(node)
            return reads
        if is_finished(pod) or pod["metadata"].get("deletionTimestamp"):
            return reads
        if condition(status(pod), "PodResizePending").get("reason") == "Deferred":
            reads["pods"] = self.list("pods", fieldSelector=on_node)
        if status(pod).get("phase") == "Running":
            return reads
        claims = claim_names(pod)
        if None in claims.values():
            reads["templates"] = self.list("resourceclaimtemplates", within, _DRA)
        if node or None in claims.values():
            reads["events"] = self.list(
                "events", within, fieldSelector=f"involvedObject.uid={uid(pod)}"
            )
        if node and claims:
            reads["claims"] = self.list("resourceclaims", within, _DRA)
        if not node and (claims or extended_resources(pod)):
            reads |= self.for_allocation(within)
        if not node and extended_resources(pod):
            reads["pods"] = self.list("pods", fieldSelector=_ACTIVE)
        return reads

    def for_allocation(self, within: str) -> dict[str, Awaitable[Any]]:
        return {
            "minor": self._minor(),
            "nodes": self.list("nodes"),
            "classes": self.list("deviceclasses", api=_DRA),
            "slices": self.list("resourceslices", api=_DRA),
            "claims": self._claims(within),
            "taint_rules": self._taint_rules(),
        }

    async def list(
        self, resource: str, within: str | None = None, api: str = "v1", **query: str
    ) -> Sequence[Json] | None:
        try:
            return await self._client.list(url(resource, within, api=api), **query)
        except ApiError as error:
            if error.status == 404:  # The cluster has no DRA.
                return ()
            where = f" in namespace {within}" if within else ""
            everywhere = " in all namespaces" * (resource in ("pods", "resourceclaims"))
            self._note(error, "list", resource + (where or everywhere))
            return None

    async def _claims(self, within: str) -> Sequence[Json] | None:
        """Without the others, it is not known who holds what, but most causes still show."""
        claims = await self.list("resourceclaims", api=_DRA)
        return await self.list("resourceclaims", within, _DRA) if claims is None else claims

    async def _taint_rules(self) -> Sequence[Json]:
        try:
            return await read_taint_rules(self._client)
        except ApiError as error:
            self._note(error, "list", "devicetaintrules")
            return ()

    async def _node(self, name: str) -> Sequence[Json] | None:
        try:
            return [node] if (node := await self._client.find(url("nodes", name=name))) else []
        except ApiError as error:
            self._note(error, "get", "nodes")
            return None

    async def _report(self, node: str) -> object:
        report = await read_report(self._client, node)
        if isinstance(report, Unseen):
            self._unread.append(f"what pods hold on {node}: {report.why}")
            return None
        return report

    async def _minor(self) -> int:
        try:
            version = await self._client.get("/version")
        except ApiError as error:
            self._note(error, "get", "/version")
            return Snapshot.minor
        return int(re.sub(r"\D", "", version["minor"]))

    def _note(self, error: ApiError, verb: str, resource: str) -> None:
        self._unread.append(Unseen.of(error, verb, resource).why)
