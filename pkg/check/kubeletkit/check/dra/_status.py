"""What the driver writes about its devices in a claim's `status.devices`."""

from kubeletkit.check.dra._fixture import Fixture
from kubeletkit.check.runner import Failure, Skip, requirement, time_left
from kubeletkit.internal.kube import ApiError
from kubeletkit.internal.model import Json

_OTHER = {"driver": "other.kubeletkit.dev", "pool": "other", "device": "other"}
# A driver may write after it has answered. One that has been seen to write gets longer.
_WRITE_SECONDS = 1.5
_KNOWN_WRITER_SECONDS = 10.0
_QUIET_SECONDS = 0.3


@requirement(
    "device-status",
    "writes a valid status for its devices, and leaves other drivers' alone",
    then="starts the pod all the same, and whoever reads the claim misses its addresses or state",
    fix="write one entry for each of your results, with its shareID, and keep the other entries",
)
async def device_status(fixture: Fixture) -> None:
    plugin, allocation = await fixture.working(), (await fixture.allocations())[0]
    results = allocation["devices"]["results"]
    # A claim can span drivers. The API allows it 32 results.
    results = [*results[:31], _OTHER | {"request": results[0]["request"]}]
    allocation = allocation | {"devices": allocation["devices"] | {"results": results}}
    claim = await fixture.claim_with(allocation, [_OTHER])
    if not await fixture.api.statuses(claim):
        raise Skip("the feature gate DRAResourceClaimDeviceStatus is off")

    def written() -> list[list[Json]]:
        sent = fixture.writes.statuses
        return [entries for uid, entries in sent if uid == claim.uid and _has_own(entries)]

    async def check(when: str) -> None:
        await fixture.host.pause("its writes to end", _QUIET_SECONDS)
        for entries in written()[-1:]:
            try:
                await fixture.api.try_statuses(claim, entries)
            except ApiError as error:
                raise Failure(f"{when}, the API server refused its status: {error}") from None
        if all(each["driver"] != _OTHER["driver"] for each in await fixture.api.statuses(claim)):
            raise Failure(f"{when}, the status of another driver's device was gone")

    writer = any(_has_own(entries) for _, entries in fixture.writes.statuses)
    await plugin.prepare(claim, when="beside another driver's device")
    seconds = min(_KNOWN_WRITER_SECONDS if writer else _WRITE_SECONDS, time_left() / 2)
    if not await fixture.host.until(written, "a status", seconds=seconds):
        raise Skip("it writes no status for a device")
    await check("after preparing")
    await plugin.prepare(claim, when="the second time")
    await check("after preparing again")
    await plugin.unprepare(claim)
    await check("after unpreparing")


def _has_own(entries: list[Json]) -> bool:
    return any(entry["driver"] != _OTHER["driver"] for entry in entries)
