"""How a resize would end, once the API server has accepted it as a dry run."""

import asyncio
import contextlib
from dataclasses import dataclass

from kubeletkit.internal.kube import ApiError, Client, expected_shape, url
from kubeletkit.internal.model import Json, uid
from kubeletkit.resize._plan import Plan, plan
from kubeletkit.resize._sizes import generation_of
from kubeletkit.resize._verdict import Outcome, Verdict, verdict
from kubeletkit.resize.status import not_running


def forecast(applied: Json, fit: Verdict | None) -> Verdict:
    now = verdict(applied, generation_of(applied))
    if now.outcome is Outcome.GONE or not applied["spec"].get("nodeName"):
        return now
    if fit is None:
        return Verdict(Outcome.DONE, "it is valid; without rights to read the node, fit is unknown")
    if fit and (stopped := not_running(applied)):
        return Verdict(Outcome.DONE, stopped)
    return fit


@dataclass(frozen=True)
class _Node:
    node: Json
    pods: dict[str, Json]
    pins_cpus: bool
    pins_memory: bool


class Planner:
    """Plans resizes as if each that fits were then made. It reads each node once."""

    def __init__(self, client: Client, version: str) -> None:
        self._client = client
        self._version = version
        self._nodes: dict[str, _Node | None] = {}

    async def plan(self, pod: Json, desired: Json) -> Plan:
        name = pod["spec"].get("nodeName")
        if name and name not in self._nodes:
            self._nodes.setdefault(name, await self._read(name))
        if (host := self._nodes.get(name)) is None:
            return plan(pod, desired, version=self._version)
        planned = plan(
            pod,
            desired,
            version=self._version,
            node=host.node,
            node_pods=host.pods.values(),
            static_cpu_policy=host.pins_cpus,
            static_memory_policy=host.pins_memory,
        )
        if planned.fit and (key := (pod.get("metadata") or {}).get("uid")):
            host.pods[key] = desired | {"status": {}}  # With no status, the spec is what it holds.
        return planned

    async def _read(self, name: str) -> _Node | None:
        try:
            node = await self._client.get(url("nodes", None, name))
            pods = await self._client.list(url("pods"), fieldSelector=f"spec.nodeName={name}")
        except ApiError as error:
            if error.status not in (403, 404):
                raise
            return None
        with expected_shape():
            by_uid = {uid(pod): pod for pod in pods}
        return _Node(node, by_uid, *await self._pins(name))

    async def _pins(self, node: str) -> tuple[bool, bool]:
        """CPUs, and memory. The Node object does not tell, and few callers may ask the kubelet."""
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(2):
                reply = await self._client.get(url("nodes", None, node, "proxy/configz"))
                with expected_shape():
                    config = reply["kubeletconfig"]
                    cpus, memory = config["cpuManagerPolicy"], config.get("memoryManagerPolicy")
                    return cpus == "static", memory == "Static"
        return False, False
