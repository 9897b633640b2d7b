"""What users do: create, resize and delete pods, while devices break and mend."""

import itertools
import random
import signal
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from kubeletkit.core._kube import ApiError, url
from kubeletkit.core._model import Json
from kubeletkit.e2e._harness import container, eventually, pod, sidecar
from kubeletkit.e2e._harness.pods import placed
from kubeletkit.e2e._soak.world import RESOURCE, World
from kubeletkit.node._runtime import HOST_IMAGE

_MOST_PODS = 16


@dataclass
class Wanted:
    """What a pod's container `main` should have."""

    widgets: int
    cpus: int
    claim: bool
    ends: bool
    memory: str = "32Mi"


class Operations:
    def __init__(self, world: World, chance: random.Random) -> None:
        self.wanted: dict[str, Wanted] = {}
        self.done: Counter[str] = Counter()
        self._world = world
        self._chance = chance
        self._numbers = itertools.count()

    async def one(self) -> None:
        choices: list[Callable[[], Awaitable[None]]] = [self.flip]
        if len(self.wanted) < _MOST_PODS:
            choices += [self.create] * 8
        if self.wanted:
            choices += [self.delete] * 5
        if self._resizable():
            choices += [self.resize] * 6
        operation = self._chance.choice(choices)
        await operation()
        self.done[operation.__name__] += 1

    async def create(self) -> None:
        pick, name = self._chance.choice, f"pod-{next(self._numbers)}"
        claim = pick(
            [{}, {}, {"resourceClaimTemplateName": "own"}, {"resourceClaimName": "shared"}]
        )
        wanted = Wanted(pick([0, 1, 2]), pick([0, 0, 1]), bool(claim), ends=pick([0, 1, 2, 3]) == 0)
        size = {"cpu": "1" if wanted.cpus else "10m/-", "memory": wanted.memory}
        main = container(
            "main",
            "true",
            stay=not wanted.ends,
            resources=size | ({RESOURCE: str(wanted.widgets)} if wanted.widgets else {}),
        )
        if claim:
            main["resources"]["claims"] = [{"name": "device"}]
        helpers = [
            container("init", "true", stay=False, resources=size | {RESOURCE: "1"}),
            sidecar("sidecar", resources=size | {RESOURCE: "1"}),
        ]
        manifest = pod(
            name,
            main,
            init=[helper for helper in helpers if pick([0, 1, 2, 3]) == 0],
            restart="OnFailure",
            resourceClaims=[{"name": "device", **claim}] if claim else [],
        )
        manifest = placed(manifest, node=self._world.cluster.node_name, image=HOST_IMAGE)
        self.wanted[name] = wanted
        await _insist(lambda: self._world.client.create(url("pods", "default"), manifest))

    async def resize(self) -> None:
        name = self._chance.choice(self._resizable())
        memory = self.wanted[name].memory = f"{self._chance.randrange(24, 64)}Mi"
        resources = {"requests": {"memory": memory}, "limits": {"memory": memory}}
        patch = {"spec": {"containers": [{"name": "main", "resources": resources}]}}
        path = url("pods", "default", name, "resize")
        await _insist(lambda: self._world.client.patch(path, patch, "strategic"))

    async def delete(self) -> None:
        name = self._chance.choice(list(self.wanted))
        await self.remove(name, force=self._chance.random() < 0.2)

    async def remove(self, name: str, *, force: bool = False) -> None:
        del self.wanted[name]
        options: Json = {"gracePeriodSeconds": 0} if force else {}
        await _insist(lambda: self._world.client.delete(url("pods", "default", name), options))

    async def flip(self) -> None:
        program = self._world.programs[self._chance.choice(list(self._world.programs))]
        # A program that has only just been started would die of the signal.
        if program.poll() is None and _handles(program.pid, signal.SIGUSR1):
            program.send_signal(signal.SIGUSR1)

    def _resizable(self) -> list[str]:
        # The 1.34 API server refuses to resize a container that has a claim.
        return [name for name, wanted in self.wanted.items() if not wanted.claim]


async def _insist(request: Callable[[], Awaitable[object]]) -> None:
    async def attempt() -> None:
        try:
            await request()
        except ApiError as error:
            if error.reason != "AlreadyExists":  # from an attempt whose answer was lost
                raise

    await eventually(attempt, "the API server to accept a request")


def _handles(pid: int, number: int) -> bool:
    caught = Path(f"/proc/{pid}/status").read_text().partition("SigCgt:")[2].split()[0]
    return bool(int(caught, 16) >> (number - 1) & 1)
