"""Drivers written with the library."""

import asyncio
from dataclasses import dataclass

from kubeletkit.dra import ContainerEdits, CounterSet, Device, Driver

from .fakes import DRIVER


@dataclass(frozen=True)
class Settings:
    speed: int = 1


def card(*names, **fields):
    """Some or all of a card, `whole`, and its halves, `left` and `right`."""
    counters = CounterSet("card", {"memory": "80Gi"})
    sizes = {"whole": "80Gi", "left": "40Gi", "right": "40Gi"}
    return [Device(n, consumes={counters: {"memory": sizes[n]}}, **fields) for n in names or sizes]


class Widgets(Driver):
    """Lists what is put in `lists`, notes each call, and first awaits `before(hook, claim)`."""

    name = DRIVER
    config = Settings

    def __init__(self, devices=None):
        self.lists = asyncio.Queue()
        self.lists.put_nowait(devices or [Device(f"w{n}", data=n) for n in range(3)])
        self.calls = []
        self.claims = []

    async def devices(self):
        while True:
            listed = await self.lists.get()
            if isinstance(listed, Exception):
                raise listed
            yield listed

    async def before(self, hook, claim):
        pass

    async def prepare(self, claim):
        await self._called("prepare", claim)
        return {d: ContainerEdits(env={d.name: str(d.config.speed)}) for d in claim.devices}

    async def unprepare(self, claim):
        await self._called("unprepare", claim)

    async def _called(self, hook, claim):
        self.calls.append((hook, claim.name))
        self.claims.append(claim)
        await self.before(hook, claim)
