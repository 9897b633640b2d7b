"""What must be true whenever the cluster has settled."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from kubeletkit import podresources
from kubeletkit.core import Quantity
from kubeletkit.e2e.harness import container_status, eventually, is_ready, phase
from kubeletkit.e2e.harness.pods import container_statuses, describe
from kubeletkit.e2e.harness.waiting import Objects
from kubeletkit.internal.kube import url
from kubeletkit.internal.model import Json, is_finished
from tools.qa.soak.operations import Wanted
from tools.qa.soak.owners import HookRecords, allocated
from tools.qa.soak.plugin import GADGET, GADGETS, WIDGET, WIDGETS
from tools.qa.soak.world import World


class Audit:
    """Remembers each pod from the first audit that found it running, to see that nothing moves."""

    def __init__(self, world: World) -> None:
        self.rejected = 0
        self.hooks = HookRecords()
        self._world = world
        self._running: dict[str, tuple[podresources.Pod, list[str]]] = {}
        self._failed: set[str] = set()

    async def settled(self, wanted: Mapping[str, Wanted], causes: Sequence[str] = ()) -> None:
        """Raises `AssertionError`. A pod may have been rejected with one of `causes`."""
        world = self._world
        await world.pods.until(lambda pods: _at_rest(pods, wanted), "the pods to settle")
        await eventually(self._plugins_are_back, "the plugins to be back")
        pods = dict(world.pods.objects)
        for name, program in world.programs.items():
            assert program.poll() is None, f"{name} exited with {program.returncode}"
        for component in (await world.cluster.status()).components:
            assert not component.restarts, f"{component.name} exited by itself"

        failed = {name for name, pod in pods.items() if phase(pod) == "Failed"}
        for name in failed - self._failed:
            status = pods[name]["status"]
            rejected = status.get("reason") == "UnexpectedAdmissionError"
            # A plugin refuses a device that broke after the node chose it. Only w0 ever does.
            cause = any(
                text in status.get("message", "") for text in (*causes, "'w0' is unhealthy")
            )
            excused = rejected and cause and name not in self._running
            assert excused, f"{name}: {describe(pods[name])}"
            self.rejected += 1
        self._failed = failed

        active = {name for name, pod in pods.items() if not is_finished(pod)}
        listed = await eventually(lambda: self._listing(active), "the node to list its pods")
        _no_second_owner(listed)
        before, self._running = self._running, {}
        for held in listed:
            pod = pods[held.name]
            ids = [status["containerID"] for status in container_statuses(pod)]
            self._running[held.name] = now = held, ids
            if held.name in before:
                assert now == before[held.name], f"{held.name} was {before[held.name]}, is {now}"
            else:
                await self._has_what_it_asked_for(held, wanted[held.name])
            self._limit_is_enforced(pod, wanted[held.name])

    async def empty(self) -> None:
        """With no pod left, nothing of any pod may be."""
        await self.settled({})
        await self._world.claims.until(
            lambda claims: claims.keys() == {"shared"} and not claims["shared"].get("status"),
            "every claim to be freed",
        )
        await eventually(self._nothing_is_left, "the node to clean up")

    async def _plugins_are_back(self) -> None:
        node = await self._world.client.get(url("nodes", name=self._world.cluster.node_name))
        assert int(node["status"]["allocatable"][WIDGET]) >= WIDGETS - 1
        assert int(node["status"]["allocatable"][GADGET]) == GADGETS
        ids = {device.id for device in (await self._world.kubelet.allocatable()).devices}
        assert len(ids - {"w0"}) == WIDGETS - 1 + GADGETS

    async def _listing(self, active: set[str]) -> tuple[podresources.Pod, ...]:
        listed = await self._world.kubelet.list()
        differing = {pod.name for pod in listed} ^ active
        assert not differing, f"the node and the API server disagree on {differing}"
        return listed

    async def _has_what_it_asked_for(self, held: podresources.Pod, wanted: Wanted) -> None:
        main = next(container for container in held.containers if container.name == "main")
        counts = len(main.devices), len(main.cpus), bool(main.claims)
        assert counts == (wanted.widgets, wanted.cpus, bool(wanted.role)), f"{held} for {wanted}"
        variables = _environment(self._cgroup(self._world.pods.objects[held.name]))
        received = set(filter(None, variables.get("WIDGETS", "").split(",")))
        assert received == {device.id for device in main.devices}, f"{held} received {received}"
        assert ("CLAIM" in variables) == bool(wanted.role), f"{held} received {variables}"
        if main.claims:
            await self._world.claims.until(
                lambda claims: allocated(claims[main.claims[0].name]) == [variables["CLAIMED"]],
                f"{held.name} to have received what its claim was allocated",
            )

    def _limit_is_enforced(self, pod: Json, wanted: Wanted) -> None:
        cgroup = self._cgroup(pod)
        (file,) = (*cgroup.glob("memory.max"), *cgroup.glob("memory.limit_in_bytes"))
        limit = file.read_text()
        assert int(limit) == Quantity(wanted.memory).value, f"{cgroup} has {limit} for {wanted}"

    def _cgroup(self, pod: Json) -> Path:
        container_id = container_status(pod)["containerID"].partition("://")[2]
        return next(self._world.kubepods.glob(f"**/{container_id}"))

    async def _nothing_is_left(self) -> None:
        paths = self._world.cluster.paths
        left = [
            *self._world.kubepods.glob("**/pod*"),
            *paths.cdi.glob("*.json"),
            *paths.plugins.glob("*/claims/*.json"),
            *paths.root.glob("pods/*"),
            *paths.root.glob("allocated_pods/[!.]*"),
        ]
        assert not left, f"these remain: {[str(path) for path in left]}"
        assert not self.hooks.held, f"unprepare has not been called for {self.hooks.held}"


def _at_rest(pods: Objects, wanted: Mapping[str, Wanted]) -> bool:
    assert pods.keys() == wanted.keys(), f"these come or go: {pods.keys() ^ wanted.keys()}"
    for name, pod in pods.items():
        if not is_finished(pod):
            memory = container_status(pod).get("resources", {}).get("limits", {}).get("memory")
            rests = is_ready(pod) and memory == wanted[name].memory and not wanted[name].ends
            assert rests, f"{name} with {memory} is {describe(pod)}"
    return True


def _no_second_owner(listed: tuple[podresources.Pod, ...]) -> None:
    containers = [container for pod in listed for container in pod.containers]
    claims = {claim.name: claim for container in containers for claim in container.claims}
    owners: Counter[object] = Counter()
    for container in containers:
        owners.update([*container.devices, *container.cpus])
    owners.update(device.id for claim in claims.values() for device in claim.devices)
    twice = [thing for thing, count in owners.items() if count > 1]
    assert not twice, f"owned twice: {twice}"


def _environment(cgroup: Path) -> dict[str, str]:
    pid = (cgroup / "cgroup.procs").read_text().split()[0]
    entries = Path(f"/proc/{pid}/environ").read_text().split("\0")
    return {key: value for key, _, value in (entry.partition("=") for entry in entries)}
