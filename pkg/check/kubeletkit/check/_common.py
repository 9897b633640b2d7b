"""What the checks of device plugins and of DRA drivers both do."""

import functools
import stat
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from kubeletkit.check._program import Program
from kubeletkit.check.host import Host
from kubeletkit.check.runner import Failure, time_left
from kubeletkit.internal.cdi import CdiError, ContainerEdits
from kubeletkit.internal.cdi.files import resolve


@dataclass(frozen=True)
class Stop:
    """An instance that has ended on SIGTERM, and how long it took."""

    program: Program
    seconds: float


async def stop_once_started(host: Host, start: Callable[[], Awaitable[Program]]) -> Stop:
    """Send SIGTERM to the instance that `start` gives.

    Nothing shows that a program has finished starting, and many end badly if they are stopped
    before. So a bad end of a young instance does not count: an older one is tried.
    """

    async def stop(program: Program) -> Stop:
        began = time.monotonic()
        await program.stop()
        return Stop(program, time.monotonic() - began)

    program = await start()
    young = time.monotonic() - program.started_at < host.settings.waits.starting
    first = await stop(program)
    if program.ended_cleanly or not young:
        return first
    program = await start()
    await host.pause("it to finish starting", min(host.settings.waits.starting, time_left() / 2))
    return await stop(program)


def differ_by_the_clock(one: str, other: str, since: float) -> bool:
    """Whether two names differ only in a time, in whole seconds, between `since` and now."""

    def without_times(name: str) -> str:
        for second in range(int(since) - 1, int(time.time()) + 2):
            times = [
                time.strftime(separator.join(("%H", "%M", "%S")), zone(second))
                for zone in (time.gmtime, time.localtime)
                for separator in ("", ":", "-", "_", ".")
            ]
            for text in (str(second), f"{second:x}", *times):
                if text in name:
                    return name.replace(text, "")
        return name

    return one != other and without_times(one) == without_times(other)


def check_numa_nodes(host: Host, subject: str, nodes: list[int]) -> None:
    machine = host.settings.machine
    real = list(machine.numa_nodes) if machine else _numa_nodes()
    if not nodes or not set(nodes) <= set(real):
        raise Failure(f"{subject} is on the NUMA nodes {nodes}, and this machine has {real}")


@functools.cache
def _numa_nodes() -> list[int]:
    """To a kubelet, a machine without NUMA has the node 0."""
    found = Path("/sys/devices/system/node").glob("node[0-9]*")
    return sorted(int(path.name.removeprefix("node")) for path in found) or [0]


def quote_some(names: Iterable[str]) -> str:
    """The first few names in sorted order, for a message."""
    listed = sorted(names)
    more = f" and {len(listed) - 3} more" if len(listed) > 3 else ""
    return ", ".join(repr(name[:120]) for name in listed[:3]) + more


def resolve_cdi(host: Host, names: list[str], context: str = "") -> ContainerEdits:
    """What a container with these CDI devices would get. `context` begins the Failure's text."""
    try:
        return resolve(names, host.cdi_directories)
    except CdiError as error:
        raise Failure(f"{context}: {error}" if context else str(error)) from None


async def check_path(host: Host, path: str, context: str = "", *, device: bool = False) -> None:
    """Fail unless the runtime could mount `path`, or with `device`, give it as a device."""
    subject = f"{context}: {path}" if context else path
    if (mode := await host.file_mode(path)) is None:
        raise Failure(f"{subject} does not exist")
    if device and not (stat.S_ISCHR(mode) or stat.S_ISBLK(mode) or stat.S_ISFIFO(mode)):
        raise Failure(f"{subject} is not a device file")
