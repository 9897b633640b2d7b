"""No device or counter has two owners at any moment, as two witnesses tell it.

One is the scheduler, through the claims' allocations. The other is the driver's hooks, through
their records. Neither the slices nor anything else that the library keeps is asked.
"""

import asyncio
import itertools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from kubeletkit.e2e.harness import Watched
from kubeletkit.e2e.harness.waiting import Objects
from kubeletkit.internal.model import Json


def allocated(claim: Json) -> list[str]:
    results = claim.get("status", {}).get("allocation", {}).get("devices", {}).get("results", ())
    return [result["device"] for result in results]


def clashes(holdings: Mapping[str, Sequence[str]]) -> list[str]:
    """Owners of the same device, or of a card and its half: `card-a` and `card-a-0`."""
    held = sorted((device, owner) for owner, devices in holdings.items() for device in devices)
    return [
        f"{owner} has {device} and {rival} has {other}"
        for (device, owner), (other, rival) in itertools.combinations(held, 2)
        if other == device or other.startswith(f"{device}-")
    ]


async def follow_scheduler(claims: Watched) -> None:
    """Runs until cancelled, or raises `AssertionError`."""

    def found(objects: Objects) -> list[str]:
        return clashes({name: allocated(claim) for name, claim in objects.items()})

    while True:
        await claims.until(found, "a second owner", within=math.inf)
        # After an outage the claims are brought up to date one by one. By now they all are.
        assert not (twice := found(claims.objects)), f"in the scheduler's allocations, {twice[0]}"


class HookRecords:
    """A claim holds its devices from the start of any hook to the end of an `unprepare`."""

    def __init__(self) -> None:
        self.held: dict[str, Sequence[str]] = {}
        self.count = 0

    async def follow(self, path: Path) -> None:
        """Runs until cancelled, or raises `AssertionError`."""
        with path.open("rb") as file:
            rest = b""
            while True:
                *lines, rest = (rest + file.read()).split(b"\n")
                self.check(map(json.loads, lines))
                await asyncio.sleep(0.1)

    def check(self, records: Iterable[Json]) -> None:
        for record in records:
            self.count += 1
            event, claim = record["event"], f"{record['name']} ({record['uid']})"
            if event == "unprepared":
                del self.held[claim]
                continue
            assert not record.get("in_use"), f"{claim} was unprepared under a running container"
            before = self.held.setdefault(claim, record["devices"])
            assert before == record["devices"], f"{event} got {record}, but the claim has {before}"
            assert not (twice := clashes(self.held)), f"in {event} of {claim}, {twice[0]}"
