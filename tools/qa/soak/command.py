"""The soak's rounds, and its command line."""

import argparse
import asyncio
import fnmatch
import itertools
import logging
import math
import os
import random
import secrets
import sys
import time
from collections import Counter
from collections.abc import Iterator

from kubeletkit.core import UsageError
from kubeletkit.e2e.harness import together
from kubeletkit.e2e.runner.command import run_under_absl
from kubeletkit.internal.linux import Namespace, namespaces
from kubeletkit.internal.tasks import Tasks
from kubeletkit.internal.tasks.program import run_until_terminated
from kubeletkit.internal.text import printable
from tools.qa.soak.audit import Audit
from tools.qa.soak.faults import KILLS, OUTAGES, REJECTIONS
from tools.qa.soak.operations import Operations
from tools.qa.soak.owners import follow_scheduler
from tools.qa.soak.usage import Usage, growth, usage
from tools.qa.soak.world import World, running_world

_ROUND = 40
_LAPS = 3
_FAULTS = 80  # about how many a long run has; a short one has one in each round


def main() -> None:
    run_under_absl("soak", _add_arguments, _run)


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--seed", type=int, help="repeat the choices of an earlier run, though not its timing")
    add("--operations", type=int, default=10_000, help="at least this many (default: %(default)s)")
    add("--only", default="*", metavar="PATTERN", help="just the faults that match, as '*hung*'")


def _run(args: argparse.Namespace) -> int:
    kills, outages = fnmatch.filter(KILLS, args.only), fnmatch.filter(OUTAGES, args.only)
    if not kills + outages:
        raise UsageError(f"no fault matches {args.only!r}. There are: {', '.join(KILLS | OUTAGES)}")
    if os.geteuid():
        raise UsageError("the soak needs root, to read cgroups and to mount a small file system")
    namespaces.unshare(Namespace.MOUNT)
    logging.getLogger("kubeletkit").setLevel(logging.ERROR)  # Outages are the point.
    seed = secrets.randbelow(1_000_000) if args.seed is None else args.seed
    print(f"seed {seed}", flush=True)
    return run_until_terminated(_soak(random.Random(seed), args.operations, kills, outages))


async def _soak(chance: random.Random, count: int, kills: list[str], outages: list[str]) -> int:
    async with running_world() as world:
        run = _Run(world, chance, rounds_a_fault=max(1, count // _ROUND // _FAULTS))
        try:
            async with Tasks() as tasks:
                tasks.spawn(follow_scheduler(world.claims))
                tasks.spawn(run.audit.hooks.follow(world.controls("driver").records))
                # However short the run, it meets each fault: the kills first, the outages last.
                deck: Iterator[str] = itertools.chain(
                    chance.sample(kills, len(kills)), _deck(chance, kills + outages)
                )
                await run.lap(max(math.ceil(count * 2 / 3 / _ROUND), len(kills)), deck)
                deck = _deck(chance, outages)
                rounds = max(math.ceil(count / 3 / _ROUND), len(outages), _LAPS)
                laps = [await run.lap((rounds + lap) // _LAPS, deck) for lap in range(_LAPS)]
            problems = list(growth(laps[0], laps[-1]))
        except AssertionError as error:
            for name in ("node", "claim-controller", *world.programs):
                lines = world.log(name).read_text(errors="replace").splitlines()[-30:]
                print(f"--- {name}", *map(printable, lines), sep="\n", file=sys.stderr)
            laps, problems = [], [f"{error} (last fault: {run.last_fault})"]
    for process, measure in laps[0] if laps else ():
        print(f"{process}, {measure}:", *(lap[process, measure] for lap in laps))
    print("operations:", dict(run.operations.done))
    print("faults:", dict(run.faults))
    print("records of the driver's hooks:", run.audit.hooks.count)
    print(f"{run.progress()}; {run.audit.rejected} pods rejected with cause")
    print("\n".join(printable(f"FAILED: {each}", keep="\n\t") for each in problems) or "PASSED")
    return 1 if problems else 0


def _deck(chance: random.Random, faults: list[str]) -> Iterator[str]:
    """In a random order, but each once before any comes again."""
    while faults:
        yield from chance.sample(faults, len(faults))


class _Run:
    def __init__(self, world: World, chance: random.Random, rounds_a_fault: int) -> None:
        self.operations = Operations(world, chance)
        self.audit = Audit(world)
        self.faults: Counter[str] = Counter()
        self.last_fault = "none"
        self._world = world
        self._chance = chance
        self._rounds_a_fault = rounds_a_fault
        self._began = time.monotonic()

    def progress(self) -> str:
        done, faults = self.operations.done.total(), self.faults.total()
        return f"{done} operations and {faults} faults in {time.monotonic() - self._began:.0f} s"

    async def lap(self, rounds: int, deck: Iterator[str]) -> Usage:
        """Go from an empty node to an empty node."""
        await self.audit.empty()
        for number in range(1, rounds + 1):
            fault = None if number % self._rounds_a_fault else next(deck, None)
            before = self._chance.randrange(_ROUND // 2) if fault else _ROUND
            await self._operate(before)
            if fault:
                self.last_fault = fault
                self.faults[fault] += 1
                await together(
                    (KILLS | OUTAGES)[fault](self._world), self._operate(_ROUND - before)
                )
            await self.audit.settled(self.operations.wanted, REJECTIONS.get(fault, ()))
            if number % 10 == 0:
                print(self.progress(), file=sys.stderr)
        for name in list(self.operations.wanted):
            await self.operations.remove(name)
        await self.audit.empty()
        return await usage(self._world)

    async def _operate(self, count: int) -> None:
        for _ in range(count):
            await self.operations.one()
            # Uneven pauses, so that a fault finds pods at every step of their lives.
            await asyncio.sleep(self._chance.random() * 0.05)
