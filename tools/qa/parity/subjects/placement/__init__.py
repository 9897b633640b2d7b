"""Which CPUs, memory and devices pods get on a simulated machine, and which pods are rejected.

Pods are placed at admission, so most of them wait for a ConfigMap that never comes, and cost no
containers. The rest run, since a kubelet frees an init container's memory only then.
"""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from random import Random

from kubeletkit.e2e.harness import container, eventually, pod, pods, sidecar, together
from kubeletkit.internal.model import Json, is_finished, name
from kubeletkit.podresources import AsyncClient
from tools.qa.parity import metrics
from tools.qa.parity.subject import Observation, Operation, Subject, until_signalled
from tools.qa.parity.subjects.placement.demands import Demands, device_counts, draw_demands
from tools.qa.parity.subjects.placement.setups import Setup, setups

_OPERATIONS_IN_A_SETUP = 40
_MOST_PODS = 8
_RUNNING_SHARE = 0.25
_NEVER_READY = {"name": "absent", "configMap": {"name": "absent"}}


class Placement(Subject):
    owns_node = True

    async def set_up(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="kubeletkit-parity-")
        self.case.defer(self._remove_folder)
        self._api = await self.case.enter(AsyncClient(self.case.node.paths, timeout=60))
        self._setups: Iterator[Setup] | None = None
        self._setup: Setup
        self._left = 0
        self._live: dict[str, Demands] = {}
        self._at_start: Observation = {}
        self._earlier: Observation = {}

    async def _remove_folder(self) -> None:
        self._folder.cleanup()

    def draw(self, random: Random) -> Operation:
        self._left -= 1
        if self._left < 0:
            return self._draw_setup(random)
        live = len(self._live)
        weights: dict[Callable[[Random], Operation], float] = {
            self._draw_pod: (live < _MOST_PODS) * 14,
            self._draw_deletion: live * 2,
            self._draw_end: bool(self._to_run()) * 0.5,
            self._draw_restart: (live > 2) * 0.6,
        }
        operation = random.choices(list(weights), list(weights.values()))[0](random)
        self._count("operations")
        return operation

    def _count(self, what: str) -> None:
        self.tally.update((tag, what) for tag in ("all", *self._setup.tags))

    # The node

    def _draw_setup(self, random: Random) -> Operation:
        self._setups = self._setups or setups(random, Path(self._folder.name))
        setup, self._left = next(self._setups), _OPERATIONS_IN_A_SETUP - 1
        self._setup = setup
        self._count("operations")

        async def reconfigure() -> None:
            await self._delete(*self.case.pods.objects, grace=0)
            self._earlier = {}
            await self.case.node.reconfigure(setup.config, machine=setup.spec)
            await self._recovered()

        return Operation(f"the node becomes {setup.name}, with {setup.config}", reconfigure)

    def _draw_restart(self, random: Random) -> Operation:
        kill = random.random() < 0.5

        async def restart() -> dict[str, str]:
            self._count("restarts")
            await self._delete(*filter(self._races_its_plugin, self._live), grace=0)
            await together(*map(self.case.ready, self._to_run()))
            await self._fence()
            self._earlier = await self._counts()
            await self.case.node.restart(kill=kill)
            await self._recovered()
            return await self._lost()

        async def follow(ours: dict[str, str], theirs: dict[str, str]) -> None:
            assert ours.items() <= theirs.items(), f"only the built-in node rejected {ours}"
            if theirs:  # The kubelet's gauges no longer count those.
                self._at_start = {k: v for k, v in self._at_start.items() if not _is_gauge(k)}
            for reason in theirs.values():
                self.tally[f"{reason} after a restart", "pods lost by the kubelet"] += 1
            await self._delete(*theirs, grace=0)

        return Operation(f"the node {'is killed' if kill else 'restarts'}", restart, then=follow)

    def _races_its_plugin(self, member: str) -> bool:
        """A container that does not run keeps its devices only if their plugin is back first."""
        devices, runs = device_counts(self._setup.machine), member in self._to_run()
        return any(
            devices.keys() & amounts.keys() and (key.startswith("init") or not runs)
            for key, amounts in self._live[member].items()
        )

    async def _recovered(self) -> None:
        """Wait until the node has its devices, and has admitted its pods again."""
        wanted, node = device_counts(self._setup.machine), self.case.node

        async def registered() -> None:
            found = Counter(device.resource for device in (await self._api.allocatable()).devices)
            assert found == wanted, f"it has {dict(found)}"

        await eventually(registered, "the machine's devices")
        await together(*(node.offers(resource, count) for resource, count in wanted.items()))
        await self._fence()
        self._at_start = await self._scrape()

    async def _fence(self) -> None:
        """Have a pod rejected. A kubelet frees what deleted pods held only at an admission."""
        fence = self._manifest(f"fence{next(self.numbers)}", {"app": {"cpu": "9999/-"}}, runs=False)
        await self.case.finished(await self.case.create(fence))
        await self._delete(name(fence), grace=0)

    async def _lost(self) -> dict[str, str]:
        """The pods that the node no longer holds, each with the reason."""
        held = {each.name for each in await self._api.list()}
        ended = await together(*map(self.case.finished, self._live.keys() - held))
        return {name(each): each["status"].get("reason") for each in ended}

    # Pods

    def _draw_pod(self, random: Random) -> Operation:
        member, demands = f"p{next(self.numbers)}", draw_demands(random, self._setup)
        runs = random.random() < _RUNNING_SHARE

        async def create() -> object:
            self._count("pods")
            await self.case.create(self._manifest(member, demands, runs=runs))
            judged = await self.case.until(member, _is_judged, "admitted or rejected")
            if is_finished(judged):
                self._count("rejected")
                self.tally[judged["status"]["reason"], "rejected"] += 1
                await self._delete(member, grace=0)
                return judged["status"]["reason"], judged["status"]["message"]
            self._live[member] = demands
            if runs and "initContainers" in judged["spec"]:
                await self.case.ready(member)
            return "admitted"

        return Operation(f"{member} is created{' to run' * runs}, wanting {demands}", create)

    def _manifest(self, member: str, demands: Demands, *, runs: bool) -> Json:
        def build(key: str) -> Json:
            kind = sidecar if key.startswith("sidecar") else container
            script = "true" if key.startswith("init") else until_signalled("true")
            mounts = [] if runs else [{"name": "absent", "mountPath": "/absent"}]
            return kind(key, script, stay=False, resources=demands[key], volumeMounts=mounts)

        return pod(
            member,
            *(build(key) for key in demands if key.startswith("app")),
            init=[build(key) for key in demands if not key.startswith("app")],
            restart="Never",
            nodeName=self.case.node.name,
            hostNetwork=True,
            volumes=[] if runs else [_NEVER_READY],
        )

    def _to_run(self) -> list[str]:
        return [key for key in self._live if "volumes" not in self.case.pods.objects[key]["spec"]]

    def _draw_deletion(self, random: Random) -> Operation:
        chosen, force = random.choice(list(self._live)), random.random() < 0.7
        delete = partial(self._delete, chosen, grace=0 if force else None)
        return Operation(f"{chosen} is deleted{' by force' * force}", delete)

    def _draw_end(self, random: Random) -> Operation:
        chosen = random.choice(self._to_run())

        async def end() -> None:
            await self.case.ready(chosen)
            await self.finish(chosen, "USR1")
            del self._live[chosen]

        return Operation(f"{chosen} succeeds", end)

    async def _delete(self, *members: str, grace: int | None) -> None:
        for member in members:
            self._live.pop(member, None)
        await self.case.delete(*members, grace=grace)

    # Observations

    async def observe(self) -> Observation:
        seen = {key: value for key, value in self._at_start.items() if _is_gauge(key)}
        for listed in await self._api.list():
            for each in listed.containers:
                key = f"pod/{listed.name}/{each.name}"
                seen[f"{key}/cpus"] = sorted(each.cpus)
                seen[f"{key}/memory"] = sorted(each.memory)
                seen[f"{key}/devices"] = sorted(each.devices)
        for member in self._live:
            if is_finished(found := self.case.pods.objects[member]):
                seen[f"pod/{member}/ended"] = found["status"]
        if self._left == _OPERATIONS_IN_A_SETUP - 1:
            seen |= await self._observe_node()
        if self._left == 0:
            seen |= await self._counts()
        return seen

    async def _observe_node(self) -> Observation:
        allocatable, status = await self._api.allocatable(), self.case.node.object["status"]
        return {
            "allocatable/cpus": sorted(allocatable.cpus),
            "allocatable/memory": sorted(allocatable.memory),
            "allocatable/devices": sorted(allocatable.devices),
            **{
                f"node/{side}/{resource}": amount
                for side in ("capacity", "allocatable")
                for resource, amount in pods.amounts(status[side]).items()
                if amount and resource != "ephemeral-storage"
            },
        }

    async def _scrape(self) -> Observation:
        """Resizes have their own subject. A kubelet may count one that nobody asked for."""
        seen = await metrics.scrape(self.case.node)
        return {key: value for key, value in seen.items() if "_resize" not in key}

    async def _counts(self) -> Observation:
        """The metrics of this setup, without what the node counted while it was starting."""
        now = {k: v for k, v in (await self._scrape()).items() if not _is_gauge(k)}
        return (
            now
            | self._earlier
            | {
                key: value - _number(self._at_start, key) + _number(self._earlier, key)
                for key, value in now.items()
                if isinstance(value, float)
            }
        )


def _number(seen: Observation, key: str) -> float:
    return value if isinstance(value := seen.get(key), float) else 0


def _is_gauge(key: str) -> bool:
    return key.startswith("metric/kubelet_cpu_manager_") and "_pinning_" not in key


def _is_judged(pod: Json) -> bool:
    return is_finished(pod) or bool(pods.container_statuses(pod))
