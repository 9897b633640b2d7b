"""The optional stream in which the driver reports its devices' health."""

import time

from kubeletkit.check._common import quote_some
from kubeletkit.check.dra._fixture import Fixture
from kubeletkit.check.dra._kubelet import HealthStream
from kubeletkit.check.dra._pools import is_tainted
from kubeletkit.check.runner import Failure, Skip, advice, requirement, time_left
from kubeletkit.proto.dra_health.v1 import api_pb2

_DEFAULT_TIMEOUT = 30
_OPEN_SECONDS = 2.0


@requirement(
    "health",
    "reports health under the names in its slices",
    then="matches reports by pool and device, and shows these devices as Unknown",
    fix="send all devices first on every stream, named as in the slices, and keep it open",
)
async def health(fixture: Fixture) -> None:
    stream = await _stream(fixture)

    def missing() -> set[str]:
        entries = stream.latest.devices if stream.latest else ()
        return fixture.devices(local=True).keys() - set(map(_key, entries))

    if not await fixture.host.until(lambda: not missing(), "a full report", seconds=2):
        raise Failure(f"its report lacks {quote_some(missing())}")
    # The end of a stream arrives apart from its last report, so it is watched for a while.
    watch = min(stream.first_received + _OPEN_SECONDS - time.monotonic(), time_left())
    await fixture.host.until(lambda: stream.ended, "the stream to stay open", seconds=watch)
    _check_open(stream)


@advice(
    "health-repeats",
    "repeats its report before that goes stale",
    then="shows a device as Unknown after health_check_timeout_seconds, 30 by default",
    fix="send the whole list again at a fraction of that time, changed or not",
)
async def health_repeats(fixture: Fixture) -> None:
    stream = await _stream(fixture)
    if stream.latest is None or not stream.latest.devices:
        raise Skip("it reports no devices")
    timeouts = (entry.health_check_timeout_seconds for entry in stream.latest.devices)
    lasts = min(seconds if seconds > 0 else _DEFAULT_TIMEOUT for seconds in timeouts)
    # The stream has been watched while other checks ran, so there may be nothing to wait for.
    left = stream.received + lasts - time.monotonic()
    if stream.count == 1 and left > time_left():
        raise Skip(f"its reports last {lasts} s, which is too long for --timeout")
    repeated = await fixture.host.until(lambda: stream.count > 1, "another report", seconds=left)
    if not repeated or max(stream.longest_gap, time.monotonic() - stream.received) > lasts:
        _check_open(stream)
        raise Failure(f"a report went stale after {lasts} s")
    if (listed := len(stream.latest.devices)) < (offered := len(fixture.devices(local=True))):
        raise Failure(f"a later report has only {listed} of {offered} devices")


@advice(
    "taints",
    "taints or withdraws a device that it reports unhealthy",
    then="only shows health in a pod's status, and the scheduler goes on handing the device out",
    fix="give it a NoSchedule taint, or take it out of the slice where the server drops taints",
)
async def taints(fixture: Fixture) -> None:
    stream = await _stream(fixture)

    def unhealthy() -> set[str]:
        entries = stream.latest.devices if stream.latest else ()
        return {_key(entry) for entry in entries if entry.health == api_pb2.UNHEALTHY}

    def on_offer() -> set[str]:
        return unhealthy() & {key for key, d in fixture.devices().items() if not is_tainted(d)}

    if not unhealthy():
        raise Skip("it reports no unhealthy device")
    seconds = min(fixture.host.settings.waits.taint, time_left())
    if not await fixture.host.until(lambda: not on_offer(), "its taints", seconds=seconds):
        raise Failure(f"{quote_some(on_offer())} is unhealthy, and can still be allocated")


def _key(entry: api_pb2.DeviceHealth) -> str:
    return f"{entry.device.pool_name}/{entry.device.device_name}"


async def _stream(fixture: Fixture) -> HealthStream:
    await fixture.published()
    stream = (await fixture.connected()).health
    if stream is None:
        raise Skip("it does not offer the health service")
    await fixture.host.until(lambda: stream.count or stream.ended, "the first health report")
    if "code = Unimplemented" in stream.ended:
        raise Skip("it does not implement the health service")
    _check_open(stream)
    return stream


def _check_open(stream: HealthStream) -> None:
    if stream.ended:
        raise Failure(f"the health stream ended: {stream.ended}")
