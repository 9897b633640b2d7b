"""A pod under resize, and what must hold of its spec, status and cgroups.

Expected values are worked out here from the tables, not by the code that a node runs.
"""

import math
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

from kubeletkit.e2e.harness import Case, condition, container, container_status, pod, restarts
from kubeletkit.e2e.harness.pods import is_ready, placed
from kubeletkit.e2e.suites._resize_cases import Layout, Size
from kubeletkit.internal.cgroups import Cgroup, curved_weight, linear_weight
from kubeletkit.internal.model import Json, Resources, all_containers, quantities, total
from kubeletkit.resize.changes import strategic_patch

NAME = "resized"
PENDING, IN_PROGRESS = "PodResizePending", "PodResizeInProgress"
_CAP_SYS_RESOURCE = 24


def manifest(layout: Layout, script: str = "") -> Json:
    built = {name: _container(name, size, script) for name, size in layout.items()}
    init = [built.pop(name) for name, size in layout.items() if size.kind != "app"]
    return pod(NAME, *built.values(), init=init, restart="OnFailure", grace=0)


def _container(name: str, size: Size, script: str = "") -> Json:
    built = container(name, script, cpu=size.cpu, memory=size.memory, resources=size.other)
    if size.kind == "sidecar":
        built["restartPolicy"] = "Always"
    if size.restart_on is not None:
        built["resizePolicy"] = [
            {
                "resourceName": resource,
                "restartPolicy": "RestartContainer"
                if resource in size.restart_on
                else "NotRequired",
            }
            for resource in ("cpu", "memory")
        ]
    return built


def _amounts(holder: Json) -> tuple[Resources, Resources]:
    block = holder.get("resources") or {}
    return quantities(block.get("requests")), quantities(block.get("limits"))


def _expected(size: Size) -> tuple[Resources, Resources]:
    return _amounts(_container("", size))


def is_complete(now: Json) -> bool:
    return (
        now["status"].get("observedGeneration", 0) >= now["metadata"]["generation"]
        and not condition(now, PENDING)
        and not condition(now, IN_PROGRESS)
        and is_ready(now)
    )


def check_spec(now: Json, layout: Layout) -> None:
    assert [c["name"] for c in all_containers(now)] == list(layout)
    for found, (name, size) in zip(all_containers(now), layout.items(), strict=True):
        assert _amounts(found) == _expected(size), f"the spec of {name} is {_amounts(found)}"
        policy = found.get("resizePolicy")
        assert policy == _container(name, size).get("resizePolicy"), f"{name} has {policy}"


def check_status(now: Json, *, allocated: Layout, actual: Layout) -> None:
    for name in actual:
        status = container_status(now, name)
        held = quantities(status.get("allocatedResources"))
        assert held == _expected(allocated[name])[0], f"{name} is allocated {held}"
        assert _amounts(status) == _expected(actual[name]), f"{name} reports {_amounts(status)}"


