"""A pod under resize, and what must hold of its spec, status and cgroups."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from kubeletkit.e2e.harness import Case, condition, container, container_status, pod, restarts
from kubeletkit.e2e.harness.api import ApiError
from kubeletkit.e2e.harness.pods import amounts, container_statuses, is_ready
from kubeletkit.e2e.suites import _resize_expected as expected
from kubeletkit.e2e.suites._resize_cases import POD, Layout, Size
from kubeletkit.internal.model import Json

NAME = "resized"
PENDING, IN_PROGRESS = "PodResizePending", "PodResizeInProgress"


def manifest(layout: Layout, script: str = "", name: str = NAME, **spec: Any) -> Json:
    built = {name: _container(name, size, script) for name, size in layout.items()}
    if POD in built:
        spec["resources"] = built.pop(POD)["resources"]
    init = [built.pop(name) for name, size in layout.items() if size.kind != "app"]
    return pod(name, *built.values(), init=init, restart="OnFailure", grace=0, **spec)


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


def _containers(layout: Layout) -> Layout:
    return {name: size for name, size in layout.items() if name != POD}


def _init_containers(layout: Layout) -> Layout:
    return {name: size for name, size in layout.items() if size.kind == "init"}


def _running(layout: Layout) -> Layout:
    """An init container here never ends, so the others never start."""
    return _init_containers(layout) or _containers(layout)


def _pod_level(layout: Layout) -> expected.Requirements:
    return _expected(layout.get(POD, Size()))


def _whole_pod(layout: Layout) -> expected.Requirements:
    return expected.pod_requirements(
        [_expected(size) for size in _containers(layout).values() if size.kind != "init"],
        [_expected(size) for size in _init_containers(layout).values()],
        _pod_level(layout),
    )


def _qos_class(layout: Layout) -> str:
    deciding = [layout[POD]] if POD in layout else layout.values()
    return expected.qos_class([_expected(size) for size in deciding])


def check_spec(now: Json, layout: Layout) -> None:
    containers = [*now["spec"].get("initContainers", ()), *now["spec"]["containers"]]
    assert [c["name"] for c in containers] == list(_containers(layout))
    for found, (name, size) in zip(containers, _containers(layout).items(), strict=True):
        assert _amounts(found) == _expected(size), f"the spec of {name} is {_amounts(found)}"
        policy = found.get("resizePolicy")
        assert policy == _container(name, size).get("resizePolicy"), f"{name} has {policy}"
    assert _amounts(now["spec"]) == _pod_level(layout), f"the pod asks for {_amounts(now['spec'])}"


def check_status(now: Json, *, allocated: Layout, actual: Layout) -> None:
    for name in _running(actual):
        status = container_status(now, name)
        held = amounts(status.get("allocatedResources"))
        assert held == _expected(allocated[name])[0], f"{name} is allocated {held}"
        assert _amounts(status) == _expected(actual[name]), f"{name} reports {_amounts(status)}"
    if POD in actual:
        held = amounts(now["status"].get("allocatedResources"))
        assert held == _whole_pod(allocated)[0], f"the pod is allocated {held}"
        # Not its requests: a kubelet guesses the CPU's from a weight, and 1.36 keeps the memory's.
        _, limits = _amounts(now["status"])
        assert limits.items() >= _pod_level(actual)[1].items(), f"the pod reports {limits}"


class Subject:
    """A pod of a case, with the sizes and restart counts that it should have by now."""

    def __init__(self, case: Case, layout: Layout, created: Json) -> None:
        self.case = case
        self.layout = layout
        self.name: str = created["metadata"]["name"]
        self.generation = 1
        self._restarts = Counter[str]()
        self._first_ids = {
            each["name"]: each["containerID"] for each in container_statuses(created)
        }

    @classmethod
    async def create(
        cls, case: Case, layout: Layout, script: str = "", name: str = NAME, **spec: Any
    ) -> Self:
        return cls(case, layout, await case.create(manifest(layout, script, name, **spec)))

    @classmethod
    async def start(
        cls, case: Case, layout: Layout, script: str = "", name: str = NAME, **spec: Any
    ) -> Self:
        with case.step(f"create {name}"):
            subject = await cls.create(case, layout, script, name, **spec)
            if not _init_containers(layout):
                await case.ready(name)
            await subject.verify()
        return subject

    async def resize(self, layout: Layout, restarted: Sequence[str] = ()) -> None:
        with self.case.step(f"resize {self._to(layout)}"):
            await self.completes(await self.ask(layout), restarted)

    async def ask(self, layout: Layout) -> Json:
        reply = await send_patch(self.case, self.layout, layout, self.name)
        check_spec(reply, layout)
        self.layout = layout
        self.generation = reply["metadata"]["generation"]
        return reply

    async def is_refused(self, layout: Layout, status: int, *errors: str) -> None:
        """The API server refuses this resize in these words, and the spec is as it was."""
        with self.case.step(f"fail to resize {self._to(layout)}"):
            try:
                await send_patch(self.case, self.layout, layout, self.name)
            except ApiError as refusal:
                answer, message = refusal.status, refusal.message
            else:
                raise AssertionError("the patch was accepted")
            assert answer == status, message
            for error in errors:
                assert error in message
            now = await self.case.get(self.name)
            assert now["metadata"]["generation"] == self.generation
            check_spec(now, self.layout)

    async def is_put_off(self, layout: Layout, reason: str = "Deferred") -> None:
        """The node leaves this resize pending, and the pod as it was."""
        before = self.layout
        with self.case.step(f"ask to resize {self._to(layout)}"):
            await self.ask(layout)
            now = await self.is_pending(reason)
            check_status(now, allocated=before, actual=before)
            self.check_cgroups(now, before)

    async def is_pending(self, reason: str = "Deferred") -> Json:
        def pending(now: Json) -> bool:
            found = condition(now, PENDING) or {}
            seen = found.get("observedGeneration", self.generation)
            return bool(found["reason"] == reason and seen == self.generation)

        return await self.case.until(self.name, pending, reason)

    async def completes(self, reply: Json, restarted: Sequence[str] = ()) -> Json:
        self._restarts.update(restarted)
        self.generation = reply["metadata"]["generation"]
        now = await self.verify()
        for name in restarted:
            capacity = self.case.node.capacity("memory")
            requests, _ = _expected(self.layout[name])
            wanted = expected.oom_score(_qos_class(self.layout), requests, capacity)
            await check_oom_score(self.case, name, wanted)
        return now

    async def verify(self) -> Json:
        """Waits until the pod is at rest, then checks all that can be seen of it."""
        # Without this feature, only the amounts in its status tell that the node has seen a resize.
        tracked = await self.case.node.has("PodObservedGenerationTracking")
        running = _running(self.layout)

        def at_rest(now: Json) -> bool:
            generation = now["metadata"]["generation"]
            assert generation >= self.generation
            if tracked:
                assert now["status"]["observedGeneration"] >= generation, "the node lags behind"
            if condition(now, PENDING) or condition(now, IN_PROGRESS):
                return False
            if not all("running" in container_status(now, name)["state"] for name in running):
                return False
            if not (is_ready(now) or _init_containers(self.layout)):
                return False
            check_status(now, allocated=self.layout, actual=self.layout)
            # A kubelet may call a resize complete before it reports the new container.
            return all(restarts(now, name) >= self._restarts[name] for name in running)

        now = await self.case.until(self.name, at_rest, "at its size")
        check_spec(now, self.layout)
        assert now["status"]["qosClass"] == _qos_class(self.layout)
        self.check_restarts(now)
        self.check_cgroups(now, self.layout)
        return now

    def check_restarts(self, now: Json) -> None:
        for name in _running(self.layout):
            id = container_status(now, name)["containerID"]
            count, wanted = restarts(now, name), self._restarts[name]
            assert count == wanted, f"{name} has restarted {count} times, not {wanted}"
            is_first = id == self._first_ids.setdefault(name, id)
            assert is_first == (wanted == 0), f"{name} is now {id}"

    def check_cgroups(self, now: Json, layout: Layout) -> None:
        each = {name: _expected(size) for name, size in _running(layout).items()}
        _, inherited = _pod_level(layout)
        for name in [*each, None]:
            if (cgroup := self.case.cgroup(now, name)) is None:
                return
            files = (
                expected.container_files(cgroup.version, each[name], inherited)
                if name
                else expected.cgroup_files(cgroup.version, *_whole_pod(layout))
            )
            for file, right in files.items():
                found = (cgroup.directory(file.partition(".")[0]) / file).read_text().strip()
                assert found in right, f"{file} of {name or 'the pod'} is {found}, not {right}"

    def _to(self, layout: Layout) -> str:
        sizes = "; ".join(f"{name} {size}".strip() for name, size in layout.items())
        return f"to {sizes}" if self.name == NAME else f"{self.name} to {sizes}"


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


async def send_patch(case: Case, before: Layout, after: Layout, name: str = NAME) -> Json:
    """Sends the two-way strategic merge patch between two layouts to `/resize`."""
    patch = expected.two_way_patch(case.placed(manifest(before)), case.placed(manifest(after)))
    return await case.client.patch(case.url("pods", name, "resize"), patch, "strategic")
