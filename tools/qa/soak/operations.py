"""What users do: create, resize and delete pods, while devices break and mend."""

import itertools
import random
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from kubeletkit.e2e.harness import container, sidecar
from kubeletkit.internal.kube import url
from tools.qa.soak.driver import COMMON_CARDS
from tools.qa.soak.plugin import WIDGET
from tools.qa.soak.world import PLUGINS, World, insist

_MOST_PODS = 16
_CARD_ROLES = ("whole", "half")


@dataclass
class Wanted:
    """What a pod's container `main` should have."""

    widgets: int
    cpus: int
    role: str | None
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
        # Each pod may take a card to itself, and the first card may be broken.
        taken = sum(each.role in _CARD_ROLES for each in self.wanted.values())
        cards = _CARD_ROLES if taken < len(COMMON_CARDS) - 1 else ()
        role = pick([None, None, None, "shared", "plain", *cards])
        wanted = Wanted(pick([0, 1, 2]), pick([0, 0, 1]), role, ends=pick([0, 1, 2, 3]) == 0)
        size = {"cpu": "1" if wanted.cpus else "10m/-", "memory": wanted.memory}
        main = container(
            "main",
            "true",
            stay=not wanted.ends,
            resources=size | ({WIDGET: str(wanted.widgets)} if wanted.widgets else {}),
        )
        helpers = [
            container("init", "true", stay=False, resources=size | {WIDGET: "1"}),
            sidecar("sidecar", resources=size | {WIDGET: "1"}),
        ]
        init = [helper for helper in helpers if pick([0, 1, 2, 3]) == 0]
        self.wanted[name] = wanted
        await self._world.create_pod(name, main, init=init, role=role)

    async def resize(self) -> None:
        name = self._chance.choice(self._resizable())
        memory = self.wanted[name].memory = f"{self._chance.randrange(24, 64)}Mi"
        resources = {"requests": {"memory": memory}, "limits": {"memory": memory}}
        patch = {"spec": {"containers": [{"name": "main", "resources": resources}]}}
        path = url("pods", "default", name, "resize")
        await insist(lambda: self._world.client.patch(path, patch, "strategic"))

    async def delete(self) -> None:
        name = self._chance.choice(list(self.wanted))
        await self.remove(name, force=self._chance.random() < 0.2)

    async def remove(self, name: str, *, force: bool = False) -> None:
        del self.wanted[name]
        await self._world.delete_pod(name, force=force)

    async def flip(self) -> None:
        card = COMMON_CARDS[0]
        device = self._chance.choice(["w0", "w0", "plain0", card, f"{card}-0"])
        for program in PLUGINS if device == "w0" else ["driver"]:
            self._world.controls(program).flip(f"unhealthy.{device}")

    def _resizable(self) -> list[str]:
        # The 1.34 API server refuses to resize a container that has a claim.
        return [name for name, wanted in self.wanted.items() if not wanted.role]
