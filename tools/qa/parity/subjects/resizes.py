"""Resizes of random pods: accepted, restarting, deferred, infeasible and taken back."""

from random import Random

from kubeletkit.core import Quantity
from kubeletkit.e2e.harness import container, pod, pods, sidecar
from kubeletkit.internal.kube import ApiError
from kubeletkit.internal.model import Json, all_containers, limits
from kubeletkit.resize import Outcome, resized, verdict
from kubeletkit.resize.changes import strategic_patch
from tools.qa.parity.subject import Observation, Operation, Subject

_MOST_PODS = 3
_CPU = ("10m", "15m", "20m", "25m", "35m")
_MEMORY = ("24Mi", "32Mi", "40Mi", "50M")


class Resizes(Subject):
    lanes = 3

    def draw(self, random: Random) -> Operation:
        present = sorted(self.case.pods.objects)
        if not present or (len(present) < _MOST_PODS and random.random() < 0.2):
            return self._create(random)
        name, kind = random.choice(present), random.random()
        if kind < 0.08:
            return Operation(f"delete {name}", lambda: self.case.delete(name))
        now = self.case.pods.objects[name]
        member = random.choice(all_containers(now))["name"]
        if kind < 0.2:
            return self._overreach(name, member, random.choice(["all", "twice"]))
        # Now and then one of another class, which the API server refuses.
        guaranteed = (now["status"]["qosClass"] == "Guaranteed") == (random.random() < 0.9)
        amounts = _amounts(random, guaranteed)
        change = {r: amounts[r] for r in random.choice([["cpu"], ["memory"], ["cpu", "memory"]])}
        # A kubelet can go minutes without the usage of a restarted container, and will not lower
        # a memory limit until it has it.
        if pods.restarts(now, member) and _lowers_memory(now, member, change):
            change = {"cpu": amounts["cpu"]}
        return Operation(
            f"resize {name}/{member} to {change}", lambda: self._resize(name, member, change)
        )

    def _create(self, random: Random) -> Operation:
        guaranteed = random.random() < 0.5

        def options() -> Json:
            restart_on = [r for r in ("cpu", "memory") if random.random() < 0.25]
            policy = [{"resourceName": r, "restartPolicy": "RestartContainer"} for r in restart_on]
            return {**_amounts(random, guaranteed), "resizePolicy": policy}

        apps = [container(f"c{i}", **options()) for i in range(random.randint(1, 2))]
        sidecars = [sidecar("s", **options())] if random.random() < 0.4 else []
        manifest = pod(f"p{next(self.numbers)}", *apps, init=sidecars, grace=1)
        sizes = {c["name"]: c["resources"] for c in all_containers(manifest)}

        async def run() -> None:
            await self.case.start(manifest)

        return Operation(f"create {manifest['metadata']['name']} with {sizes}", run)

    def _overreach(self, name: str, member: str, how: str) -> Operation:
        """Asks for all of the node's CPU, or twice that, and goes back."""

        async def run() -> object:
            before = await self.case.get(name)
            own = {c["name"]: c["resources"] for c in all_containers(before)}[member]
            whole = int(self.case.node.allocatable("cpu") * 1000) * (1 if how == "all" else 2)
            cpu = Quantity.from_milli(whole)
            told = await self._resize(name, member, {"cpu": f"{cpu}/{cpu}"})
            back = f"{own['requests']['cpu']}/{own['limits']['cpu']}"
            return told, await self._resize(name, member, {"cpu": back})

        return Operation(f"ask for {how} the node's CPU in {name}/{member}", run, alone=True)

    async def _resize(self, name: str, member: str, change: dict[str, str]) -> str:
        before = await self.case.get(name)
        patch = strategic_patch(before, resized(before, member, **change))
        try:
            path = self.case.url("pods", name, "resize")
            reply = await self.case.client.patch(path, patch, "strategic")
        except ApiError as error:
            if error.status != 422:
                raise
            return error.message
        generation = reply["metadata"]["generation"]

        def settled(now: Json) -> bool:
            return verdict(now, generation).outcome is not Outcome.WAITING and pods.is_ready(now)

        return str(verdict(await self.case.until(name, settled, "resized"), generation))

    async def observe(self) -> Observation:
        seen = await super().observe()
        for name, now in self.case.pods.objects.items():
            seen[f"pod/{name}/observedGeneration"] = now["status"].get("observedGeneration")
            seen[f"pod/{name}/verdict"] = str(verdict(now, now["metadata"]["generation"]))
            if cgroup := self.case.cgroup(now):
                seen[f"pod/{name}/cgroup"] = cgroup.read()
            for status in pods.container_statuses(now):
                prefix = f"pod/{name}/{status['name']}"
                for key in ("allocatedResources", "resources"):
                    seen[f"{prefix}/{key}"] = _by_value(status.get(key))
                if "running" in status["state"] and (
                    cgroup := self.case.cgroup(now, status["name"])
                ):
                    seen[f"{prefix}/cgroup"] = cgroup.read()
        return seen


def _amounts(random: Random, guaranteed: bool) -> dict[str, str]:
    def one(choices: tuple[str, ...]) -> str:
        low, high = sorted(random.sample(choices, 2), key=Quantity)
        return f"{high if guaranteed else low}/{high}"

    return {"cpu": one(_CPU), "memory": one(_MEMORY)}


def _lowers_memory(now: Json, member: str, change: dict[str, str]) -> bool:
    old, new = (
        next(limits(c)["memory"] for c in all_containers(each) if c["name"] == member)
        for each in (now, resized(now, member, **change))
    )
    return new < old


def _by_value(value: object) -> object:
    """A kubelet may spell `50M` as `50000000`."""
    if isinstance(value, dict):
        return {key: _by_value(inner) for key, inner in value.items()}
    return Quantity(value) if isinstance(value, str) else value
