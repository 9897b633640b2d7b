"""The optional stream in which the driver reports its devices' health."""

import time

from kubeletkit.check.dra._bench import Bench, some
from kubeletkit.check.dra._kubelet import HealthStream
from kubeletkit.check.runner import Failure, Skip, advice, patience, requirement

_DEFAULT_TIMEOUT = 30


@requirement(
    "health",
    "reports health under the names in its slices",
    then="matches reports by pool and device, and shows these devices as Unknown",
    fix="send all devices first on every stream, named as in the slices, and keep it open",
)
async def health(bench: Bench) -> None:
    stream = await _stream(bench)

    def missing() -> set[str]:
        entries = stream.latest.devices if stream.latest else ()
        return bench.devices() - {f"{e.device.pool_name}/{e.device.device_name}" for e in entries}

    if not await bench.host.until(lambda: not missing(), "a full report", seconds=2):
        raise Failure(f"its report lacks {some(missing())}")


@advice(
    "health-repeats",
    "repeats its report before that goes stale",
    then="shows a device as Unknown after health_check_timeout_seconds, 30 by default",
    fix="send the whole list again at a fraction of that time, changed or not",
)
async def health_repeats(bench: Bench) -> None:
    stream = await _stream(bench)
    if stream.latest is None or not stream.latest.devices:
        raise Skip("it reports no devices")
    timeouts = (entry.health_check_timeout_seconds for entry in stream.latest.devices)
    lasts = min(seconds if seconds > 0 else _DEFAULT_TIMEOUT for seconds in timeouts)
    count, left = stream.count, stream.received + lasts - time.monotonic()
    if left > (patience() or 0):
        raise Skip(f"its reports last {lasts} s, which is too long for --timeout")
    if not await bench.host.until(lambda: stream.count > count, "another report", seconds=left):
        raise Failure(f"its last report went stale after {lasts} s")
    if (listed := len(stream.latest.devices)) < len(bench.devices()):
        raise Failure(f"a later report has only {listed} of {len(bench.devices())} devices")


async def _stream(bench: Bench) -> HealthStream:
    await bench.published()
    stream = (await bench.connected()).health
    if stream is None:
        raise Skip("it does not offer the health service")
    await bench.host.until(lambda: stream.count or stream.ended, "the first health report")
    if "code = Unimplemented" in stream.ended:
        raise Skip("it does not implement the health service")
    if stream.ended:
        raise Failure(f"the health stream ended: {stream.ended}")
    return stream


CHECKS = (health, health_repeats)
