"""The optional stream in which the driver reports its devices' health."""

import time

from kubeletkit.check._common import quote_some
from kubeletkit.check.dra._fixture import Fixture
from kubeletkit.check.dra._kubelet import HealthStream
from kubeletkit.check.runner import Failure, Skip, advice, requirement, time_left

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
        return fixture.devices() - {f"{e.device.pool_name}/{e.device.device_name}" for e in entries}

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
    count, left = stream.count, stream.received + lasts - time.monotonic()
    if left > time_left():
        raise Skip(f"its reports last {lasts} s, which is too long for --timeout")
    if not await fixture.host.until(lambda: stream.count > count, "another report", seconds=left):
        _check_open(stream)
        raise Failure(f"its last report went stale after {lasts} s")
    if (listed := len(stream.latest.devices)) < len(fixture.devices()):
        raise Failure(f"a later report has only {listed} of {len(fixture.devices())} devices")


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
