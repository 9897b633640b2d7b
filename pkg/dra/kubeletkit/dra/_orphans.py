"""Unprepares the claims that no kubelet will, so that they do not hold their devices for ever.

A kubelet that loses its checkpoint forgets what it had prepared. The API cannot tell such a claim
from that of a force-deleted pod whose containers still run: both are gone. So a claim is an orphan
only if two looks, the delay apart, find none of these:

- in the API: the claim with its allocation, a pod on this node that may use it, or a node that has
  not been Ready throughout. A look that cannot read these counts for nothing, except that a driver
  need not have leave to list pods: a claim keeps its allocation until its pods are done or gone.
- on the node: the claim in the kubelet's checkpoint, or a process in the cgroup of one of its pods.
  Where the driver cannot see these, the delay stands in for them, since a kubelet that is Ready
  stops the containers of a pod that is gone.

A claim that is in order costs one request a period. There is no watch, since the API cannot select
one node's claims.
"""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from pathlib import Path

from kubeletkit.core import KubeletKitError, KubeletPaths
from kubeletkit.dra import rules
from kubeletkit.dra._journal import Journal
from kubeletkit.dra.protocol import RESOURCE_API
from kubeletkit.internal.hooks import error_text
from kubeletkit.internal.kube import ApiError, Client, url
from kubeletkit.internal.model import Json, is_finished, name, namespace, uid
from kubeletkit.internal.tasks import Signal, Tasks

_log = logging.getLogger(__name__)

_MIN_PERIOD = 1.0
_PROC = Path("/proc")


class _InUse(KubeletKitError):
    """Why a claim that has lost its allocation is not cleaned up yet."""


class Orphans:
    """Calls `clean_up(claim)` for each orphan in `journal`, while `run` runs."""

    def __init__(
        self,
        journal: Journal,
        client: Client,
        paths: KubeletPaths,
        node: str,
        clean_up: Callable[[Json], Awaitable[object]],
    ) -> None:
        self._journal = journal
        self._client = client
        self._checkpoint = paths.root / "dra_manager_state"
        self._node = node
        self._clean_up = clean_up
        self._followed: dict[str, Signal] = {}
        self._search = Signal()
        self._one_at_a_time = asyncio.Lock()

    def suspect(self, uids: Iterable[str]) -> None:
        """Look at these claims now, since they are in another's way."""
        self._search.set()
        for claim_uid in self._followed.keys() & uids:
            self._followed[claim_uid].set()

    async def run(self, delay: float) -> None:
        async with Tasks() as tasks:
            while True:
                for claim_uid in self._journal.uids() - self._followed.keys():
                    self._followed[claim_uid] = Signal()
                    tasks.spawn(self._follow(claim_uid, delay))
                await self._search.wait(max(delay, _MIN_PERIOD))

    async def _follow(self, claim_uid: str, delay: float) -> None:
        pods: set[str] = set()
        reported = None
        while True:
            try:
                if (entry := self._journal.load(claim_uid)) is None:
                    break
                if (first := await self._look(entry.claim, pods)) is not None:
                    _log.info("%s is orphaned, and is cleaned up in %g s", entry.title, delay)
                    await asyncio.sleep(delay)
                    if (
                        self._journal.load(claim_uid)
                        and await self._look(entry.claim, pods) == first
                    ):
                        await self._clean_up(entry.claim)
                reported = None
            except Exception as error:
                if (reason := error_text(error)) != reported:
                    _log.warning("the claim %s is not cleaned up: %s", claim_uid, reason)
                reported = reason
            await self._followed[claim_uid].wait(max(delay, _MIN_PERIOD))
        del self._followed[claim_uid]

    async def _look(self, claim: Json, pods: set[str]) -> str | None:
        """None if the claim is in order. For an orphan, since when the node has been Ready.

        `pods` gathers the UIDs of those that the claim has been seen reserved for.
        """
        pods.update(_consumers(claim))
        async with self._one_at_a_time:
            current = await find_claim(self._client, claim)
            if current and has_allocation_of(current, claim):
                pods.update(_consumers(current))
                return None
            if uid(claim).encode() in _read(self._checkpoint):
                raise _InUse("the kubelet has a record of it, and so will unprepare it")
            if _has_process(pods):
                raise _InUse("a process of its pod still runs")
            for pod in await self._pods(namespace(claim)):
                if may_use(pod, name(claim), pods, current):
                    pods.add(uid(pod))
                    raise _InUse(f"the pod {namespace(claim)}/{name(pod)} may still use it")
            node = await self._client.get(url("nodes", name=self._node))
        conditions = (node.get("status") or {}).get("conditions") or ()
        ready = next((c for c in conditions if c["type"] == "Ready"), {"status": "True"})
        if ready["status"] != "True":
            raise _InUse("the node is not Ready, so containers of a deleted pod may still run")
        return str(ready.get("lastTransitionTime"))

    async def _pods(self, within: str) -> Sequence[Json]:
        here = f"spec.nodeName={self._node}"
        try:
            return await self._client.list(url("pods", within), fieldSelector=here)
        except ApiError as error:
            if error.status != 403:
                raise
            _log.warning("looking for orphaned claims without regard to pods: %s", error)
            return []


async def find_claim(client: Client, claim: Json) -> Json | None:
    """What has the name of `claim` in the API now."""
    return await client.find(url("resourceclaims", namespace(claim), name(claim), api=RESOURCE_API))


def has_allocation_of(current: Json, recorded: Json) -> bool:
    same_devices = rules.allocated_devices(current) == rules.allocated_devices(recorded)
    return uid(current) == uid(recorded) and same_devices


def may_use(pod: Json, claim_name: str, known: Collection[str], successor: Json | None) -> bool:
    """Whether `pod` may have a container on the old allocation of a claim.

    `known` pods were reserved for it. Others may have joined them unseen, since a kubelet prepares
    a claim only for its first pod. `successor` is what has the claim's name now.
    """
    if is_finished(pod):
        return False
    if uid(pod) in known:
        return True
    status = pod.get("status") or {}
    sources = [
        *rules.entries(pod),
        *(status.get("resourceClaimStatuses") or ()),
        status.get("extendedResourceClaimStatus") or {},
    ]
    if all(source.get("resourceClaimName") != claim_name for source in sources):
        return False
    if successor and uid(pod) in _consumers(successor):
        created = successor["metadata"].get("creationTimestamp", "")
        if status.get("startTime", created) >= created:
            return False
    # A pod that has started nothing may be waiting for this very device.
    containers = status.get("initContainerStatuses") or ()
    return status.get("phase") != "Pending" or any(
        container.get("containerID")
        for container in (*containers, *(status.get("containerStatuses") or ()))
    )


def _consumers(claim: Json) -> list[str]:
    return [consumer["uid"] for consumer in rules.reservations(claim)]


def _has_process(pods: Collection[str]) -> bool:
    # The systemd cgroup driver writes a UID with underscores.
    marks = [f"pod{pod}".replace("-", dash).encode() for pod in pods for dash in "-_"]
    cgroups = (_read(process / "cgroup") for process in _PROC.glob("[0-9]*"))
    return any(mark in cgroup for cgroup in cgroups for mark in marks)


def _read(path: Path) -> bytes:
    with contextlib.suppress(OSError):
        return path.read_bytes()
    return b""
