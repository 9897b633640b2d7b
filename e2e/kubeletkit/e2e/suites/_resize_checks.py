"""A pod under resize, and what must hold of its spec, status and cgroups."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

from kubeletkit.e2e.harness import Case, condition, container, container_status, pod, restarts
from kubeletkit.e2e.harness.pods import amounts, is_ready
from kubeletkit.e2e.suites import _resize_expected as expected
from kubeletkit.e2e.suites._resize_cases import Layout, Size
from kubeletkit.internal.model import Json

NAME = "resized"
PENDING, IN_PROGRESS = "PodResizePending", "PodResizeInProgress"


def manifest(layout: Layout, script: str = "") -> Json:
    built = {name: _container(name, size, script) for name, size in layout.items()}
    init = [built.pop(name) for name, size in layout.items() if size.kind != "app"]
    return pod(NAME, *built.values(), init=init, restart="OnFailure", grace=0)


def _container(name: str, size: Size, script: str = "") -> Json:
    built = container(name, script, cpu=size.cpu, memory=size.memory, resources=size.other)
    if size.kind == "sidecar":
        built["restartPolicy"] = "Always"
    if size.restart_on is not None:
        restarting = dict.fromkeys(size.restart_on, "RestartContainer")
        built["resizePolicy"] = [
            {"resourceName": resource, "restartPolicy": restarting.get(resource, "NotRequired")}
            for resource in ("cpu", "memory")
        ]
    return built


def _amounts(holder: Json) -> expected.Requirements:
    block = holder.get("resources") or {}
    return amounts(block.get("requests")), amounts(block.get("limits"))


def _expected(size: Size) -> expected.Requirements:
    return _amounts(_container("", size))


def _qos_class(layout: Layout) -> str:
    return expected.qos_class([_expected(size) for size in layout.values()])


def is_complete(now: Json) -> bool:
    return (
        now["status"].get("observedGeneration", 0) >= now["metadata"]["generation"]
        and not condition(now, PENDING)
        and not condition(now, IN_PROGRESS)
        and is_ready(now)
    )


def check_spec(now: Json, layout: Layout) -> None:
    containers = [*now["spec"].get("initContainers", ()), *now["spec"]["containers"]]
    assert [c["name"] for c in containers] == list(layout)
    for found, (name, size) in zip(containers, layout.items(), strict=True):
        assert _amounts(found) == _expected(size), f"the spec of {name} is {_amounts(found)}"
        policy = found.get("resizePolicy")
        assert policy == _container(name, size).get("resizePolicy"), f"{name} has {policy}"


def check_status(now: Json, *, allocated: Layout, actual: Layout) -> None:
    for name in actual:
        status = container_status(now, name)
        held = amounts(status.get("allocatedResources"))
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
            capacity = self.case.node.capacity("memory")
            requests, _ = _expected(self.layout[name])
            wanted = expected.oom_score(_qos_class(self.layout), requests, capacity)
            await check_oom_score(self.case, name, wanted)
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
        assert now["status"]["qosClass"] == _qos_class(self.layout)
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
        for name, wanted in [*each.items(), (None, expected.pod_requirements(each.values()))]:
            if cgroup := self.case.cgroup(now, name):
                for file, right in expected.cgroup_files(cgroup.version, *wanted).items():
                    found = (cgroup.directory(file.partition(".")[0]) / file).read_text().strip()
                    assert found in right, f"{file} of {name or 'the pod'} is {found}, not {right}"


async def check_oom_score(case: Case, name: str, wanted: int) -> None:
    """A node that may not go as low as `wanted` must go exactly as low as it may."""
    score = int(await case.exec(NAME, "cat", "/proc/1/oom_score_adj", container=name))
    if score > wanted:
        pid = case.node.target.runtime_pid()
        if pid is None:
            why = f"it is {score}, and the node cannot be asked whether it may set {wanted}"
            case.skip_check("oom_score_adj", why)
            return
        if (lowest := expected.lowest_oom_score(Path(f"/proc/{pid}"))) > wanted:
            wanted = lowest
            case.note(f"the node may set no oom_score_adj below {lowest}")
    assert score == wanted, f"oom_score_adj of {name} is {score}, not {wanted}"


async def send_patch(case: Case, before: Layout, after: Layout) -> Json:
    """Sends the two-way strategic merge patch between two layouts to `/resize`."""
    patch = expected.two_way_patch(case.placed(manifest(before)), case.placed(manifest(after)))
    return await case.client.patch(case.url("pods", NAME, "resize"), patch, "strategic")


def _container_ids(now: Json, names: Iterable[str]) -> dict[str, str]:
    return {name: container_status(now, name)["containerID"] for name in names}