class Subject:
    """The one pod of a case, with the sizes and restart counts that it should have by now."""

    def __init__(self, case: Case, layout: Layout, started: Json) -> None:
        self.case = case
        self.layout = layout
        self._restarts = Counter[str]()
        self._ids = _container_ids(started, layout)

    @classmethod
    async def start(cls, case: Case, layout: Layout, script: str = "") -> Self:
        with case.step("create"):
            subject = cls(case, layout, await case.start(manifest(layout, script)))
            await subject.verify()
        return subject

    async def resize(self, layout: Layout, restarted: Sequence[str] = ()) -> None:
        with self.case.step(f"resize to {'; '.join(map(str, layout.values()))}"):
            await self.completes(await self.ask(layout), restarted)

    async def ask(self, layout: Layout) -> Json:
        reply = await send_patch(self.case, self.layout, layout)
        check_spec(reply, layout)
        self.layout = layout
        return reply

    async def completes(self, reply: Json, restarted: Sequence[str] = ()) -> Json:
        self._restarts.update(restarted)
        now = await self.verify(reply["metadata"]["generation"])
        for name in restarted:
            await self._check_oom_score(now, name)
        return now

    async def verify(self, generation: int = 0) -> Json:
        """Waits until the pod is at rest, then checks all that can be seen of it."""

        def at_rest(now: Json) -> bool:
            assert now["metadata"]["generation"] >= generation
            if not is_complete(now):
                return False
            check_status(now, allocated=self.layout, actual=self.layout)
            # A kubelet may call a resize complete before it reports the new container.
            return all(restarts(now, name) >= self._restarts[name] for name in self.layout)

        now = await self.case.until(NAME, at_rest, "at its size")
        check_spec(now, self.layout)
        self.check_restarts(now)
        self.check_cgroups(now, self.layout)
        return now

    def check_restarts(self, now: Json) -> None:
        for name, id in _container_ids(now, self.layout).items():
            count, wanted = restarts(now, name), self._restarts[name]
            assert count == wanted, f"{name} has restarted {count} times, not {wanted}"
            assert (id == self._ids[name]) == (wanted == 0), f"{name} is now {id}"

    def check_cgroups(self, now: Json, layout: Layout) -> None:
        each = {name: _expected(size) for name, size in layout.items()}
        for name, (requests, limits) in each.items():
            _check_cgroup(self.case.cgroup(now, name), name, requests, limits)
        requests, limits = (total(side) for side in zip(*each.values(), strict=True))
        capped = {r: q for r, q in limits.items() if all(r in own for _, own in each.values())}
        _check_cgroup(self.case.cgroup(now), "the pod", requests, capped)

    async def _check_oom_score(self, now: Json, name: str) -> None:
        score = int(await self.case.exec(now, "cat", "/proc/1/oom_score_adj", container=name))
        wanted = -997
        if now["status"]["qosClass"] == "Burstable":
            request = _expected(self.layout[name])[0]["memory"].value
            wanted = min(max(1000 - 1000 * request // self.case.node.capacity("memory"), 3), 999)
        if score != wanted and wanted < (lowest := _lowest_oom_score()):
            wanted, remark = lowest, f"this machine allows no oom_score_adj below {lowest}"
            if remark not in self.case.notes:
                self.case.note(remark)
        assert score == wanted, f"oom_score_adj of {name} is {score}, not {wanted}"


def _lowest_oom_score() -> int:
    """Going below one's own takes CAP_SYS_RESOURCE, which a sandbox may withhold even from root."""
    capabilities = Path("/proc/self/status").read_text().partition("CapEff:")[2].split()[0]
    if int(capabilities, 16) >> _CAP_SYS_RESOURCE & 1:
        return -1000
    return int(Path("/proc/self/oom_score_adj").read_text())


async def send_patch(case: Case, before: Layout, after: Layout) -> Json:
    """Sends the two-way strategic merge patch between two layouts to `/resize`."""
    old, new = manifest(before), manifest(after)
    if list(before) == list(after):
        patch = strategic_patch(old, new)
    else:
        whole = placed(new, node=case.node.name, image=case.node.target.image, restricted=True)
        added = [c for c in whole["spec"]["containers"] if c["name"] not in before]
        removed = [{"name": name, "$patch": "delete"} for name in before if name not in after]
        spec: Json = {"$setElementOrder/containers": [{"name": name} for name in after]}
        patch = {"spec": spec | ({"containers": added + removed} if added else {})}
    return await case.client.patch(case.url("pods", NAME, "resize"), patch, "strategic")


def _container_ids(now: Json, names: Iterable[str]) -> dict[str, str]:
    return {name: container_status(now, name)["containerID"] for name in names}


def _check_cgroup(cgroup: Cgroup | None, who: str, requests: Resources, limits: Resources) -> None:
    if cgroup is None:
        return
    found = cgroup.read()
    shares = max(requests["cpu"].milli * 1024 // 1000, 2) if "cpu" in requests else 2
    if found.cpu_weight is None:
        assert found.cpu_shares == shares, f"{who} has {found}, not {shares} shares"
    else:
        weights = linear_weight(shares), curved_weight(shares)
        assert found.cpu_weight in weights, f"{who} has {found}, not a weight in {weights}"

    quotas: list[int | None] = [None]
    if "cpu" in limits:
        exact = max(limits["cpu"].milli * 100, 1000)
        quotas = [exact, math.ceil(exact / 1000) * 1000]
    assert found.cpu_quota in quotas, f"{who} has {found}, not a quota in {quotas}"

    page = os.sysconf("SC_PAGE_SIZE")
    memory = limits["memory"].value // page * page if "memory" in limits else None
    assert found.memory == memory, f"{who} has {found}, not a memory limit of {memory}"
