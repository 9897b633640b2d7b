"""Whether hardware that one claim holds is kept from others.

The scheduler takes devices back as soon as their pod is gone from the API. After a forced deletion
that is before the containers have stopped, so the driver is the last line of defence. These checks
write the clashing allocations themselves.
"""

import uuid

from kubeletkit.check._common import quote_some
from kubeletkit.check.dra._api import Claim
from kubeletkit.check.dra._claims import cdi_files
from kubeletkit.check.dra._fixture import Fixture
from kubeletkit.check.dra._kubelet import Plugin
from kubeletkit.check.dra._pools import Pool, is_tainted
from kubeletkit.check.runner import CallFailure, Failure, Skip, requirement
from kubeletkit.internal.model import Json

_REPUBLISH_SECONDS = 1.0


@requirement(
    "two-claims",
    "prepares a device for one claim at a time",
    then="asks for the next claim while a force-deleted pod still runs, and both get the device",
    fix="keep on disk which claim holds each device, and refuse another until it is unprepared",
)
async def two_claims(fixture: Fixture) -> None:
    await fixture.working()
    allocation = (await fixture.allocations())[0]
    results = [r for r in allocation["devices"]["results"] if r["driver"] == fixture.driver]
    if exclusive := [
        r["device"] for r in results if not (r.get("shareID") or r.get("adminAccess"))
    ]:
        holder, rival = await fixture.claim(), await fixture.claim()
    else:
        local = (pool for pool in fixture.pools() if pool.local)
        choices = ((p, d) for p in local for d in p.devices if _is_exclusive(d))
        if not (choice := next(choices, None)):
            raise Skip("all its devices can be shared")
        pool, device = choice
        exclusive = [device["name"]]
        await _try_alone(fixture, pool, [device])
        holder, rival = [await _claim(fixture, pool, [device]) for _ in range(2)]
    await _check_refused(fixture, holder, rival, f"{quote_some(exclusive)} for a second claim")


@requirement(
    "two-partitions",
    "refuses a partition that overlaps one in use",
    then="asks for the next claim while a force-deleted pod still runs, and both get the hardware",
    fix="add up the counters of the prepared devices, and refuse a device that does not fit",
)
async def two_partitions(fixture: Fixture) -> None:
    pool, held, other = await _overlap(fixture)
    await _try_alone(fixture, pool, [other])
    holder, rival = await _claim(fixture, pool, held), await _claim(fixture, pool, [other])
    what = f"{other['name']!r} beside {quote_some(device['name'] for device in held)}"
    await _check_refused(fixture, holder, rival, what)


@requirement(
    "held-counters",
    "keeps a held partition's counters from the scheduler",
    then="gets pods for the same hardware: the scheduler counts only devices that are in a slice",
    fix="leave a partition in its slice while a claim holds it, or take its counters off the set",
)
async def held_counters(fixture: Fixture) -> None:
    pool, held, other = await _overlap(fixture)
    names = [device["name"] for device in held]

    def looks_free() -> bool:
        now = next((p for p in fixture.pools() if p.name == pool.name and p.complete), None)
        device = fixture.devices().get(f"{pool.name}/{other['name']}")
        return bool(now and device and not is_tainted(device) and now.fits([*names, other["name"]]))

    async def check(when: str) -> None:
        if await fixture.host.until(looks_free, "its slices", seconds=_REPUBLISH_SECONDS):
            raise Failure(
                f"{when}, its slices have room for {other['name']!r}, "
                f"though a claim holds {quote_some(names)}"
            )

    await (await fixture.idle()).prepare(await _claim(fixture, pool, held))
    await check("after preparing")
    await fixture.start_afresh()
    await check("after a restart")


async def _check_refused(fixture: Fixture, holder: Claim, rival: Claim, what: str) -> None:
    plugin, before = await fixture.connected(), cdi_files(fixture)
    await plugin.prepare(holder)
    made = cdi_files(fixture) - before
    if await _prepares(plugin, rival):
        raise Failure(f"it prepared {what}")
    await fixture.program.kill()
    plugin = await fixture.start()
    if await _prepares(plugin, rival):
        raise Failure(f"after a restart, it prepared {what}")
    # Now it may also unprepare the holder by itself. Only its CDI files can show that it has not.
    await fixture.api.release([holder.name])
    if await _prepares(plugin, rival) and made & cdi_files(fixture):
        raise Failure(f"once the first claim was deleted, but not unprepared, it prepared {what}")
    await plugin.unprepare(holder)
    await plugin.prepare(rival, when="after the first claim was unprepared")


async def _prepares(plugin: Plugin, claim: Claim) -> bool:
    try:
        await plugin.prepare(claim)
    except CallFailure:
        return False
    return True


async def _overlap(fixture: Fixture) -> tuple[Pool, list[Json], Json]:
    """A pool, partitions that the driver can prepare, and one that they leave no room for."""
    for pool in await fixture.published():
        if pool.local and (found := pool.find_overlap()):
            await fixture.working()
            await _try_alone(fixture, pool, found[0])
            return pool, *found
    raise Skip("no devices in its slices compete for a counter")


async def _try_alone(fixture: Fixture, pool: Pool, devices: list[Json]) -> None:
    """A refusal proves something only for devices that the driver would otherwise prepare."""
    plugin = await fixture.idle()
    try:
        await plugin.prepare(await _claim(fixture, pool, devices))
    except CallFailure as failure:
        names = quote_some(device["name"] for device in devices)
        raise Skip(f"the first kind of claim does not suit {names}: {failure}") from None
    await fixture.idle()


async def _claim(fixture: Fixture, pool: Pool, devices: list[Json]) -> Claim:
    """A claim of the first kind, with these devices in place of the scheduler's choice."""
    allocation = (await fixture.allocations())[0]
    request = allocation["devices"]["results"][0]["request"]
    common = {"request": request, "driver": fixture.driver, "pool": pool.name}
    results = [common | {"device": device["name"]} | _share(device) for device in devices]
    return await fixture.claim_with(
        allocation | {"devices": allocation["devices"] | {"results": results}}
    )


def _share(device: Json) -> Json:
    """What the scheduler adds to a result for a shared device, if the claim names no amounts."""
    if not device.get("allowMultipleAllocations"):
        return {}
    amounts = {
        name: capacity.get("requestPolicy", {}).get("default", capacity["value"])
        for name, capacity in device.get("capacity", {}).items()
    }
    return {"shareID": str(uuid.uuid4()), "consumedCapacity": amounts}


def _is_exclusive(device: Json) -> bool:
    return not (
        device.get("allowMultipleAllocations")
        or device.get("bindingConditions")
        or is_tainted(device)
    )
